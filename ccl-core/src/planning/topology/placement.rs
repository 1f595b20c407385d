//! Which ranks share a host, and the order in which algorithms visit them.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

/// The ranks, ordered host by host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// Each rank's host. Hosts are numbered in the order of their lowest ranks.
    pub host: Vec<u32>,
    /// The ranks in order. Within a host, neighbours are joined by the fastest links.
    pub order: Vec<u32>,
    /// Each rank's index in `order`.
    pub position: Vec<u32>,
    /// Where each host starts in `order`, and where the last one ends.
    pub starts: Vec<u32>,
    /// The fewest ranks on any host.
    pub fewest: u32,
    /// The most ranks on any host.
    pub most: u32,
}

impl Placement {
    pub fn new(names: &[[u8; 16]]) -> Self {
        let (mut numbers, mut known) = (BTreeMap::new(), Vec::new());
        let mut host = Vec::with_capacity(names.len());
        for run in names.chunk_by(|a, b| a == b) {
            // Round-robin placement goes through the hosts in order, which saves most searches.
            let guess = host.last().map_or(0, |last| last + 1);
            let number = match known.get(guess as usize) {
                Some(name) if *name == run[0] => guess,
                _ => *numbers.entry(u128::from_be_bytes(run[0])).or_insert_with(|| {
                    known.push(run[0]);
                    known.len() as u32 - 1
                }),
            };
            host.resize(host.len() + run.len(), number);
        }

        let mut starts = vec![0; numbers.len() + 1];
        host.iter().for_each(|&host| starts[host as usize + 1] += 1);
        let sizes = starts[1..].iter();
        let (fewest, most) = sizes.fold((u32::MAX, 0), |(lo, hi), &n| (n.min(lo), n.max(hi)));
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);

        let mut free = starts.clone();
        let (mut order, mut position) = (vec![0; names.len()], vec![0; names.len()]);
        for (rank, &host) in host.iter().enumerate() {
            let place = &mut free[host as usize];
            (order[*place as usize], position[rank]) = (rank as u32, *place);
            *place += 1;
        }
        Self { host, order, position, starts, fewest, most }
    }

    /// Puts the ranks of `host` in a new order.
    pub fn reorder(&mut self, host: u32, ranks: impl Iterator<Item = u32>) {
        for (place, rank) in (self.starts[host as usize]..).zip(ranks) {
            (self.order[place as usize], self.position[rank as usize]) = (rank, place);
        }
    }

    pub fn ranks(&self) -> u32 {
        self.host.len() as u32
    }

    pub fn hosts(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    /// The ranks of `host`, in order.
    pub fn on(&self, host: u32) -> &[u32] {
        &self.order[self.starts[host as usize] as usize..self.starts[host as usize + 1] as usize]
    }

    /// The host of `rank`, and the rank's index among that host's ranks.
    pub fn locate(&self, rank: u32) -> (u32, u32) {
        let host = self.host[rank as usize];
        (host, self.position[rank as usize] - self.starts[host as usize])
    }

    /// Whether each host's ranks are consecutive numbers.
    pub fn is_in_blocks(&self) -> bool {
        self.host.is_sorted()
    }

    /// Whether all hosts have equally many ranks.
    pub fn is_even(&self) -> bool {
        self.fewest == self.most
    }

    /// Whether there are both links within hosts and links between them.
    pub fn has_two_levels(&self) -> bool {
        self.hosts() > 1 && self.most > 1
    }
}
