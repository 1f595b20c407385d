//! Where the ranks are and what joins them: all that planning may depend on.

#[cfg(test)]
pub(crate) mod fixtures;

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use crate::transport::LinkCost;

/// The hosts and links of a communicator. Every rank must build it from the same inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    pub(crate) placement: Arc<Placement>,
    within: LinkCost,
    across: LinkCost,
    ranks_per_core: u32,
}

/// The ranks, lined up host by host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// Each rank's host. Hosts are numbered in the order of their lowest ranks.
    pub host: Vec<u32>,
    /// The ranks in line. Within a host, neighbours are joined by the fastest links.
    pub line: Vec<u32>,
    /// Each rank's index in `line`.
    pub position: Vec<u32>,
    /// Where each host starts in `line`, and where the last one ends.
    pub starts: Vec<u32>,
    /// Ranks on the emptiest host.
    pub fewest: u32,
    /// Ranks on the fullest host.
    pub most: u32,
}

impl Topology {
    /// Rank `r` is on the host named `hosts[r]`. Links cost `within` on a host and `across`
    /// between hosts.
    ///
    /// # Panics
    ///
    /// If `hosts` is empty.
    pub fn new(hosts: &[[u8; 16]], within: LinkCost, across: LinkCost) -> Self {
        assert!(!hosts.is_empty(), "a topology needs at least one rank");
        Self { placement: Arc::new(Placement::new(hosts)), within, across, ranks_per_core: 1 }
    }

    /// Says how many ranks take turns on one core, rounded up, on the most crowded machine.
    /// Above 1, every wait costs a context switch and all ranks' work adds up.
    #[must_use]
    pub fn with_ranks_per_core(mut self, ranks: usize) -> Self {
        self.ranks_per_core = ranks.clamp(1, crate::MAX_RANKS) as u32;
        self
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.placement.host.len()
    }

    /// The number of hosts.
    pub fn hosts(&self) -> usize {
        self.placement.hosts() as usize
    }

    /// The host of `rank`. Hosts are numbered in the order of their lowest ranks.
    pub fn host_of(&self, rank: usize) -> usize {
        self.placement.host[rank] as usize
    }

    /// The cost of a link within a host.
    pub fn within(&self) -> LinkCost {
        self.within
    }

    /// The cost of a link between hosts.
    pub fn across(&self) -> LinkCost {
        self.across
    }

    /// The cost of the link between two ranks.
    pub fn cost(&self, a: usize, b: usize) -> LinkCost {
        if self.host_of(a) == self.host_of(b) { self.within } else { self.across }
    }

    /// See [`Topology::with_ranks_per_core`].
    pub fn ranks_per_core(&self) -> usize {
        self.ranks_per_core as usize
    }
}

impl Placement {
    fn new(names: &[[u8; 16]]) -> Self {
        let mut numbers = BTreeMap::new();
        let mut host = Vec::with_capacity(names.len());
        for run in names.chunk_by(|a, b| a == b) {
            let next = numbers.len() as u32;
            let number = *numbers.entry(u128::from_be_bytes(run[0])).or_insert(next);
            host.resize(host.len() + run.len(), number);
        }

        let mut starts = vec![0; numbers.len() + 1];
        host.iter().for_each(|&host| starts[host as usize + 1] += 1);
        let sizes = starts[1..].iter();
        let (fewest, most) = sizes.fold((u32::MAX, 0), |(lo, hi), &n| (n.min(lo), n.max(hi)));
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);

        let mut free = starts.clone();
        let (mut line, mut position) = (vec![0; names.len()], vec![0; names.len()]);
        for (rank, &host) in host.iter().enumerate() {
            let place = &mut free[host as usize];
            (line[*place as usize], position[rank]) = (rank as u32, *place);
            *place += 1;
        }
        Self { host, line, position, starts, fewest, most }
    }

    pub fn ranks(&self) -> u32 {
        self.host.len() as u32
    }

    pub fn hosts(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    /// The ranks of `host`, in line.
    pub fn on(&self, host: u32) -> &[u32] {
        &self.line[self.starts[host as usize] as usize..self.starts[host as usize + 1] as usize]
    }

    /// The host of `rank`, and the rank's index in that host's line.
    pub fn locate(&self, rank: u32) -> (u32, u32) {
        let host = self.host[rank as usize];
        (host, self.position[rank as usize] - self.starts[host as usize])
    }

    /// Whether there are both links within hosts and links between them.
    pub fn has_two_levels(&self) -> bool {
        self.hosts() > 1 && self.most > 1
    }
}
