//! The path to ranks in other P2P domains: a pool of slots, queues of them, and the proxy that
//! posts those to the transports.

mod budget;
mod pool;
mod proxy;
mod queues;

pub use proxy::Threads;
pub use queues::{Network, NetworkQueues};
