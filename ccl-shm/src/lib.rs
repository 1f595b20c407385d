//! ccl's transport between ranks on one host, which may be processes or threads.
//!
//! Each direction of a link is a ring in anonymous memory, which the sender passes to the receiver
//! over an abstract Unix socket. Nothing has a name in any file system, so `/dev/shm` is not
//! needed and nothing outlives the ranks. The sockets also wake a sleeping rank, and close when a
//! rank dies.
//!
//! A payload travels in one of four ways:
//!
//! | Payload | Way | Copies |
//! |---|---|---|
//! | up to 104 bytes | in the ring's cell, beside the ready flag | 2 |
//! | larger | in the cell's pocket, or above 1 KiB in the ring's data area | 2 |
//! | large, where that is allowed and measures quicker | the receiver reads the sender's memory | 1 |
//! | in a [`SharedBuffer`] | the receiver has the buffer mapped | 0 |

mod buffer_map;
mod cache;
mod gauge;
mod heap;
mod link;
mod mailbox;
mod memory;
mod peer;
mod race;
mod ring;
mod sender;
mod socket;
#[cfg(test)]
mod tests;
mod transport;

// The model checker builds the ring with atomics of its own under this name.
use std::sync::atomic;

pub use heap::{SharedBuffer, SharedHeap};
pub use transport::ShmTransport;

use ccl_core::{Error, ErrorKind};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

/// An error for a system call that failed while trying to `action`.
#[cold]
fn system_error(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = cause.into();
    let remedy = match cause.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE) => {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
            format!("raise the limit of {limit} open files: `ulimit -n {}`", (4 * limit).max(1024))
        }
        Some(Errno::ENOMEM) => "free some memory, or raise `ulimit -v`".into(),
        _ => "set NCCL_SHM_DISABLE=1 to do without shared memory".into(),
    };
    Error::new(ErrorKind::System, format_args!("shared memory: cannot {action}: {cause}"), remedy)
}
