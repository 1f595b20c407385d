//! Bruck's all-gather of small byte strings, in a logarithmic number of rounds.
//!
//! In round k a rank sends what it holds to the rank 2^k above it. These pairs are the overlay's
//! links, so an all-gather opens no others.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use super::Table;
use super::message::Message;

#[derive(Debug)]
pub(super) struct Gather {
    rank: usize,
    size: usize,
    /// All-gathers finished so far.
    number: u64,
    /// Entry i came from the rank i below this one. Empty between all-gathers.
    held: Table,
    /// Blocks by all-gather and sender. A peer is at most one all-gather ahead.
    arrived: BTreeMap<(u64, usize), Table>,
}

impl Gather {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, number: 0, held: Vec::new(), arrived: BTreeMap::new() }
    }

    /// Returns the messages to send, as do the other steps.
    pub fn start(&mut self, mine: Vec<u8>) -> Vec<(usize, Message)> {
        self.held = vec![mine];
        self.round().into_iter().chain(self.advance()).collect()
    }

    /// Gives `None` for blocks that no correct peer sends.
    pub fn receive(
        &mut self,
        peer: usize,
        number: u64,
        blocks: Table,
    ) -> Option<Vec<(usize, Message)>> {
        let distance = (self.rank + self.size - peer) % self.size;
        let fits = distance.is_power_of_two() && blocks.len() == self.blocks_sent_over(distance);
        if !fits || number.wrapping_sub(self.number) > 1 {
            return None;
        }
        self.arrived.insert((number, peer), blocks);
        Some(self.advance())
    }

    /// The rank whose blocks are needed next.
    pub fn awaited(&self) -> Option<usize> {
        let distance = self.held.len();
        (0 < distance && distance < self.size)
            .then(|| (self.rank + self.size - distance) % self.size)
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

    fn advance(&mut self) -> Vec<(usize, Message)> {
        let mut messages = Vec::new();
        while let Some(peer) = self.awaited()
            && let Some(blocks) = self.arrived.remove(&(self.number, peer))
        {
            self.held.extend(blocks);
            messages.extend(self.round());
        }
        messages
    }

    fn round(&self) -> Option<(usize, Message)> {
        let distance = self.held.len();
        (distance < self.size).then(|| {
            let blocks = self.held[..self.blocks_sent_over(distance)].to_vec();
            ((self.rank + distance) % self.size, Message::Blocks { number: self.number, blocks })
        })
    }

    fn blocks_sent_over(&self, distance: usize) -> usize {
        distance.min(self.size - distance)
    }
}
