//! The bootstrap root, at which ranks check in, and the ways to say where it is.

pub mod file;
mod fixed;
mod hosted;
mod location;
mod server;
mod unique_id;

pub use fixed::FixedRoot;
pub use hosted::HostedRoot;
pub use location::{RootLocation, UserExchange};
pub use unique_id::{RootOwner, UniqueId};
