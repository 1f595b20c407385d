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
mod control;
mod error;
mod gauge;
mod heap;
mod link;
mod mailbox;
mod memory;
mod peer;
mod race;
mod ring;
mod sender;
#[cfg(test)]
mod tests;
mod transport;

// The model checker builds the ring with atomics of its own under this name.
use std::sync::atomic;

pub use heap::{SharedBuffer, SharedHeap};
pub use transport::ShmTransport;
