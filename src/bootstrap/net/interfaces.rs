//! Which of this host's addresses a job uses.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ccl_core::{Error, ErrorKind, Result};

use crate::sys::{LocalAddress, interface_names};
use crate::{IpFamily, Settings};

/// The addresses that `settings` allow, best first.
pub fn local_addresses(settings: &Settings) -> Result<Vec<LocalAddress>> {
    choose(LocalAddress::all()?, settings)
}

pub fn choose(all: Vec<LocalAddress>, settings: &Settings) -> Result<Vec<LocalAddress>> {
    let allowed = |address: &&LocalAddress| {
        let family = if address.ip.is_ipv4() { IpFamily::V4 } else { IpFamily::V6 };
        settings.family.is_none_or(|wanted| wanted == family)
            && settings.interfaces.as_ref().is_none_or(|filter| filter.matches(&address.interface))
    };
    let mut chosen: Vec<_> = all.iter().filter(allowed).cloned().collect();
    // A loopback address would lead a peer on another host to itself.
    if chosen.iter().any(|address| !address.ip.is_loopback()) {
        chosen.retain(|address| !address.ip.is_loopback());
    } else {
        let usual = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        chosen.sort_by_key(|address| (address.ip.is_ipv6(), !usual.contains(&address.ip)));
        chosen.truncate(1);
    }
    // Only so many are listened on, so one interface with many addresses must not crowd others out.
    let mut seen = HashSet::new();
    let mut is_alias = |it: &LocalAddress| !seen.insert((it.interface.clone(), it.ip.is_ipv6()));
    chosen.sort_by_cached_key(|it| {
        let is_unlikely = it.is_bridge() || it.is_isolated;
        (is_unlikely, is_alias(it), !it.interface.starts_with("ib"), it.ip.is_ipv6())
    });
    if chosen.is_empty() { Err(no_interface(&all, settings)) } else { Ok(chosen) }
}

fn no_interface(all: &[LocalAddress], settings: &Settings) -> Error {
    if all.is_empty() {
        let problem = "no network interface is up";
        return Error::new(ErrorKind::Unavailable, problem, "run `ip link set lo up`");
    }
    let name = settings.interfaces.as_ref().map(|filter| format!("NCCL_SOCKET_IFNAME={filter}"));
    let family = settings.family.map(|family| match family {
        IpFamily::V4 => "NCCL_SOCKET_FAMILY=AF_INET".to_owned(),
        IpFamily::V6 => "NCCL_SOCKET_FAMILY=AF_INET6".to_owned(),
    });
    let asked: Vec<_> = name.into_iter().chain(family).collect();
    let found: Vec<_> = all.iter().map(|a| format!("{} ({})", a.interface, a.ip)).collect();
    let (asked, found) = (asked.join(" and "), found.join(", "));
    let mut named = interface_names();
    named.retain(|name| settings.interfaces.as_ref().is_some_and(|filter| filter.matches(name)));
    if named.is_empty() {
        let problem = format_args!("no network interface matches {asked}");
        return Error::new(
            ErrorKind::InvalidSetting,
            problem,
            format_args!("choose among {found}"),
        );
    }
    Error::new(
        ErrorKind::InvalidSetting,
        format_args!("{asked} leaves only {}, with no usable address", named.join(", ")),
        format_args!(
            "bring that up with an address that is not link-local, or choose among {found}"
        ),
    )
}
