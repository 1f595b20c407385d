//! The wording of what ends a wait on the GPU.

use ccl_core::{Error, ErrorKind};

pub const HAS_LEFT: &str = "has left, but this call needs it";

/// `problem` completes "rank 3 ...".
pub fn lost(peer: usize, problem: &str) -> Error {
    let remedy = "see what happened to that rank, then shrink or restart the job";
    Error::new(ErrorKind::PeerLost, format_args!("rank {peer} {problem}"), remedy).with_peer(peer)
}
