//! The ranks' hosts and the links between them. Planning may depend on nothing else.

#[cfg(test)]
pub(crate) mod fixtures;
mod mesh;
mod placement;
#[cfg(test)]
mod tests;

use alloc::collections::BTreeMap;
use alloc::sync::Arc;

pub use mesh::Proximity;
use mesh::{Mesh, Shape};
pub(crate) use placement::Placement;

/// What a rank may put into shared memory in one round, over all its peers. Without a limit, a
/// host's memory would grow with the square of its ranks.
const SHARED_ROUND_BYTES: usize = 2 << 20;
const PAGE: usize = 4 << 10;

use crate::types::{LinkClass, LinkCost, LinkSpeed};

/// The hosts and links of a communicator. Every rank must build it from the same inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The order of ranks for rings and chains.
    pub(crate) placement: Arc<Placement>,
    /// The order of ranks for binomial trees and recursive exchanges.
    pub(crate) cube: Arc<Placement>,
    /// The slowest links that each of the two orders uses within hosts.
    pub(crate) ring_class: LinkClass,
    pub(crate) cube_class: LinkClass,
    within: LinkCost,
    across: LinkCost,
    ranks_per_core: u32,
    nics_per_host: u32,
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
        let placement = Arc::new(Placement::new(hosts));
        Self {
            cube: placement.clone(),
            placement,
            ring_class: within.class,
            cube_class: within.class,
            within,
            across,
            ranks_per_core: 1,
            nics_per_host: 1,
        }
    }

    /// Lays rings and trees along the fast links between each host's GPUs. `path` is asked about
    /// each pair of ranks on one host, lower rank first. The cost `within` hosts should be that of
    /// the slowest pair.
    #[must_use]
    pub fn with_proximity(mut self, path: impl Fn(usize, usize) -> Proximity) -> Self {
        let (mut ring, mut cube) =
            (Placement::clone(&self.placement), Placement::clone(&self.cube));
        let (mut ring_class, mut cube_class) = (LinkClass::SameCard, LinkClass::SameCard);
        // Most clusters have many hosts of few kinds.
        let mut solved = BTreeMap::new();
        for host in 0..ring.hosts() {
            let mut ranks = ring.on(host).to_vec();
            ranks.sort_unstable();
            let mesh = Mesh::new(ranks.len(), |a, b| path(ranks[a] as usize, ranks[b] as usize));
            let [for_ring, for_cube] = solved.entry(mesh).or_insert_with_key(|mesh| {
                [Shape::Ring, Shape::Cube].map(|it| mesh.best_order(it))
            });
            ring.reorder(host, for_ring.devices.iter().map(|&device| ranks[device]));
            cube.reorder(host, for_cube.devices.iter().map(|&device| ranks[device]));
            ring_class = ring_class.max(for_ring.class);
            cube_class = cube_class.max(for_cube.class);
        }
        // Otherwise the hypercube of all ranks does not line up with each host's hypercube.
        let aligned = cube.fewest == cube.most
            && cube.most.is_power_of_two()
            && cube.hosts().is_power_of_two();
        self.cube_class = if aligned { cube_class } else { self.within.class };
        (self.placement, self.cube, self.ring_class) = (Arc::new(ring), Arc::new(cube), ring_class);
        self
    }

    /// Replaces the speeds of links with measured ones.
    #[must_use]
    pub fn with_speeds(mut self, within: LinkSpeed, across: LinkSpeed) -> Self {
        self.within = within.applied_to(self.within);
        self.across = across.applied_to(self.across);
        self
    }

    /// Sets how many network interfaces the ranks of a host spread over, each with the full
    /// bandwidth `across` hosts. Without this, they share one.
    #[must_use]
    pub fn with_nics_per_host(mut self, nics: usize) -> Self {
        self.nics_per_host = nics.clamp(1, crate::types::MAX_RANKS) as u32;
        self
    }

    /// Sets how many ranks share one core, rounded up, on the most oversubscribed machine.
    /// Above 1, every wait costs a context switch and all ranks' work adds up.
    #[must_use]
    pub fn with_ranks_per_core(mut self, ranks: usize) -> Self {
        self.ranks_per_core = ranks.clamp(1, crate::types::MAX_RANKS) as u32;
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
    #[doc(alias = "intra-node")]
    pub fn within(&self) -> LinkCost {
        self.within
    }

    /// The cost of a link between hosts.
    #[doc(alias = "inter-node")]
    pub fn across(&self) -> LinkCost {
        self.across
    }

    /// The cost of the link between two ranks.
    pub fn cost(&self, a: usize, b: usize) -> LinkCost {
        if self.host_of(a) == self.host_of(b) { self.within } else { self.across }
    }

    /// The longest message in shared memory for a rank that sends to so many `peers` at once.
    pub(crate) fn shared_message(&self, peers: u32) -> usize {
        match self.within.class {
            LinkClass::HostMemory => {
                (SHARED_ROUND_BYTES / peers.max(1) as usize / PAGE).max(1) * PAGE
            }
            _ => usize::MAX,
        }
    }

    /// The chunk of a send on the host. Its receiver cannot know how many others run beside it.
    pub(crate) fn transfer_chunk(&self, a: usize, b: usize) -> usize {
        let is_local = self.host_of(a) == self.host_of(b);
        let peers = self.placement.on(self.host_of(a) as u32).len() as u32 - 1;
        let shared = if is_local { self.shared_message(peers) } else { usize::MAX };
        shared.min(self.cost(a, b).max_message as usize)
    }

    /// See [`Topology::with_ranks_per_core`].
    pub fn ranks_per_core(&self) -> usize {
        self.ranks_per_core as usize
    }

    /// See [`Topology::with_nics_per_host`].
    pub fn nics_per_host(&self) -> usize {
        self.nics_per_host as usize
    }
}
