//! How ranks learn about each other while a communicator is set up.

use alloc::vec::Vec;

use crate::types::Result;

/// A slow, blocking channel between all ranks, used only in set-up.
pub trait Exchange {
    /// This rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank contributes a few bytes and gets everyone's, in rank order.
    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;
}
