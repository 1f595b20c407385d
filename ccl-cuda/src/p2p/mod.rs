//! Memory that the ranks of a P2P domain map from each other: symmetric buffers and callers' buffers.

mod announce;
mod failure;
mod mailbox;
mod mapper;
mod paths;
mod renewal;
mod setup;
mod sharing;
mod socket;
mod symmetric;

pub use failure::Failure;
pub use mailbox::{Announcement, MAX_WINDOWS, Standing, WindowMemory};
pub use mapper::IpcMapper;
pub use paths::{Clique, Hardware, Loss, Paths};
pub use renewal::NewBuffer;
pub use setup::SymmetricSetup;
pub use sharing::{PeerWrites, Registration, Sharing, Usage};
pub use socket::{Listener, share_file};
pub use symmetric::SymmetricBuffers;
