//! The ccl transport over network plugins that were written for NCCL, in versions 10 and 11 of
//! their interface.
//!
//! A link is one of the plugin's connections in each direction, each with a ring of registered host
//! memory. Their handles travel over a TCP side channel, whose closing also reports a peer's death.

mod abi;
mod connection;
mod link;
mod logger;
mod plugin;
mod poll_timer;
mod transport;

pub use plugin::NetPlugin;
pub use transport::NetTransport;
