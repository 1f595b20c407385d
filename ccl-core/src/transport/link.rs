//! The handle by which executors name an open link.

use super::{Arrival, LinkId};
use crate::types::{Error, ErrorKind, Signature};

/// An open link, and the transport that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The transport's own number for it.
    pub id: LinkId,
    /// The rank at the other end.
    pub peer: u32,
    /// The index of its transport in the router.
    pub(super) transport: u32,
}

impl Link {
    pub(crate) fn shares_transport(self, other: Self) -> bool {
        self.transport == other.transport
    }
}

/// The error for an `arrival` on `link` that is not the message that this rank expects.
#[cold]
pub(crate) fn mismatch(link: Link, arrival: &Arrival, expected: Signature) -> Error {
    let peer = link.peer as usize;
    if arrival.signature == expected {
        return Error::garbled(peer, "the next chunk of this call");
    }
    Error::new(
        ErrorKind::Mismatch,
        format_args!("rank {peer} asked for {}, but this rank for {expected}", arrival.signature),
        "make the same calls on all ranks, in the same order",
    )
    .with_peer(peer)
}
