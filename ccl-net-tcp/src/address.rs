//! The addresses that a rank listens on, and their encoding for its peers.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use ccl_socket::tcp::limits::MAX_ADDRESSES;

/// One address of a network interface of this host.
#[derive(Clone, Debug)]
#[doc(alias = "NIC", alias = "NCCL_SOCKET_IFNAME")]
pub struct Interface {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    prefix_len: u8,
    megabits: u32,
}

impl Interface {
    /// The address `ip` on the interface `name`, in a subnet with a mask of `prefix_len` bits.
    pub fn new(name: &str, ip: IpAddr, prefix_len: u8) -> Self {
        // Loopback and many virtual devices report no speed.
        let speed = fs::read_to_string(Path::new("/sys/class/net").join(name).join("speed"));
        let megabits = speed.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        Self { name: name.into(), ip, prefix_len, megabits }
    }
}

/// A listening socket, as peers see it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Endpoint {
    /// An IPv4 address is mapped into IPv6.
    ip: [u8; 16],
    port: [u8; 2],
    /// Of the mapped address.
    prefix_len: u8,
    /// Equal for the addresses of one interface.
    pub device: u8,
    megabits: [u8; 4],
}

impl Endpoint {
    pub fn new(interface: &Interface, port: u16, device: u8) -> Self {
        let (ip, prefix_len) = match interface.ip {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), interface.prefix_len.saturating_add(96)),
            IpAddr::V6(ip) => (ip, interface.prefix_len),
        };
        let (port, megabits) = (port.to_le_bytes(), interface.megabits.to_le_bytes());
        Self { ip: ip.octets(), port, prefix_len, device, megabits }
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.ip).to_canonical()
    }

    pub fn socket_address(&self) -> SocketAddr {
        SocketAddr::new(self.ip(), u16::from_le_bytes(self.port))
    }

    /// The interface's speed in Mb/s, or 0 if it reports none.
    pub fn megabits(&self) -> u32 {
        u32::from_le_bytes(self.megabits)
    }

    pub fn shares_subnet(&self, other: &Self) -> bool {
        let common = (u128::from_be_bytes(self.ip) ^ u128::from_be_bytes(other.ip)).leading_zeros();
        common >= self.prefix_len.max(other.prefix_len).into()
    }
}

/// A rank's host and its endpoints, best first.
#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    pub host: [u8; 16],
    pub endpoints: &'a [Endpoint],
}

impl<'a> Address<'a> {
    pub fn encode(&self) -> Vec<u8> {
        [&self.host, bytemuck::cast_slice(self.endpoints)].concat()
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&host, endpoints) = bytes.split_first_chunk()?;
        let endpoints: &[Endpoint] = bytemuck::try_cast_slice(endpoints).ok()?;
        (1..=MAX_ADDRESSES).contains(&endpoints.len()).then_some(Self { host, endpoints })
    }
}

#[cfg(test)]
impl Interface {
    pub(crate) fn with_speed(self, megabits: u32) -> Self {
        Self { megabits, ..self }
    }
}
