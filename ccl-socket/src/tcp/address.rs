//! Socket addresses on the wire: an IPv6 or IPv4-mapped address, then a little-endian port.

use std::net::{Ipv6Addr, SocketAddr};

/// The size of an encoded address.
pub const ADDRESS_BYTES: usize = 18;

/// The bytes that [`decode_address`] takes.
pub fn encode_address(address: &SocketAddr) -> [u8; ADDRESS_BYTES] {
    let ip = match address {
        SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
        SocketAddr::V6(address) => *address.ip(),
    };
    let mut bytes = [0; ADDRESS_BYTES];
    bytes[..16].copy_from_slice(&ip.octets());
    bytes[16..].copy_from_slice(&address.port().to_le_bytes());
    bytes
}

/// Any bytes are a valid address.
pub fn decode_address(&[ip @ .., low, high]: &[u8; ADDRESS_BYTES]) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high]))
}
