//! One rank's part in an algorithm, independent of the message size.

mod lane;
mod layout;
mod step;

use alloc::vec::Vec;

pub use lane::Lane;
pub use layout::Layout;
pub(crate) use step::Blocks;
pub use step::{Operand, Source, Step};

pub use crate::types::{CHUNK_ALIGN, Form};

/// One rank's steps in an algorithm, for any message size.
///
/// A schedule cuts each segment of a call into blocks, and moves them in steps. Schedules can be
/// compared, and `Debug` lists the steps. The format of the steps may change in any release.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// Blocks per segment.
    pub parts: u32,
    /// Blocks in all segments.
    pub blocks: u32,
    /// Sequences of steps that run concurrently, and depend on each other only through peers.
    #[doc(hidden)]
    pub lanes: Vec<Lane>,
    pub(crate) channels: u8,
}

impl Schedule {
    /// How many channels the schedule uses, counting from 0. It is the same on all ranks.
    pub fn channels(&self) -> u8 {
        self.channels
    }

    /// The most blocks in one of this rank's steps, and at least 1.
    pub fn longest_span(&self) -> u32 {
        self.lanes.iter().flat_map(Lane::steps).map(|step| step.span).max().unwrap_or(1)
    }
}
