//! Which of NCCL's settings ask for sums that do not depend on the batch.

use ccl_core::{Collective, Result};

use super::variables::Variables;
use super::{CallFilter, Settings};

/// What `NCCL_ALGO` leaves of NCCL's algorithms for an all-reduce. NCCL's ring starts each part of a
/// buffer at another rank, but its tree sums all of a channel's elements alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Pin {
    #[default]
    None,
    Tree,
    TreeOnOneChannel,
}

impl Pin {
    pub fn of(nccl_algo: &CallFilter, channels: Option<u32>) -> Self {
        let allows = |name| nccl_algo.allows(Collective::AllReduce, name);
        match !allows("Ring") && (allows("Tree") || allows("CollnetChain")) {
            true if channels == Some(1) => Self::TreeOnOneChannel,
            true => Self::Tree,
            false => Self::None,
        }
    }
}

/// NCCL's limit on channels. `NCCL_MAX_NRINGS` is the older name.
pub(super) fn max_channels(variables: Variables) -> Result<Option<u32>> {
    let limits = [variables.index("NCCL_MAX_NCHANNELS")?, variables.index("NCCL_MAX_NRINGS")?];
    Ok(limits.into_iter().flatten().next().filter(|&channels| channels > 0))
}

/// The limit on blocks, or else that on channels. One channel beside the tree is only NCCL's
/// way to get one order, which ccl has with any number of blocks.
pub(super) fn max_blocks(variables: Variables, pin: Pin) -> Result<Option<u32>> {
    let channels = max_channels(variables)?.filter(|_| pin != Pin::TreeOnOneChannel);
    Ok(variables.index("NCCL_MAX_CTAS")?.or(channels).filter(|&blocks| blocks > 0))
}

impl Settings {
    /// Whether `NCCL_ALGO` asks for one order by leaving only the tree.
    pub(crate) fn pins_tree(&self) -> bool {
        self.algorithms.pin != Pin::None
    }

    /// Whether NCCL would reduce in one order at any size. `max_ctas` must be what all ranks use.
    pub(crate) fn needs_one_order(&self, collective: Collective, hosts: usize) -> bool {
        let has_one_channel =
            self.max_ctas == Some(1) || self.algorithms.pin == Pin::TreeOnOneChannel;
        match collective {
            Collective::AllReduce => self.pins_tree(),
            // These take NCCL's ring. Within a host, all its channels often have the same one.
            _ => collective.reduces() && (has_one_channel || self.pins_tree() && hosts == 1),
        }
    }
}
