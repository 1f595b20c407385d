//! A rank's control links, and which ranks are no longer there.
//!
//! Each rank keeps links to the ranks 1, 2, 4, ... places above and below it. A message floods this
//! overlay in a logarithmic number of hops, and bypasses any rank that dies. Other links open
//! when a rank has a question for a particular peer.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::deadlock::Chase;
use super::message::Message;
use super::wire::{Wire, wire_enum};
use crate::types::Series;

/// The most ranks to try at once beyond a run of silent ones.
const MAX_REPAIR_LINKS: usize = 16;

/// What a [`Member`](super::Member) asks its owner to do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Output {
    /// Deliver `bytes` to `peer` in order, opening a link if there is none.
    Send { peer: usize, bytes: Vec<u8> },
    /// Send `bytes` if that is possible at once, and close the link. They may overtake others.
    Close { peer: usize, bytes: Vec<u8> },
    /// Show this to the user.
    Warn { text: String },
    /// Offer this to each member in the process with [`Member::chase`](super::Member::chase). If
    /// none takes it, hand it back with [`Member::resume`](super::Member::resume).
    Chase(Chase),
}

#[derive(Debug, Default)]
pub(super) struct Link {
    pub heard: Option<Duration>,
    pub opened: Duration,
    pub knows_of_failure: bool,
    /// Whether it has been sent all facts of recovery, so that only new ones need follow.
    pub has_all_facts: bool,
    /// Whether it has been sent more than the watchdog's messages, which may be lost.
    pub is_needed: bool,
    pub sent: u64,
    pub received: u64,
    /// A goodbye that has overtaken other messages: their number, and what the peer had finished.
    pub goodbye: Option<(u64, Vec<(Series, u32)>)>,
}

/// Why a peer is no longer there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Absence {
    Left,
    /// Its host refused a connection to it, or it has withdrawn.
    Dead,
    /// Its heartbeats stopped. It may still be running, across a network partition.
    Silent,
}

wire_enum!(Absence { 0 => Left {}, 1 => Dead {}, 2 => Silent {} });

impl Absence {
    /// What to end the peer's link with. A rank that a firewall made out to be dead must stop too.
    pub fn last_message(self) -> Message {
        if self == Self::Left { Message::Heartbeat } else { Message::Expelled }
    }
}

#[derive(Debug)]
pub(super) struct Overlay {
    pub rank: usize,
    pub size: usize,
    pub now: Duration,
    pub links: BTreeMap<usize, Link>,
    pub absent: BTreeMap<usize, Absence>,
    /// Distant ranks that refused the watchdog's link. They may have left, or be behind a firewall.
    pub unreached: BTreeSet<usize>,
    /// Absences that other ranks have not been told of.
    pub unannounced: Vec<usize>,
    pub outputs: VecDeque<Output>,
}

impl Overlay {
    pub fn new(rank: usize, size: usize, now: Duration) -> Self {
        let (links, absent, unreached, unannounced, outputs) = Default::default();
        Self { rank, size, now, links, absent, unreached, unannounced, outputs }
    }

    pub fn above(&self, rank: usize, distance: usize) -> usize {
        (rank + distance) % self.size
    }

    pub fn below(&self, rank: usize) -> usize {
        (rank + self.size - 1) % self.size
    }

    pub fn is_present(&self, rank: usize) -> bool {
        !self.absent.contains_key(&rank)
    }

    pub fn present(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|rank| self.is_present(*rank))
    }

    /// The ranks above `rank` that are still there, nearest first.
    pub fn successors(&self, rank: usize) -> impl Iterator<Item = usize> {
        let ranks = (1..self.size).map(move |distance| self.above(rank, distance));
        ranks.filter(|rank| self.is_present(*rank))
    }

    pub fn is_neighbour(&self, peer: usize) -> bool {
        let distance = self.rank.abs_diff(peer);
        distance.is_power_of_two() || (self.size - distance).is_power_of_two()
    }

    pub fn silent(&self) -> impl Iterator<Item = usize> {
        self.absent.iter().filter(|(_, why)| **why == Absence::Silent).map(|(rank, _)| *rank)
    }

    pub fn link(&mut self, peer: usize) -> &mut Link {
        self.links.entry(peer).or_insert(Link { opened: self.now, ..Link::default() })
    }

    pub fn send(&mut self, peer: usize, message: &Message) {
        if self.is_present(peer) {
            let link = self.link(peer);
            link.sent += 1;
            link.is_needed |= !matches!(
                message,
                Message::Probe { .. } | Message::Question { .. } | Message::Answer { .. }
            );
            self.outputs.push_back(Output::Send { peer, bytes: message.to_bytes() });
        }
    }

    pub fn send_to_all(&mut self, message: &Message) {
        let bytes = message.to_bytes();
        self.send_to_each(|_| Some(bytes.clone()));
    }

    pub fn send_to_each(&mut self, mut bytes: impl FnMut(&mut Link) -> Option<Vec<u8>>) {
        for (&peer, link) in &mut self.links {
            let bytes = bytes(link).inspect(|_| link.sent += 1);
            self.outputs.extend(bytes.map(|bytes| Output::Send { peer, bytes }));
        }
    }

    pub fn close(&mut self, peer: usize, last: &Message) {
        self.links.remove(&peer);
        self.outputs.push_back(Output::Close { peer, bytes: last.to_bytes() });
    }

    pub fn close_all(&mut self, last: &Message) {
        while let Some(&peer) = self.links.keys().next() {
            self.close(peer, last);
        }
    }

    pub fn lose(&mut self, peer: usize, absence: Absence) {
        if self.is_present(peer) {
            self.absent.insert(peer, absence);
            self.unannounced.push(peer);
            self.close(peer, &absence.last_message());
        }
    }

    /// Links to the next rank that is still there, so that the survivors stay connected and each
    /// rank is watched. A timeout is slow, so past silent ranks several are tried at once.
    pub fn repair(&mut self) {
        let passed = (1..self.size).map_while(|at| self.absent.get(&self.above(self.rank, at)));
        let width = 1 + passed.filter(|why| **why == Absence::Silent).count().min(MAX_REPAIR_LINKS);
        let wanted = self.successors(self.rank).take(width);
        for peer in wanted.filter(|peer| !self.links.contains_key(peer)).collect::<Vec<_>>() {
            self.send(peer, &Message::Heartbeat);
        }
    }
}
