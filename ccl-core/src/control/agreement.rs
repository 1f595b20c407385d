//! An all-gather that ends with the same result on every survivor, whoever dies meanwhile.
//!
//! Ranks flood facts: who is absent, and each rank's ballot. The lowest rank that is present leads.
//! It proposes the ballots once none is missing, and decides once every rank has accepted. A
//! leader's successor proposes what it last accepted, so a decision is never contradicted. This is
//! hierarchical uniform consensus.
//!
//! A silent rank may still be running across a network partition. Ranks continue only if they
//! outnumber the silent ones, so at most one side does.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::mem::take;
use core::time::Duration;

use super::message::Message;
use super::overlay::{Absence, Overlay};
use super::ranks::name_ranks;
use super::wire::{Wire, wire_enum};
use crate::types::{Error, ErrorKind, Result};

/// The ranks that took part in an agreement, in order, each with the bytes that it contributed.
pub type Ballots = Vec<(usize, Vec<u8>)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fact {
    Absent { rank: usize, absence: Absence },
    Ballot { round: u64, rank: usize, bytes: Vec<u8> },
    Proposal { round: u64, leader: usize, ballots: Ballots },
    Accepted { round: u64, rank: usize, leader: usize },
    Decision { round: u64, ballots: Ballots },
}

wire_enum!(Fact {
    0 => Absent { rank, absence },
    1 => Ballot { round, rank, bytes },
    2 => Proposal { round, leader, ballots },
    3 => Accepted { round, rank, leader },
    4 => Decision { round, ballots },
});

#[derive(Debug, Default)]
pub(super) struct Agreement {
    /// Agreements decided so far. Links keep order, so no fact of a later round can come first.
    round: u64,
    ballots: BTreeMap<usize, Vec<u8>>,
    accepted: Option<(usize, Ballots)>,
    /// The latest leader whose proposal each rank has accepted.
    acceptances: BTreeMap<usize, usize>,
    last_decision: Option<Ballots>,
    is_taken: bool,
    /// When this rank first accepted a proposal, in the latest round in which it has.
    pub accepted_at: Duration,
    /// Facts to forward. They are sent as one batch in each tick.
    fresh: Vec<Fact>,
}

impl Agreement {
    pub fn is_open(&self) -> bool {
        !self.ballots.is_empty() || !self.fresh.is_empty()
    }

    pub fn has_ballot_of(&self, rank: usize) -> bool {
        self.ballots.contains_key(&rank)
    }

    pub fn start(&mut self, bytes: Vec<u8>, overlay: &mut Overlay) {
        self.learn(Fact::Ballot { round: self.round, rank: overlay.rank, bytes }, overlay);
    }

    pub fn take(&mut self) -> Option<Ballots> {
        let is_taken = core::mem::replace(&mut self.is_taken, true);
        self.last_decision.as_ref().filter(|_| !is_taken).cloned()
    }

    /// The ranks that are present and have sent no ballot.
    pub fn missing(&self, overlay: &Overlay) -> Vec<usize> {
        overlay.present().filter(|rank| !self.ballots.contains_key(rank)).collect()
    }

    /// Returns `None` for a fact that no correct peer sends.
    pub fn learn(&mut self, fact: Fact, overlay: &mut Overlay) -> Option<()> {
        let is_valid = |ballots: &Ballots| {
            ballots.is_sorted_by(|a, b| a.0 < b.0)
                && ballots.last().is_some_and(|(rank, _)| *rank < overlay.size)
        };
        match fact {
            Fact::Absent { rank, .. }
            | Fact::Ballot { rank, .. }
            | Fact::Accepted { rank, .. }
            | Fact::Proposal { leader: rank, .. }
                if rank >= overlay.size =>
            {
                return None;
            }
            Fact::Proposal { ref ballots, .. } | Fact::Decision { ref ballots, .. }
                if !is_valid(ballots) =>
            {
                return None;
            }
            Fact::Absent { rank, absence } => {
                // A rank that left sent a goodbye on each link, which must be read first.
                let is_heard = overlay.links.get(&rank).is_some_and(|link| link.heard.is_some());
                if absence != Absence::Left || !is_heard {
                    overlay.lose(rank, absence);
                }
            }
            Fact::Ballot { round, rank, ref bytes }
                if round == self.round && !self.ballots.contains_key(&rank) =>
            {
                self.ballots.insert(rank, bytes.clone());
                self.fresh.push(fact);
            }
            Fact::Proposal { round, leader, ref ballots }
                if round == self.round
                    && overlay.is_present(leader)
                    && self.accepted.as_ref().is_none_or(|(former, _)| *former < leader) =>
            {
                if self.accepted.replace((leader, ballots.clone())).is_none() {
                    self.accepted_at = overlay.now;
                }
                self.fresh.push(fact);
                self.learn(Fact::Accepted { round, rank: overlay.rank, leader }, overlay);
            }
            Fact::Accepted { round, rank, leader }
                if round == self.round && self.acceptances.get(&rank) < Some(&leader) =>
            {
                self.acceptances.insert(rank, leader);
                self.fresh.push(fact);
            }
            Fact::Decision { round, ref ballots } if round == self.round => {
                let (last_decision, accepted_at) = (Some(ballots.clone()), self.accepted_at);
                *self = Self { round: round + 1, last_decision, accepted_at, ..Self::default() };
                self.fresh.push(fact);
            }
            _ => {}
        }
        Some(())
    }

