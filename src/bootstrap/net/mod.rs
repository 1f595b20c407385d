//! The addresses and TCP connections of bootstrap and the control channel.

mod addresses;
mod contact;
mod interfaces;
mod listener;
mod pool;
mod probe;

pub(crate) use addresses::Addresses;
pub use contact::{Contact, MAX_LISTED, USUALLY_LISTED};
pub use listener::{BootstrapListener, any_port};
pub use pool::{ConnectionId, ConnectionPool, Event};
pub use probe::probe;
