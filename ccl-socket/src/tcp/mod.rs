//! Authenticated TCP connections, for bootstrap, the TCP transport and the side channel.
//!
//! A [`ConnectionManager`] listens, connects to the first of a peer's addresses that works, and
//! runs the handshake at both ends. A [`LinkManager`] builds on it for transports, which need
//! exactly one connection per link whichever end connects first. Both hand over plain streams, and
//! take no part in the data path. Nothing here blocks or starts a thread.

mod address;
mod connector;
mod diagnosis;
mod dial;
mod framed;
mod handshake;
mod key;
pub mod limits;
mod links;
mod listener;
mod manager;
mod ports;
mod socket;

pub use address::{ADDRESS_BYTES, decode_address, encode_address};
pub use connector::Connector;
pub use diagnosis::{ALWAYS_FITTING_BYTES, ConnectError, Delivery, Obstacle, Stall};
pub use framed::FramedStream;
pub use handshake::Incoming;
pub use key::{Key, random};
pub use links::{LinkError, LinkKey, LinkManager, Opened};
pub use manager::{ConnectionManager, Event};
pub use ports::{Ports, PortsExhausted};
pub use socket::{Stream, edge_triggered, set_tcp_option};
