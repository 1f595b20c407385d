//! The text of a failure, on the rank where it happens and on the others.

use alloc::format;
use core::fmt::Display;

use crate::types::{Error, ErrorKind};

pub(super) fn lost(peer: usize, what: impl Display) -> Error {
    let remedy = "find the cause in that rank's output, then shrink or restart the job";
    Error::new(ErrorKind::PeerLost, format_args!("rank {peer} {what}"), remedy).with_peer(peer)
}

pub(super) fn left_early(peer: usize) -> Error {
    lost(peer, "exited or destroyed its communicator while others still needed it")
}

/// Names both ends in a transport's report of a lost peer, where that peer seems to be alive.
pub(super) fn broken_link(rank: usize, error: Error) -> Error {
    let is_link = error.kind() == ErrorKind::PeerLost && !error.problem().contains("this rank");
    let Some(peer) = error.peer().filter(|_| is_link) else { return error };
    let problem = format_args!("{} (on the link between ranks {rank} and {peer})", error.problem());
    Error::new(error.kind(), problem, error.remedy()).with_peer(peer)
}

pub(super) fn differing_calls(
    (peer, theirs): (usize, impl Display),
    (rank, mine): (usize, impl Display),
) -> Error {
    let problem = format_args!("rank {peer} asked for {theirs}, but rank {rank} for {mine}");
    let remedy = "make the same calls on all ranks, in the same order";
    Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer)
}

/// Rewords a failure of `rank` for the other ranks.
pub(super) fn for_peers(rank: usize, error: &Error) -> Error {
    let problem = error.problem().replace("this rank", &format!("rank {rank}"));
    let problem = match error.kind() {
        ErrorKind::Aborted => return lost(rank, "aborted the communicator"),
        ErrorKind::PeerLost | ErrorKind::Mismatch if error.peer().is_some() => problem,
        _ => format!("rank {rank} failed: {problem}"),
    };
    Error::new(error.kind(), problem, error.remedy()).with_peer(error.peer().unwrap_or(rank))
}
