//! Direct links, on which a NIC moves data from registered memory into registered memory.

use crate::types::{Error, ErrorKind};

/// The sends, and the receives, that a direct link must be able to have posted at once.
pub const DIRECT_DEPTH: usize = 8;

/// What direct links to one peer can do. See [`Transport::direct`](super::Transport::direct).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("GPUDirect", "RDMA"))]
pub struct Direct {
    /// The longest message, in bytes. It is at least
    /// [`MIN_MESSAGE_LIMIT`](super::MIN_MESSAGE_LIMIT).
    pub max_message: usize,
    /// Whether this end's NICs for that peer may use the GPU memory that
    /// [`register`](super::Transport::register) accepts. The peer decides for its own end.
    pub on_device: bool,
    /// Whether each aligned eight bytes of a message appear at once, and are written only once. A
    /// kernel may then poll for them, and need not wait for the receive to complete.
    pub writes_whole_words: bool,
}

impl Direct {
    /// Links that use only host memory, and promise nothing about incomplete receives.
    pub const fn new(max_message: usize) -> Self {
        Self { max_message, on_device: false, writes_whole_words: false }
    }
}

impl Error {
    /// For either end of a direct link to `peer`, on which a message of `len` bytes has met a
    /// receive of only `capacity`.
    #[cold]
    pub fn overflow(peer: usize, len: usize, capacity: usize) -> Self {
        let problem = format_args!(
            "on the link to rank {peer}, a message of {len} bytes met a receive of {capacity}"
        );
        let remedy = "make the same calls, with the same counts, on all ranks";
        Self::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer)
    }
}

#[cold]
pub(super) fn unsupported(transport: &str) -> Error {
    let problem = format_args!("the transport {transport} has no direct links");
    Error::new(ErrorKind::Unavailable, problem, "implement all of their methods, or none")
}
