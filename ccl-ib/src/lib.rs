//! The ccl transport over InfiniBand and RoCE verbs. It has run on Soft-RoCE only, never on
//! hardware; `docs/verbs.md` says what that leaves untested.
//!
//! A link is a reliable connected (RC) queue pair, of one of two kinds. A *ring link* copies
//! messages through a ring of registered memory at each end, and no peer can write to the caller's
//! buffers. A *direct link* writes from registered memory into registered memory that the receiver
//! has offered. Queue pairs are connected over a TCP side channel, whose closing also reports a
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
