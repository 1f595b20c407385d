//! Which of its addresses a rank listens on, where its host has more than a listener takes.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::OnceLock;

use ccl_core::Result;
use ccl_socket::tcp::limits::MAX_ADDRESSES;

use super::contact::{Contact, MAX_LISTED, USUALLY_LISTED};
use super::interfaces::local_addresses;
use crate::Settings;
use crate::settings::process_variable;
use crate::sys::{LocalAddress, default_interface, source_address};

/// The addresses that the settings allow.
#[derive(Clone)]
pub(crate) struct Addresses {
    all: Vec<LocalAddress>,
    /// Those that are known or likely to lead to the other hosts. They are never left out.
    preferred: Vec<IpAddr>,
    /// Set on the root's host, until it is known on which network the other hosts have come.
    lists_all: bool,
}

impl Addresses {
    pub fn new(settings: &Settings) -> Result<Self> {
        let all = local_addresses(settings)?;
        let mut addresses = Self { all, preferred: Vec::new(), lists_all: false };
        if addresses.are_many() {
            let interface = default_interface();
            let routed = addresses.all.iter().find(|it| Some(&it.interface) == interface.as_ref());
            let routed = routed.map(|address| address.ip);
            addresses.prefer(named_addresses().iter().copied().chain(routed));
        }
        Ok(addresses)
    }

    /// Whether a control listener has to leave some out.
    pub fn are_many(&self) -> bool {
        self.all.len() > USUALLY_LISTED
    }

    /// Takes note of a connection from `local` to `root`, at its address `remote`.
    pub(in crate::bootstrap) fn meet(&mut self, root: &Contact, local: IpAddr, remote: IpAddr) {
        if local != remote && !remote.is_loopback() {
            return self.prefer([local]);
        }
        // The other hosts reach this one at one of the root's addresses.
        let shared = root.addresses.iter().map(SocketAddr::ip).filter(|&ip| self.has(ip));
        let shared: Vec<_> = shared.collect();
        self.lists_all = !(1..=USUALLY_LISTED).contains(&shared.len());
        if !self.lists_all {
            self.prefer(shared);
        }
    }

    /// Finds the network on which other hosts have come, by their peer info.
    pub(in crate::bootstrap) fn learn(&mut self, directory: &[Vec<u8>]) {
        if !std::mem::take(&mut self.lists_all) {
            return;
        }
        let foreign = |peer_info: &Vec<u8>| {
            let ips = Contact::decode(peer_info)?.addresses.into_iter().map(|it| it.ip());
            Some(ips.filter(|&ip| !self.has(ip)).collect::<Vec<_>>()).filter(|it| !it.is_empty())
        };
        let theirs = directory.iter().find_map(foreign).unwrap_or_default();
        self.prefer(theirs.into_iter().take(USUALLY_LISTED).filter_map(source_address));
    }

    /// For a rank's control listener.
    pub(in crate::bootstrap) fn for_control(&self) -> Vec<IpAddr> {
        self.best(if self.lists_all { MAX_LISTED } else { USUALLY_LISTED })
    }

    /// The preferred ones, and then the rest, up to `count`.
    pub(in crate::bootstrap) fn best(&self, count: usize) -> Vec<IpAddr> {
        let rest = self.all.iter().map(|it| it.ip).filter(|ip| !self.preferred.contains(ip));
        self.preferred.iter().copied().chain(rest).take(count).collect()
    }

    /// For transports, which listen on the first few. Those of the `nearest` interfaces lead.
    pub fn for_data(&self, nearest: &[String]) -> Vec<LocalAddress> {
        let mut all = self.all.clone();
        all.sort_by_key(|address| !nearest.contains(&address.interface));
        let mut room = MAX_ADDRESSES - self.preferred.len();
        let mut fits = |address: &LocalAddress| {
            self.preferred.contains(&address.ip)
                || room.checked_sub(1).map(|it| room = it).is_some()
        };
        let (first, rest): (Vec<_>, Vec<_>) = all.into_iter().partition(&mut fits);
        [first, rest].concat()
    }

    /// Orders a peer's addresses: lower for those on this host's subnets, and its preferred ones.
    pub(in crate::bootstrap) fn distance(&self, ip: IpAddr) -> u8 {
        let near = self.all.iter().filter(|own| own.is_near(ip) && !own.is_bridge());
        near.map(|own| u8::from(!self.preferred.contains(&own.ip))).min().unwrap_or(2)
    }

    pub(in crate::bootstrap) fn has(&self, ip: IpAddr) -> bool {
        self.all.iter().any(|address| address.ip == ip)
    }

    fn prefer(&mut self, ips: impl IntoIterator<Item = IpAddr>) {
        let earlier = std::mem::take(&mut self.preferred);
        for ip in ips.into_iter().chain(earlier) {
            if self.has(ip) && !self.preferred.contains(&ip) {
                self.preferred.push(ip);
            }
        }
        self.preferred.truncate(USUALLY_LISTED);
    }
}

/// The addresses that lead to the launcher's master, and to this host's own name. A name server
/// may be slow, so it is asked once.
fn named_addresses() -> &'static [IpAddr] {
    static FOUND: OnceLock<Vec<IpAddr>> = OnceLock::new();
    FOUND.get_or_init(|| {
        let own = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
        let names = process_variable("MASTER_ADDR").into_iter().chain(own);
        let resolve = |name: String| (name.trim(), 0).to_socket_addrs().ok()?.next();
        names.filter_map(resolve).filter_map(|address| source_address(address.ip())).collect()
    })
}
