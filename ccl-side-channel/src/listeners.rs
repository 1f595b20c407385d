//! Where a rank's side channel listens.

use std::net::{Ipv6Addr, SocketAddr};

pub(crate) const MAX_LISTENERS: usize = 8;
/// An IPv6 or IPv4-mapped address, then a port.
const ENTRY_BYTES: usize = 18;

/// The addresses of a side channel, for its peers to call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listeners(pub Vec<SocketAddr>);

impl Listeners {
    /// The bytes that [`decode`](Self::decode) takes.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![self.0.len() as u8];
        for address in &self.0 {
            let ip = match address {
                SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
                SocketAddr::V6(address) => *address.ip(),
            };
            bytes.extend(ip.octets());
            bytes.extend(address.port().to_le_bytes());
        }
        bytes
    }

    /// `None` unless `bytes` is a whole list that is neither empty nor too long.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&count, entries) = bytes.split_first()?;
        let (entries, []) = entries.as_chunks::<ENTRY_BYTES>() else { return None };
        let address = |&[ip @ .., low, high]: &[u8; ENTRY_BYTES]| {
            SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high]))
        };
        (entries.len() == count.into() && (1..=MAX_LISTENERS).contains(&entries.len()))
            .then(|| Self(entries.iter().map(address).collect()))
    }
}
