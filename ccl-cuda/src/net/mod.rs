//! The path to ranks in other P2P domains: queues in pinned memory, and the proxy that serves them.

mod gpudirect;
mod proxy;
mod queues;

pub use queues::{Network, NetworkQueues};
