//! This host's network addresses.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use ccl_core::Result;
use ccl_socket::system_error;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

/// Interfaces that usually lead only to containers and virtual machines on the same host.
const BRIDGES: [&str; 7] = ["docker", "virbr", "br-", "cni", "podman", "lxcbr", "lxdbr"];

/// An address that this rank may listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LocalAddress {
    pub ip: IpAddr,
    /// The length of the subnet's prefix, in bits.
    pub prefix: u8,
    pub interface: String,
    /// Whether the interface can have no neighbours: it has no carrier, or is a dummy, a tunnel or
    /// a bridge without ports.
    pub is_isolated: bool,
}

impl LocalAddress {
    /// The addresses of all interfaces that are up.
    pub fn all() -> Result<Vec<Self>> {
        let entries =
            getifaddrs().map_err(|cause| system_error("list network interfaces", cause))?;
        Ok(entries.filter_map(Self::of).collect())
    }

    /// Whether `ip` is on this address's subnet.
    pub fn is_near(&self, ip: IpAddr) -> bool {
        let shared = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix.into()
    }

    pub fn is_bridge(&self) -> bool {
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
            is_isolated: entry.flags.contains(InterfaceFlags::IFF_NOARP)
                || !entry.flags.contains(InterfaceFlags::IFF_RUNNING)
                || is_empty_bridge(&entry.interface_name),
            interface: entry.interface_name,
        })
    }
}

fn is_empty_bridge(name: &str) -> bool {
    fs::read_dir(format!("/sys/class/net/{name}/brif"))
        .is_ok_and(|mut ports| ports.next().is_none())
}

/// The names of all interfaces, with or without an address.
pub(crate) fn interface_names() -> Vec<String> {
    let mut names: Vec<_> =
        getifaddrs().into_iter().flatten().map(|it| it.interface_name).collect();
    names.sort();
    names.dedup();
    names
}

/// The address from which this host would reach `ip`. Nothing is sent.
pub(crate) fn source_address(ip: IpAddr) -> Option<IpAddr> {
    let any =
        if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind::<(IpAddr, u16)>((any, 0)).ok()?;
    socket.connect((ip, 1)).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

/// The interface of the best default route for IPv4.
pub(crate) fn default_interface() -> Option<String> {
    let table = fs::read_to_string("/proc/thread-self/net/route").ok()?;
    table.lines().find_map(|row| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [name, "00000000", _, _, _, _, _, "00000000", ..] => Some(name.into()),
        _ => None,
    })
}
