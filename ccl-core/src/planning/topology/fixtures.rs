//! Topologies for tests.

use alloc::vec::Vec;

use super::Topology;
use crate::planning::algorithm::Algorithm;
use crate::planning::schedule::{Lane, Schedule};
use crate::types::{Collective, LinkClass, LinkCost};

/// Rank `r` on host number `hosts[r]`, with shared memory within hosts and a network between.
pub fn placed(hosts: impl IntoIterator<Item = usize>) -> Topology {
    placed_on(hosts, LinkClass::HostMemory)
}

pub fn placed_on(hosts: impl IntoIterator<Item = usize>, within: LinkClass) -> Topology {
    let names: Vec<_> = hosts.into_iter().map(|host| (host as u128).to_le_bytes()).collect();
    Topology::new(&names, LinkCost::typical(within), LinkCost::typical(LinkClass::Network))
}

pub fn one_host(ranks: usize) -> Topology {
    in_blocks(&[ranks])
}

/// Hosts with these numbers of consecutive ranks.
pub fn in_blocks(sizes: &[usize]) -> Topology {
    placed(sizes.iter().enumerate().flat_map(|(host, &size)| core::iter::repeat_n(host, size)))
}

pub fn round_robin(ranks: usize, hosts: usize) -> Topology {
    placed((0..ranks).map(|rank| rank % hosts))
}

/// The calls that have schedules.
pub fn collectives() -> impl Iterator<Item = Collective> {
    Collective::ALL.iter().copied().filter(|collective| !collective.is_point_to_point())
}

/// Every rank's schedule.
pub fn schedules(
    algorithm: Algorithm,
    collective: Collective,
    root: usize,
    topology: &Topology,
) -> Vec<Schedule> {
    let schedule = |rank| algorithm.schedule(collective, root, topology, rank).unwrap();
    (0..topology.ranks()).map(schedule).collect()
}

/// The sender, the receiver and the number of blocks of every message in one round.
pub fn messages(schedules: &[Schedule]) -> Vec<(usize, usize, u32)> {
    let mut messages = Vec::new();
    for (rank, schedule) in schedules.iter().enumerate() {
        for step in schedule.lanes.iter().flat_map(Lane::steps) {
            let links = step.destinations.iter().filter_map(|operand| operand.as_link());
            messages.extend(links.map(|(peer, _)| (rank, peer as usize, step.span)));
        }
    }
    messages
}
