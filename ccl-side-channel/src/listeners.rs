//! Where a rank's side channel listens.

use std::net::SocketAddr;

use ccl_socket::tcp::limits::MAX_ADDRESSES;
use ccl_socket::tcp::{ADDRESS_BYTES, decode_address, encode_address};

/// The addresses of a side channel, for its peers to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listeners(pub Vec<SocketAddr>);

impl Listeners {
    /// The bytes that [`decode`](Self::decode) takes.
    pub fn encode(&self) -> Vec<u8> {
        [self.0.len() as u8].into_iter().chain(self.0.iter().flat_map(encode_address)).collect()
    }

    /// `None` unless `bytes` is a whole list that is neither empty nor too long.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&count, entries) = bytes.split_first()?;
        let (entries, []) = entries.as_chunks::<ADDRESS_BYTES>() else { return None };
        (entries.len() == count.into() && (1..=MAX_ADDRESSES).contains(&entries.len()))
            .then(|| Self(entries.iter().map(decode_address).collect()))
    }
}
