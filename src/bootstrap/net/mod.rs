//! The addresses and TCP connections of bootstrap and the control channel.

mod contact;
mod interfaces;
mod listener;
mod pool;

pub use contact::{Contact, MAX_ADDRESSES};
pub use interfaces::local_addresses;
pub use listener::{BootstrapListener, any_port};
pub use pool::{ConnectionId, ConnectionPool, Event};
