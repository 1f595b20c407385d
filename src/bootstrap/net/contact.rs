//! A listener's addresses, as peer info and unique ids hold them.

use std::fmt;
use std::net::SocketAddr;

use ccl_socket::tcp::{ADDRESS_BYTES, Key, decode_address, encode_address};

/// The addresses that a rank or root listens on for control traffic. No more fit in an id.
pub const USUALLY_LISTED: usize = 6;
/// The same on a root's host, where it is not known which of them the other hosts can reach.
pub const MAX_LISTED: usize = 128;

/// A listener's addresses, best first, with a token that identifies it.
///
/// In a unique id the token is the job's key. In a rank's peer info, which is sent unencrypted, it
/// is a random salt from which the key of that rank's listener is derived.
#[derive(Clone, PartialEq, Eq)]
pub struct Contact {
    pub token: [u8; 16],
    pub addresses: Vec<SocketAddr>,
}

impl Contact {
    pub fn encode(&self) -> Vec<u8> {
        let addresses = self.addresses.iter().take(MAX_LISTED).flat_map(encode_address);
        self.token.into_iter().chain(addresses).collect()
    }

    /// Ignores padding with zeros.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (token, rest) = bytes.split_first_chunk()?;
        let listed =
            rest.as_chunks::<ADDRESS_BYTES>().0.iter().take(MAX_LISTED).map(decode_address);
        let addresses: Vec<_> = listed.filter(|address| address.port() != 0).collect();
        (!addresses.is_empty()).then_some(Self { token: *token, addresses })
    }

    /// The key of the listener that this peer info describes, in a job whose key is `job`.
    pub fn listener_key(&self, job: &Key) -> Key {
        // Ranks of different releases must derive the same key, so the label never changes.
        job.derive("card", &[self.token])
    }
}

/// The token may be a secret.
impl fmt::Debug for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addresses.fmt(f)
    }
}
