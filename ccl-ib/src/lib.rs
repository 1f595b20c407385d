//! The ccl transport over InfiniBand and RoCE verbs. It has run on Soft-RoCE only, never on
//! hardware; `docs/verbs.md` says what that leaves untested.
//!
//! A link is a reliable connected (RC) queue pair with a ring of registered memory at each end. An
//! *eager* message is an RDMA write into the receiver's ring, and its credit returns when it is
//! released. A large payload goes by *rendezvous*: only its header is written, and the receiver
//! fetches it with an RDMA read. So no peer can ever write to a caller's buffer. Queue pairs are
//! connected over a TCP side channel, whose closing also reports a peer's death.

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
