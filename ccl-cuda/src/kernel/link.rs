//! A link to a peer, whether that is in the P2P domain or behind the proxy.

/// What a queue carries, and its number among those to the same peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Sends and receives.
    Messages(usize),
    /// One channel of one stripe.
    Schedules(usize),
}
