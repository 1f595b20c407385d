//! ccl's transport between ranks on one host, which may be processes or threads.
//!
//! Each direction of a link is a ring buffer in anonymous memory, whose descriptor the sender
//! passes to the receiver over an abstract Unix socket. Nothing has a name in any file system, so
//! `/dev/shm` is not needed and nothing outlives the ranks. The sockets also wake a sleeping rank,
//! and close when a rank dies.
//!
//! As in MPI, an *eager* message copies its payload through the ring. A *rendezvous* message only
//! says where the payload is, and the receiver reads it from there.
//!
//! | Payload | Protocol | Copies |
//! |---|---|---|
//! | up to 104 bytes | eager, inline in the ring entry | 2 |
//! | larger | eager, in the entry's 1 KiB slot or else in the ring's data area | 2 |
//! | large, if permitted and measured faster | rendezvous by cross-memory attach (CMA) | 1 |
//! | in a [`SharedBuffer`] | rendezvous through the receiver's mapping | 0 |

mod buffer_map;
mod cache;
mod control;
mod control_sockets;
mod error;
mod heap;
mod link;
mod memory;
mod peer;
mod protocol_tuner;
mod reclaim;
mod ring;
mod sender;
mod store_mode;
#[cfg(test)]
mod tests;
mod transport;

// The loom tests compile `ring` with their own atomics under this name.
use std::sync::atomic;

pub use heap::{SharedBuffer, SharedHeap};
pub use transport::ShmTransport;
