//! The bottom layer: errors, elements, operators, calls, buffers, signatures and link costs.

mod buffers;
mod call;
mod collective;
mod custom;
mod element;
mod error;
mod exchange;
mod health;
mod journal;
mod link_cost;
pub(crate) mod minifloat;
mod occupancy;
mod op;
mod signature;
mod term;

pub(crate) use buffers::BufferSpec;
pub use buffers::RawBuffers;
pub use call::{CHUNK_ALIGN, Call, Counts, MAX_RANKS};
pub(crate) use collective::AcceptedCounts;
pub use collective::{Collective, ExhaustiveCollective, Side};
pub use custom::{CustomOp, Reduction};
pub use element::{DataType, Element};
pub use error::{Error, ErrorKind, Result};
pub use exchange::Exchange;
pub use half::{bf16, f16};
pub use health::Health;
pub use journal::{CallRecord, Journal};
pub(crate) use journal::{Series, has_reached};
pub use link_cost::{LinkClass, LinkCost, LinkSpeed, MIN_LINK_DEPTH, MIN_MESSAGE_LIMIT};
pub use minifloat::{F8E4M3, F8E5M2};
pub use occupancy::Occupancy;
pub use op::{Op, Scalar};
pub use signature::Signature;
pub use term::{Form, Term};