    /// Proposes or decides, if this rank leads and its side has a quorum.
    pub fn advance(&mut self, overlay: &mut Overlay) {
        let (round, leader) = (self.round, overlay.rank);
        let leads = self.ballots.contains_key(&leader) && overlay.present().next() == Some(leader);
        if !leads || check_quorum(overlay).is_err() {
            return;
        }
        let ballots = match &self.accepted {
            Some((former, _)) if *former == leader => None,
            Some((_, ballots)) => Some(ballots.clone()),
            None if overlay.present().all(|rank| self.ballots.contains_key(&rank)) => {
                Some(overlay.present().map(|rank| (rank, self.ballots[&rank].clone())).collect())
            }
            None => return,
        };
        if let Some(ballots) = ballots {
            self.learn(Fact::Proposal { round, leader, ballots }, overlay);
        }
        if overlay.present().all(|rank| self.acceptances.get(&rank) == Some(&leader))
            && let Some((_, ballots)) = self.accepted.take()
        {
            self.learn(Fact::Decision { round, ballots }, overlay);
        }
    }

    /// Sends the new facts on every link, and all facts on links that are new.
    pub fn gossip(&mut self, overlay: &mut Overlay) {
        let unannounced = take(&mut overlay.unannounced);
        let absent = |rank: &usize| Fact::Absent { rank: *rank, absence: overlay.absent[rank] };
        let encode =
            |facts: Vec<_>| (!facts.is_empty()).then(|| Message::Facts { facts }.to_bytes());
        let new = encode(unannounced.iter().map(absent).chain(take(&mut self.fresh)).collect());
        let has_new_link = overlay.links.values().any(|link| !link.has_all_facts);
        let all = has_new_link.then(|| overlay.absent.keys().map(absent).chain(self.facts()));
        let all = all.and_then(|facts| encode(facts.collect()));
        overlay.send_to_each(|link| {
            if core::mem::replace(&mut link.has_all_facts, true) { &new } else { &all }.clone()
        });
    }

    fn facts(&self) -> impl Iterator<Item = Fact> {
        let round = self.round;
        let decision = self.last_decision.clone();
        let decision = decision.map(|ballots| Fact::Decision { round: round - 1, ballots });
        let ballots = self.ballots.clone().into_iter();
        let proposal = self.accepted.clone();
        let acceptances = self.acceptances.iter();
        (decision.into_iter())
            .chain(ballots.map(move |(rank, bytes)| Fact::Ballot { round, rank, bytes }))
            .chain(proposal.map(|(leader, ballots)| Fact::Proposal { round, leader, ballots }))
            .chain(acceptances.map(move |(&rank, &leader)| Fact::Accepted { round, rank, leader }))
    }
}

/// A tie goes to the side with the lowest rank. A side that has lost never wins later.
pub(super) fn check_quorum(overlay: &Overlay) -> Result<()> {
    let (here, silent) = (overlay.size - overlay.absent.len(), overlay.silent().count());
    if here > silent || (here == silent && overlay.present().next() < overlay.silent().next()) {
        return Ok(());
    }
    let error = Error::new(
        ErrorKind::PeerLost,
        format_args!(
            "this side of the job ({}) may not go on, since the silent side ({}) may be running \
             and has the better claim",
            name_ranks(overlay.present(), here),
            name_ranks(overlay.silent(), silent),
        ),
        "exit and rejoin by grow or, if those ranks are certainly gone, exclude them by name",
    );
    Err(overlay.silent().take(1).fold(error, Error::with_peer))
}
