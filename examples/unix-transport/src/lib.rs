//! A ccl transport over Unix sockets, as a Rust library and as a plugin.

mod transport;

pub use transport::UnixTransport;

ccl_core::export_transport!(UnixTransport);
