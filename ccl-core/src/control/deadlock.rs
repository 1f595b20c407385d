//! Deadlock detection by edge chasing. A probe goes from a stalled call to the rank that it waits
//! for, then to what that rank waits for, and records this wait chain.
//!
//! The chain ends at a rank that has left, at one that is only late, or in a cycle. For a
//! collective, the probe walks down the ranks until it finds one that has not made the call.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::errors::left_early;
use super::message::Message;
use super::overlay::{Output, Overlay};
use super::stalls::Stall;
use super::wire::wire_struct;
use crate::types::{CallRecord, Error, ErrorKind, Journal, Result, Series, has_reached};

const MAX_CHAIN: usize = 256;
const MAX_QUOTED: usize = 8;

/// A stalled call, which waits for the rank of the next step.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Step {
    communicator: u32,
    rank: usize,
    call: CallRecord,
}

wire_struct!(Step { communicator, rank, call });

/// Asks whether `rank` has made the call that matches the last one in the chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Probe {
    rank: usize,
    chain: Vec<Step>,
}

wire_struct!(Probe { rank, chain });

/// A search among a process's communicators for the stalled call that blocks the awaited one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chase {
    probe: Probe,
    obstacle: Obstacle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Obstacle {
    /// The call has not been made. Holds the thread that is expected to make it, if known.
    Thread(Option<u64>),
    /// The call is on `stream`, perhaps behind an earlier launch.
    Stream { communicator: u32, stream: u64, launch: u64 },
}

impl Chase {
    /// Whether `stall`, a call of `communicator`, is the obstacle. That is certain only where the
    /// process has one thread. A guess counts once the call has lasted for `timeout`.
    pub(super) fn is_blocked_by(
        &self,
        (communicator, stall): (u32, &Stall),
        (now, timeout): (Duration, Duration),
        has_one_thread: bool,
    ) -> bool {
        let (call, is_overdue) = (stall.call, now >= stall.since + timeout);
        match self.obstacle {
            Obstacle::Thread(_) if call.launch != 0 || call.caller == 0 => false,
            Obstacle::Thread(guess) => has_one_thread || (is_overdue && guess == Some(call.caller)),
            Obstacle::Stream { communicator: own, stream, launch } => {
                let is_ordered = own == communicator || call.caller == stream;
                is_overdue && is_ordered && (1..launch).contains(&call.launch)
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Tracker {
    /// Equal on all ranks of the communicator.
    pub communicator: u32,
    /// For each neighbour that left, the sequence numbers that it had finished.
    pub final_sequences: BTreeMap<usize, Vec<(Series, u32)>>,
}

impl Tracker {
    /// Starts a wait chain at `call`, or extends the chain of `chase` with it.
    pub fn follow(
        &self,
        call: CallRecord,
        chase: Option<&Chase>,
        overlay: &mut Overlay,
    ) -> Result<()> {
        let mut chain = chase.map(|chase| chase.probe.chain.clone()).unwrap_or_default();
        let step = Step { communicator: self.communicator, rank: overlay.rank, call };
        let at = chain.iter().position(|earlier| *earlier == step);
        let verdict = at.map(|at| deadlock(&chain[at..]).with_peer(overlay.rank));
        // The probe goes round a cycle once more, so that each of its communicators fails.
        chain.drain(..at.map_or(0, |at| at + 1));
        chain.push(step);
        if chain.len() <= MAX_CHAIN {
            let rank = call.series.peer().unwrap_or(overlay.below(overlay.rank));
            self.send(Probe { rank, chain }, overlay)?;
        }
        verdict.map_or(Ok(()), Err)
    }

    pub fn receive(&self, probe: Probe, journal: &Journal, overlay: &mut Overlay) -> Result<()> {
        let Some((series, sequence)) = probe.wanted().filter(|_| probe.rank < overlay.size) else {
            return Ok(());
        };
        if probe.rank != overlay.rank {
            let is_known = self.final_sequences.contains_key(&probe.rank);
            return if is_known { self.send(probe, overlay) } else { Ok(()) };
        }
        let is_wanted =
            |it: &CallRecord| (it.series, it.signature.sequence()) == (series, sequence);
        let obstacle = if !has_reached(journal.sequence(series), sequence) {
            // Where one thread receives and another sends, the last caller predicts nothing.
            let (thread, is_sole) = journal.caller();
            Obstacle::Thread((is_sole || series == Series::Collectives).then_some(thread))
        } else if let Some(call) = journal.unfinished().find(is_wanted).filter(|it| it.launch != 0)
        {
            let CallRecord { caller: stream, launch, .. } = call;
            Obstacle::Stream { communicator: self.communicator, stream, launch }
        } else {
            return self.walk_on(probe, overlay);
        };
        overlay.outputs.push_back(Output::Chase(Chase { probe, obstacle }));
        Ok(())
    }

    /// Continues a probe after no call in this process was found to block the awaited one.
    pub fn resume(&self, chase: Chase, overlay: &mut Overlay) -> Result<()> {
        match chase.obstacle {
            Obstacle::Thread(_) => Ok(()),
            Obstacle::Stream { .. } => self.walk_on(chase.probe, overlay),
        }
    }

    fn walk_on(&self, probe: Probe, overlay: &mut Overlay) -> Result<()> {
        match probe.wanted() {
            Some((Series::Collectives, _)) => {
                self.send(Probe { rank: overlay.below(probe.rank), ..probe }, overlay)
            }
            _ => Ok(()),
        }
    }

    /// A probe for a rank that has left goes to its successor, which received its goodbye.
    fn send(&self, mut probe: Probe, overlay: &mut Overlay) -> Result<()> {
        let Some(((series, sequence), last)) = probe.wanted().zip(probe.chain.last()) else {
            return Ok(());
        };
        while let Some(finished) = self.final_sequences.get(&probe.rank) {
            let reached = finished.iter().find(|(it, _)| *it == series).map_or(0, |(_, it)| *it);
            if !has_reached(reached, sequence) {
                return Err(left_early(probe.rank));
            }
            if series != Series::Collectives {
                return Ok(());
            }
            probe.rank = overlay.below(probe.rank);
        }
        let successor = || overlay.successors(probe.rank).next();
        let to = Some(probe.rank).filter(|rank| overlay.is_present(*rank)).or_else(successor);
        if let Some(to) = to.filter(|to| *to != overlay.rank && probe.rank != last.rank) {
            overlay.send(to, &Message::Probe { probe });
        }
        Ok(())
    }
}

impl Probe {
    fn wanted(&self) -> Option<(Series, u32)> {
        let Step { rank, call, .. } = self.chain.last()?;
        Some((call.series.counterpart(*rank), call.signature.sequence()))
    }
}

fn deadlock(cycle: &[Step]) -> Error {
    let is_one = cycle.iter().all(|step| step.communicator == cycle[0].communicator);
    let describe = |Step { communicator, rank, call }: &Step| match is_one {
        true => format!("rank {rank} is in {call}"),
        false => format!("rank {rank} of communicator {communicator:08x} is in {call}"),
    };
    let mut steps: Vec<String> = cycle.iter().take(MAX_QUOTED).map(describe).collect();
    steps.extend((cycle.len() > MAX_QUOTED).then(|| format!("{} more", cycle.len() - MAX_QUOTED)));
    Error::new(
        ErrorKind::Mismatch,
        format_args!("these calls wait for each other: {}", steps.join(", and ")),
        "make calls in the same order on all ranks, and group sends with their receives",
    )
}
