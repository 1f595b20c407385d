//! Bruck's all-gather of small byte strings, in a logarithmic number of rounds.
//!
//! In round k a rank sends what it holds to the rank 2^k above it. These pairs are the overlay's
//! links, so an all-gather among all ranks opens no others.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use super::Table;
use super::message::Message;
use super::overlay::Overlay;
use super::wire::wire_struct;
use crate::types::Error;

/// The ranks of an all-gather.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Set {
    /// Keeps an all-gather from taking the blocks of one that was given up. Where ranks are
    /// excluded it counts such shrinks, and elsewhere it is 1 once the communicator is revoked.
    pub attempt: u32,
    /// The ranks that take no part, in order.
    pub excluded: Vec<usize>,
}

wire_struct!(Set { attempt, excluded });

impl Set {
    pub const AFTER_REVOKE: Self = Self { attempt: 1, excluded: Vec::new() };

    pub fn includes(&self, rank: usize) -> bool {
        self.excluded.binary_search(&rank).is_err()
    }

    pub fn is_shrink(&self) -> bool {
        !self.excluded.is_empty()
    }
}

/// The all-gathers of one set of ranks. Ranks are numbered within that set, except in arguments
/// and results.
#[derive(Debug)]
pub(super) struct Gather {
    set: Set,
    rank: usize,
    size: usize,
    /// All-gathers finished so far.
    pub number: u64,
    /// Entry i came from the rank i below this one. Empty between all-gathers.
    held: Table,
    /// Blocks by all-gather and sender. A peer is at most one all-gather ahead.
    arrived: BTreeMap<(u64, usize), Table>,
    /// Why the caller left an all-gather unfinished. Peers may hold its blocks or have finished it,
    /// so no other can follow in this set.
    pub abandoned: Option<Error>,
}

impl Gather {
    /// Returns `None` unless `set` excludes other ranks, in order.
    pub fn new(set: &Set, overlay: &Overlay) -> Option<Self> {
        let excluded = &set.excluded;
        let is_valid = excluded.is_sorted_by(|a, b| a < b) && excluded.last() < Some(&overlay.size);
        let rank =
            overlay.rank - excluded.binary_search(&overlay.rank).err().filter(|_| is_valid)?;
        let (size, (held, arrived)) = (overlay.size - excluded.len(), Default::default());
        Some(Self { set: set.clone(), rank, size, number: 0, held, arrived, abandoned: None })
    }

    /// The rank that gets this one's block first.
    pub fn successor(&self) -> usize {
        self.outer((self.rank + 1) % self.size)
    }

    pub fn start(&mut self, mine: Vec<u8>, overlay: &mut Overlay) {
        self.held = vec![mine];
        self.send_round(overlay);
        self.advance(overlay);
    }

    /// Returns `None` for blocks that no correct peer sends.
    pub fn receive(
        &mut self,
        peer: usize,
        number: u64,
        blocks: Table,
        overlay: &mut Overlay,
    ) -> Option<()> {
        let peer = peer - self.set.excluded.binary_search(&peer).err()?;
        let distance = (self.rank + self.size - peer) % self.size;
        let fits = distance.is_power_of_two() && blocks.len() == self.blocks_sent_over(distance);
        (fits && number.wrapping_sub(self.number) <= 1).then(|| {
            self.arrived.insert((number, peer), blocks);
            self.advance(overlay);
        })
    }

    /// The rank whose blocks are needed next.
    pub fn awaited(&self) -> Option<usize> {
        self.next_sender().map(|peer| self.outer(peer))
    }

    pub fn take(&mut self) -> Option<Table> {
        (self.held.len() == self.size).then(|| {
            let mut table = core::mem::take(&mut self.held);
            table.reverse();
            table.rotate_right((self.rank + 1) % self.size);
            self.number += 1;
            table
        })
    }

    fn next_sender(&self) -> Option<usize> {
        let distance = self.held.len();
        (0 < distance && distance < self.size)
            .then(|| (self.rank + self.size - distance) % self.size)
    }

    fn advance(&mut self, overlay: &mut Overlay) {
        while let Some(peer) = self.next_sender()
            && let Some(blocks) = self.arrived.remove(&(self.number, peer))
        {
            self.held.extend(blocks);
            self.send_round(overlay);
        }
    }

    fn send_round(&self, overlay: &mut Overlay) {
        let distance = self.held.len();
        if distance < self.size {
            let blocks = self.held[..self.blocks_sent_over(distance)].to_vec();
            let message = Message::Blocks { set: self.set.clone(), number: self.number, blocks };
            overlay.send(self.outer((self.rank + distance) % self.size), &message);
        }
    }

    fn blocks_sent_over(&self, distance: usize) -> usize {
        distance.min(self.size - distance)
    }

    /// A rank's number in the whole communicator.
    fn outer(&self, inner: usize) -> usize {
        self.set.excluded.iter().fold(inner, |rank, excluded| rank + usize::from(*excluded <= rank))
    }
}
