//! How ranks learn about each other while a communicator is set up.

use alloc::vec::Vec;

use crate::types::Result;

/// The bootstrap all-gather: a slow, blocking, out-of-band channel, used only during set-up.
#[doc(alias("bootstrap", "bootstrap all-gather", "out-of-band", "OOB"))]
pub trait Exchange {
    /// This rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank contributes a few bytes and gets everyone's, in rank order.
    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;
}
