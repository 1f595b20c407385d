//! The clients of an elastic job's lobby, which is where replacements wait to be admitted.
//!
//! The root of an elastic job stays open, and a few members hold a connection to it. While one
//! does, it sends every process that checks in to its lobby. When the root's process dies, those
//! members open a new root if they can, or else find the one that rank 0's replacement opens. That
//! replacement cannot start a second job meanwhile, as a job forms only once every rank has
//! checked in, and members never do.

mod attendance;
mod connection;

use ccl_socket::tcp::Key;

pub use self::attendance::Attendance;
pub use self::connection::{LobbyConnection, Loss, SILENCE};
use crate::bootstrap::net::Contact;

/// Hides the job's key from those who lack that of `root`, or reveals it again. `salt` is the peer
/// info of one listener, and so is never used twice.
pub fn mask(key: u128, root: &Contact, salt: &[u8]) -> u128 {
    key ^ u128::from_le_bytes(Key(root.token).derive("admission", &[salt]).0)
}
