//! The `no_std` core of ccl. It owns no socket, thread or clock: back ends and embedders bring
//! those, through [`transport::Transport`] and [`Exchange`].

#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod buffers;
mod call;
mod element;
mod error;
mod exchange;
mod health;
mod op;
pub mod schedule;
mod signature;
pub mod transport;

pub use buffers::RawBuffers;
pub use call::{Call, Collective, Counts, MAX_RANKS, Side};
pub use element::{DataType, Element};
pub use error::{Error, ErrorKind, Result};
pub use exchange::Exchange;
pub use health::Health;
pub use op::{Op, Scalar};
pub use signature::Signature;
