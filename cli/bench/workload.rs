//! The collectives that can be timed, under nccl-tests' names.

use ccl::raw::{Collective, Side};
use ccl_core::ExhaustiveCollective::*;

/// One kind of call, as all ranks make it together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub name: &'static str,
    /// [`Collective::Send`] stands for a send to the next rank with a receive from the previous.
    pub collective: Collective,
    pub uneven: bool,
}

impl Workload {
    pub const ALL: &[Self] = &[
        Self::even("all_reduce", Collective::AllReduce),
        Self::even("reduce", Collective::Reduce),
        Self::even("broadcast", Collective::Broadcast),
        Self::even("all_gather", Collective::AllGather),
        Self::even("reduce_scatter", Collective::ReduceScatter),
        Self::even("gather", Collective::Gather),
        Self::even("scatter", Collective::Scatter),
        Self::even("alltoall", Collective::AllToAll),
        Self::even("sendrecv", Collective::Send),
        Self::uneven("all_gatherv", Collective::AllGather),
        Self::uneven("reduce_scatterv", Collective::ReduceScatter),
        Self::uneven("alltoallv", Collective::AllToAll),
        Self::even("barrier", Collective::Barrier),
    ];

    /// The even form of `collective`.
    pub const fn of(collective: Collective) -> Self {
        Self::even(collective.name(), collective)
    }

    const fn even(name: &'static str, collective: Collective) -> Self {
        Self { name, collective, uneven: false }
    }

    const fn uneven(name: &'static str, collective: Collective) -> Self {
        Self { name, collective, uneven: true }
    }

    /// Whether the input or the output holds one segment for each rank.
    pub fn has_segments(self) -> bool {
        self.collective.is_per_rank(Side::Input) || self.collective.is_per_rank(Side::Output)
    }

    pub fn has_in_place_form(self) -> bool {
        match self.collective.exhaustive() {
            AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter
            | AllToAll => true,
            Barrier | Send | Receive => false,
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let remote_share = (ranks - 1) as f64 / ranks as f64;
        match self.collective.exhaustive() {
            AllReduce => 2.0 * remote_share,
            Reduce | Broadcast | Send | Receive => 1.0,
            AllGather | ReduceScatter | Gather | Scatter | AllToAll | Barrier => remote_share,
        }
    }
}
