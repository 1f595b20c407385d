//! Where something listens, in few enough bytes to fit in an id.

use std::net::{Ipv6Addr, SocketAddr};

use super::key::Key;

/// The most addresses that a rank or root listens on for control traffic.
pub(super) const MAX_ADDRESSES: usize = 6;
const ADDRESS_BYTES: usize = 18;

/// A listener's addresses, best first, with 16 bytes that single it out.
///
/// In an id those bytes are the job's key. In a rank's card, which travels in the clear, they are a
/// random salt from which that rank's key is derived.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Contact {
    pub token: [u8; 16],
    pub addresses: Vec<SocketAddr>,
}

impl Contact {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.token.to_vec();
        for address in self.addresses.iter().take(MAX_ADDRESSES) {
            let ip = match address {
                SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
                SocketAddr::V6(address) => *address.ip(),
            };
            bytes.extend(ip.octets());
            bytes.extend(address.port().to_le_bytes());
        }
        bytes
    }

    /// Ignores padding with zeros.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (token, rest) = bytes.split_first_chunk()?;
        let address = |&[ip @ .., low, high]: &[u8; ADDRESS_BYTES]| {
            SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high]))
        };
        let listed = rest.as_chunks().0.iter().take(MAX_ADDRESSES).map(address);
        let addresses: Vec<_> = listed.filter(|address| address.port() != 0).collect();
        (!addresses.is_empty()).then_some(Self { token: *token, addresses })
    }

    /// The key that opens the listener on this card, in a job whose key is `job`.
    pub fn card_key(&self, job: &Key) -> Key {
        job.derive("card", &[self.token])
    }
}
