//! Picks an algorithm and a chunk size for each call.

use alloc::sync::Arc;

use crate::algorithm::Algorithm;
use crate::schedule::CHUNK_ALIGN;
use crate::{Call, Collective, Topology};

/// How to run one call. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Plan {
    /// Whose schedule to run.
    pub algorithm: Algorithm,
    /// The chunk size for [`Layout`](crate::schedule::Layout).
    pub chunk_bytes: usize,
    /// How many copies of the schedule run side by side. Copy `c` takes rounds `c`,
    /// `c + stripes` and so on, on links of its own.
    pub stripes: u8,
}

/// Plans the calls of one communicator.
#[derive(Clone, Debug)]
pub struct Planner {
    topology: Arc<Topology>,
}

impl Planner {
    /// A planner that may use every algorithm.
    pub fn new(topology: Arc<Topology>) -> Self {
        Self { topology }
    }

    /// The topology that plans are for.
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// The plan for `call`, which has passed [`Call::check`].
    pub fn plan(&self, call: &Call) -> Plan {
        let (within, across) = (self.topology.within(), self.topology.across());
        let large = call.collective == Collective::AllReduce
            && call.counts.longest() * call.data_type.size() > 8192
            && self.topology.ranks() > 1;
        let algorithm = if large { Algorithm::TwoShot } else { Algorithm::OneShot };
        let message = within.best_message.min(within.max_message).min(across.max_message) as usize;
        Plan { algorithm, chunk_bytes: message / CHUNK_ALIGN * CHUNK_ALIGN, stripes: 1 }
    }
}
