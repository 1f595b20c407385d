//! The control messages that ranks send each other over their Unix sockets.

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::Ticket;

/// One packet on a socket.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ControlMessage {
    pub kind: u64,
    pub number: u64,
    pub ticket: Ticket,
}

impl ControlMessage {
    /// The handshake: the first message on a socket, and the only one with a ticket.
    pub const HELLO: u64 = 1;
    /// Carries the descriptor of the ring for channel `number`.
    pub const RING: u64 = 2;
    /// Carries the descriptor of shared buffer `number`.
    pub const REGION: u64 = 3;
    /// Shared buffer `number` has been freed.
    pub const REGION_FREED: u64 = 4;
    /// Only wakes the receiver.
    pub const DOORBELL: u64 = 5;

    pub fn new(kind: u64, number: u64) -> Self {
        Self { kind, number, ticket: Ticket::zeroed() }
    }
}
