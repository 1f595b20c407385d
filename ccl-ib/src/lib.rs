//! The ccl transport over InfiniBand and RoCE verbs. It has run on Soft-RoCE only, never on
//! hardware; `docs/verbs.md` says what that leaves untested.
//!
//! A link is a reliable queue pair with a ring of pinned memory at each end. The sender writes
//! messages into the receiver's ring, and gets credit back as they are released. A large payload
//! stays where it is instead, and the receiver reads it from there, so no peer is ever able to
//! write to a caller's buffer. Queue pairs are introduced over TCP, whose end also tells of a
//! peer's death.

mod address;
mod limits;
mod link;
mod port;
mod rail;
mod registry;
mod settings;
mod transport;
mod verbs;
mod window;

pub use transport::IbTransport;
