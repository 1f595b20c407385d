//! One rank's part in an algorithm, independent of the message size.

mod lane;
mod layout;
mod step;

use alloc::vec::Vec;

pub use lane::Lane;
pub use layout::{CHUNK_ALIGN, Layout};
pub(crate) use step::Blocks;
pub use step::{Form, Operand, Source, Step};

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
}

impl Schedule {
    /// One more than the highest channel that this rank uses, and at least 1. Other ranks may use
    /// fewer or more: [`Algorithm::channels`](crate::algorithm::Algorithm::channels) bounds them all.
    pub fn channels(&self) -> u8 {
        let highest = |step: Step| step.operands().filter_map(Operand::as_link).map(|l| l.1).max();
        self.steps().filter_map(highest).max().unwrap_or(0) + 1
    }

    /// The most blocks in one of this rank's steps, and at least 1.
    pub fn longest_span(&self) -> u32 {
        self.steps().map(|step| step.span).max().unwrap_or(1)
    }

    fn steps(&self) -> impl Iterator<Item = Step> + '_ {
        self.lanes.iter().flat_map(Lane::steps)
    }
}
