//! A link to a peer, whether that is in the P2P domain or behind the proxy.

use super::abi;

/// What a link carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Sends and receives.
    Messages,
    /// A channel of schedules.
    Channel(u8),
}

/// This rank's two ends of a link.
#[derive(Clone, Copy)]
pub struct Ends {
    pub outgoing: abi::Link,
    pub incoming: abi::Link,
    pub queues: usize,
}
