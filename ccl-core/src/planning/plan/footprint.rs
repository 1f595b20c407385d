//! The most resources that an algorithm needs on any rank, computed without building a schedule.

use crate::planning::algorithm::{Across, Algorithm, Within, corners};
use crate::planning::topology::Topology;
use crate::types::Collective;

/// Upper bounds over all ranks and roots.
#[derive(Clone, Copy, Debug)]
pub(super) struct Footprint {
    /// The blocks in one message, and in one that goes to another host.
    pub span: u32,
    pub far_span: u32,
    pub scratch_slots: u32,
    /// Peers on the rank's own host.
    pub near_peers: u32,
    /// Peers on other hosts.
    pub far_peers: u32,
}

impl Footprint {
    pub fn of(algorithm: Algorithm, collective: Collective, topology: &Topology) -> Self {
        use Algorithm::*;
        use Collective::*;
        let placement = &topology.placement;
        let (ranks, hosts, most) = (placement.ranks(), placement.hosts(), placement.most);
        let passes = most.div_ceil(placement.fewest);
        // Blocks per message, scratch slots, and the rails that one rank serves.
        let (span, scratch_slots, rails) = match collective {
            AllReduce => match algorithm {
                Halving => (corners(ranks) / 2, 0, 1),
                TwoLevel(_, across) => (across.blocks_and_span(hosts).1, 0, 1),
                _ => (1, 0, 1),
            },
            Reduce => (1, matches!(algorithm, TwoLevel(..)).into(), 1),
            AllGather => (if algorithm == Bruck { ranks / 2 } else { 1 }, 0, passes),
            ReduceScatter => match algorithm {
                Bruck => (ranks / 2, ranks / 2, passes),
                TwoLevel(..) if placement.is_even() => (1, 1, 1),
                TwoLevel(..) => (1, passes * hosts, passes),
                _ => (1, 0, passes),
            },
            Gather | Scatter if algorithm == Binomial => (ranks / 2, ranks / 2, 1),
            Gather | Scatter | Broadcast | AllToAll | Barrier | Send | Receive => (1, 0, 1),
        };
        let peers = |algorithm, size: u32| match algorithm {
            Ring => 2,
            Tree => 6,
            Binomial | Doubling | Halving => size.ilog2() + 1,
            Bruck => 2 * (size.ilog2() + 1),
            _ => size,
        };
        let (near, far) = match algorithm {
            TwoLevel(within, across) => {
                (if within == Within::Ring { 2 } else { most }, rails * peers(across.flat(), hosts))
            }
            _ => (peers(algorithm, ranks), peers(algorithm, ranks)),
        };
        let (near_peers, far_peers) = (near.min(most - 1), far.min(ranks - placement.fewest));
        let far_span = if matches!(algorithm, TwoLevel(_, Across::TwoShot)) { 1 } else { span };
        Self { span, far_span, scratch_slots, near_peers, far_peers }
    }
}
