//! Which of this host's addresses a job uses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ccl_core::{Error, ErrorKind, Result};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use super::system::system_error;
use crate::{IpFamily, Settings};

/// Interfaces that usually lead only to containers and virtual machines on the same host.
const BRIDGES: [&str; 7] = ["docker", "virbr", "br-", "cni", "podman", "lxcbr", "lxdbr"];

/// An address that this rank may listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LocalAddress {
    pub ip: IpAddr,
    /// The length of the subnet's prefix, in bits.
    pub prefix: u8,
    pub interface: String,
}

impl LocalAddress {
    /// Whether `ip` is on this address's subnet.
    pub fn is_near(&self, ip: IpAddr) -> bool {
        let shared = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix.into()
    }

    pub(super) fn is_bridge(&self) -> bool {
        BRIDGES.iter().any(|prefix| self.interface.starts_with(prefix))
    }

    /// Link-local IPv6 addresses are left out: they mean nothing without the peer's interface.
    fn of(entry: InterfaceAddress) -> Option<Self> {
        let ip = |address: SockaddrStorage| -> Option<IpAddr> {
            let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
            v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
        };
        let prefix = match ip(entry.netmask?)? {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        let ip = ip(entry.address?)?;
        let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        (entry.flags.contains(InterfaceFlags::IFF_UP) && !link_local).then_some(Self {
            ip,
            prefix: prefix as u8,
            interface: entry.interface_name,
        })
    }
}

/// The addresses that `settings` allow, best first.
pub(crate) fn local_addresses(settings: &Settings) -> Result<Vec<LocalAddress>> {
    let entries = getifaddrs().map_err(|cause| system_error("list network interfaces", cause))?;
    choose(entries.filter_map(LocalAddress::of).collect(), settings)
}

pub(super) fn choose(all: Vec<LocalAddress>, settings: &Settings) -> Result<Vec<LocalAddress>> {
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
    chosen.sort_by_key(|a| (a.is_bridge(), !a.interface.starts_with("ib"), a.ip.is_ipv6()));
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
    Error::new(
        ErrorKind::InvalidSetting,
        format_args!("no network interface matches {}", asked.join(" and ")),
        format_args!("choose among {}", found.join(", ")),
    )
}
