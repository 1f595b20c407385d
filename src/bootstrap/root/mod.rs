//! The bootstrap root, at which ranks check in, and the ways to say where it is.

mod location;
mod server;
mod unique_id;

pub use location::{
    HostedRoot, RootLocation, UserExchange, fixed_contact, is_loopback, read_id, remove_id,
};
pub use unique_id::{RootOwner, UniqueId};
