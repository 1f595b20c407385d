//! Memory that the ranks of a P2P domain map from each other: symmetric buffers and callers' buffers.

mod mapper;
mod sharing;
mod socket;
mod symmetric;

pub use mapper::IpcMapper;
pub use sharing::{PeerWrites, Registration, Sharing, Usage};
pub use socket::Listener;
pub use symmetric::{SymmetricBuffers, SymmetricSetup};
