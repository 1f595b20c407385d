//! The control plane: rendezvous, heartbeats, failure reports, hang detection and agreement.
//!
//! These are sans-I/O state machines. Their owner feeds them bytes and the time, and does what they
//! ask for, so the same logic runs over sockets and in a simulator.

#![forbid(unsafe_code)]

mod agreement;
mod deadlock;
mod errors;
mod gather;
mod lobby;
mod member;
mod message;
mod obstacle;
mod overlay;
mod ranks;
mod report;
mod roster;
mod sessions;
mod stalls;
mod status_query;
mod survey;
#[cfg(test)]
mod tests;
mod wire;

pub use agreement::Ballots;
pub use deadlock::Chase;
pub use lobby::{Lobby, LobbyMessage};
pub use member::{Diagnosis, Limits, Member, PeerNews};
pub use overlay::Output;
pub use roster::{Answer, CheckIn, Intent, Roster};
pub use sessions::{Refusal, Sessions, Sockets};
pub use survey::{Detail, Response, Survey, Topic};

/// A few bytes from each rank, in rank order.
pub type Table = alloc::vec::Vec<alloc::vec::Vec<u8>>;

/// Changes whenever ranks built from different sources could misread each other.
pub const PROTOCOL_VERSION: u32 = 7;
