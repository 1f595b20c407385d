//! The ccl transport over network plugins that were written for NCCL, in versions 8 to 12 of
//! their interface.
//!
//! A link is one of the plugin's connections in each direction. An ordinary link copies through a
//! ring of registered host memory, and a direct link uses the caller's regions. Their handles
//! travel over a TCP side channel, whose closing also reports a peer's death.

mod abi;
mod comm;
mod connection;
mod devices;
mod direct;
mod errors;
mod link;
mod logger;
mod plugin;
mod poll_timer;
mod transport;

pub use plugin::NetPlugin;
pub use transport::NetTransport;
