//! One rank's part in an algorithm, independent of the message size.

mod layout;
mod step;

use alloc::vec::Vec;

pub use layout::{CHUNK_ALIGN, Layout};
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

/// Steps that run one after another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    steps: Vec<Step>,
}

impl Lane {
    /// The steps of one round, in order.
    pub fn steps(&self) -> impl Iterator<Item = Step> + '_ {
        self.steps.iter().cloned()
    }
}
