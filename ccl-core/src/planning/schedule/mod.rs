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

/// Lanes that run side by side, and depend on each other only through peers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// Blocks per segment; see [`Layout`].
    pub parts: u32,
    /// Blocks in all segments.
    pub blocks: u32,
    /// The lanes.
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
