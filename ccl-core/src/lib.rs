//! The `no_std` core of ccl. It owns no socket, thread or clock: back ends and embedders bring
//! those, through [`transport::Transport`] and [`Exchange`].
//!
//! Modules that this documentation leaves out serve ccl's own crates, and may change in any release.

#![no_std]

extern crate alloc;
#[cfg(any(test, feature = "conformance"))]
extern crate std;

pub mod algorithm;
mod buffers;
mod call;
#[cfg(feature = "conformance")]
pub mod conformance;
// For the `ccl` crate of the same release. It changes with the protocol.
#[doc(hidden)]
pub mod control;
mod custom;
mod element;
mod error;
mod exchange;
pub mod executor;
mod health;
mod journal;
mod minifloat;
mod op;
pub mod plan;
pub mod plugin;
#[doc(hidden)]
pub mod reduce;
mod router;
#[doc(hidden)]
pub mod schedule;
mod signature;
#[cfg(feature = "simulator")]
pub mod simulator;
mod topology;
pub mod transport;
#[doc(hidden)]
pub mod verify;

pub use buffers::RawBuffers;
pub use call::{Call, Collective, Counts, MAX_RANKS, Side};
pub use custom::{CustomOp, Reduction};
pub use element::{DataType, Element};
pub use error::{Error, ErrorKind, Result};
pub use exchange::Exchange;
pub use half::{bf16, f16};
pub use health::Health;
pub use journal::{CallRecord, Journal};
pub use minifloat::{F8E4M3, F8E5M2};
pub use op::{Op, Scalar};
pub use router::{Link, Router};
pub use signature::Signature;
pub use topology::{Proximity, Topology};
