//! The errors of links: when one counts as lost, and which rank is named.

use std::io;
use std::time::Duration;

use ccl_core::{Error, ErrorKind};
use ccl_socket::system_error_with;

/// What a peer sent before it disconnected may still be on its way, so polling goes on for this
/// long.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// A longer gap between two polls means that the rank was doing other work, not polling.
pub const LONGEST_POLL: Duration = Duration::from_millis(20);

/// A plugin does not say whose fault a failed connection is. It is usually the peer's.
#[cold]
pub fn attribute_to_peer(peer: usize, disconnection: Option<&Error>, failure: Error) -> Error {
    match disconnection {
        _ if failure.peer().is_some() => failure,
        Some(disconnection) => disconnection.clone(),
        None => {
            let problem = format_args!("the link to rank {peer} failed: {}", failure.problem());
            Error::new(ErrorKind::PeerLost, problem, failure.remedy()).with_peer(peer)
        }
    }
}

/// Keeps a receive that was too short for its message from being taken for a lost link.
#[cold]
pub fn attribute_mismatch(peer: usize, failure: &mut Error) {
    if failure.kind() == ErrorKind::Mismatch && failure.peer().is_none() {
        let cause = failure.problem();
        let problem = format_args!("a message from rank {peer} did not fit its receive: {cause}");
        let remedy = "make the same calls, with the same counts, on all ranks";
        *failure = Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer);
    }
}

pub fn socket_error(cause: impl Into<io::Error>) -> Error {
    let action = "use a socket, timer or thread in the adapter for NCCL plugins";
    system_error_with(action, cause, "check NCCL_SOCKET_IFNAME")
}
