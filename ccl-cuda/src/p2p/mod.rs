//! Memory that the ranks of a P2P domain map from each other: symmetric buffers and callers' buffers.

mod failure;
mod mapper;
mod paths;
mod setup;
mod sharing;
mod socket;
mod symmetric;

pub use failure::Failure;
pub use mapper::IpcMapper;
pub use paths::{Clique, Hardware, Loss, Paths};
pub use setup::SymmetricSetup;
pub use sharing::{PeerWrites, Registration, Sharing, Usage};
pub use socket::Listener;
pub use symmetric::SymmetricBuffers;
