//! Deadlock detection by edge chasing. A probe goes from a stalled call to the rank that it waits
//! for, then to what that rank waits for, and records this wait chain.
//!
//! The chain ends at a rank that has left, at one that is only late, or in a cycle. For a
//! collective, the probe walks down the ranks until it finds one that has not made the call.
//!
//! A launch also waits for those that leave it no room on its GPU.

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
use crate::types::{CallRecord, Error, ErrorKind, Journal, Occupancy, Result, Series, has_reached};

const MAX_CHAIN: usize = 256;
const MAX_QUOTED: usize = 8;
const ROOM_REMEDY: &str = "set NCCL_LAUNCH_ORDER_IMPLICIT=1 and make calls in the same order on all \
    ranks, or lower NCCL_MAX_CTAS";

/// A stalled call, which waits for the rank of the next step.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Step {
    communicator: u32,
    rank: usize,
    call: CallRecord,
    /// Whether it takes room on its GPU that the call of the previous step needs there.
    takes_room: bool,
}

wire_struct!(Step { communicator, rank, call, takes_room });

/// Asks whether `rank` has made the call that matches the last one in the chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Probe {
    rank: usize,
    chain: Vec<Step>,
    /// Of all ranks that it has passed since the chain's last step.
    wait: Wait,
}

wire_struct!(Probe { rank, chain, wait });

/// How some ranks wait in one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Wait {
    /// Whether all have waited for longer than the peer timeout.
    pub is_overdue: bool,
    /// One whose process takes more than its share of a GPU.
    pub exceeds_share: Option<usize>,
}

wire_struct!(Wait { is_overdue, exceeds_share });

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
    Stream { communicator: u32, stream: u64, launch: u64, occupancy: Occupancy },
}

/// How a stalled call holds up the awaited one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blocking {
    ComesFirst,
    TakesRoom,
}

impl Chase {
    /// Whether `stall`, a call of `communicator`, is the obstacle. That is certain only where the
    /// process has one thread. A guess counts once the call has lasted for `timeout`.
    pub(super) fn blocking(
        &self,
        (communicator, stall, theirs): (u32, &Stall, Occupancy),
        (now, timeout): (Duration, Duration),
        has_one_thread: bool,
    ) -> Option<Blocking> {
        let (call, is_overdue) = (stall.call, now >= stall.since + timeout);
        let comes_first = match self.obstacle {
            Obstacle::Thread(_) if call.launch != 0 || call.caller == 0 => false,
            Obstacle::Thread(guess) => has_one_thread || (is_overdue && guess == Some(call.caller)),
            Obstacle::Stream { .. } if !is_overdue => false,
            Obstacle::Stream { communicator: own, stream, launch, occupancy: ours } => {
                let is_beside = own != communicator && ours.context == theirs.context;
                let is_ordered = own == communicator
                    || call.caller == stream
                    || is_beside && ours.is_ordered && theirs.is_ordered;
                let comes_first = is_ordered && (1..launch).contains(&call.launch);
                if !comes_first && is_beside && ours.lacks_room && theirs.is_running {
                    return Some(Blocking::TakesRoom);
                }
                comes_first
            }
        };
        comes_first.then_some(Blocking::ComesFirst)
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
        (call, wait): (CallRecord, Wait),
        chase: Option<(&Chase, Blocking)>,
        overlay: &mut Overlay,
    ) -> Result<()> {
        let mut chain = chase.map(|(chase, _)| chase.probe.chain.clone()).unwrap_or_default();
        let takes_room = chase.is_some_and(|(_, blocking)| blocking == Blocking::TakesRoom);
        let step = Step { communicator: self.communicator, rank: overlay.rank, call, takes_room };
        let at = chain.iter().position(|earlier| Step { takes_room, ..*earlier } == step);
        at.inspect(|at| chain[*at].takes_room = takes_room);
        let verdict = at.map(|at| deadlock(&chain[at..]).with_peer(overlay.rank));
        // The probe goes round a cycle once more, so that each of its communicators fails.
        chain.drain(..at.map_or(0, |at| at + 1));
        chain.push(step);
        if chain.len() <= MAX_CHAIN {
            let rank = call.series.peer().unwrap_or(overlay.below(overlay.rank));
            self.send(Probe { rank, chain, wait }, overlay)?;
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
            let (communicator, occupancy) = (self.communicator, journal.occupancy());
            Obstacle::Stream { communicator, stream, launch, occupancy }
        } else {
            return self.walk_on(probe, Wait::default(), overlay);
        };
        overlay.outputs.push_back(Output::Chase(Chase { probe, obstacle }));
        Ok(())
    }

    /// Continues a probe after no call in this process was found to block the awaited one.
    pub fn resume(&self, chase: Chase, wait: Wait, overlay: &mut Overlay) -> Result<()> {
        match chase.obstacle {
            Obstacle::Thread(_) => Ok(()),
            Obstacle::Stream { .. } => self.walk_on(chase.probe, wait, overlay),
        }
    }

    /// `own` is how this rank waits in the call.
    fn walk_on(&self, probe: Probe, own: Wait, overlay: &mut Overlay) -> Result<()> {
        let Some(&Step { rank: first, call, .. }) = probe.chain.last() else { return Ok(()) };
        let rank =
            if call.series == Series::Collectives { overlay.below(probe.rank) } else { first };
        let wait = Wait {
            is_overdue: probe.wait.is_overdue && own.is_overdue,
            exceeds_share: probe.wait.exceeds_share.or(own.exceeds_share),
        };
        match wait.exceeds_share.filter(|_| wait.is_overdue) {
            // No rank is late, and no chain can follow room on a GPU from one process to another.
            Some(exceeding) if rank == first => Err(exceeded_share(call, exceeding)),
            _ if call.series != Series::Collectives => Ok(()),
            _ => self.send(Probe { rank, wait, ..probe }, overlay),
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

fn exceeded_share(call: CallRecord, rank: usize) -> Error {
    let problem = format_args!(
        "all ranks have made {call}, but their launches cannot all be resident: the communicators \
         that are busy on rank {rank} take more than its share of the GPU"
    );
    Error::new(ErrorKind::Mismatch, problem, ROOM_REMEDY)
}

fn deadlock(cycle: &[Step]) -> Error {
    let is_one = cycle.iter().all(|step| step.communicator == cycle[0].communicator);
    let describe = |Step { communicator, rank, call, .. }: &Step| match is_one {
        true => format!("rank {rank} is in {call}"),
        false => format!("rank {rank} of communicator {communicator:08x} is in {call}"),
    };
    let mut steps: Vec<String> = cycle.iter().take(MAX_QUOTED).map(describe).collect();
    steps.extend((cycle.len() > MAX_QUOTED).then(|| format!("{} more", cycle.len() - MAX_QUOTED)));
    let steps = steps.join(", and ");
    if cycle.iter().any(|step| step.takes_room) {
        let problem = format_args!(
            "these calls wait for each other, since their launches cannot all be resident on the \
             GPUs: {steps}"
        );
        return Error::new(ErrorKind::Mismatch, problem, ROOM_REMEDY);
    }
    Error::new(
        ErrorKind::Mismatch,
        format_args!("these calls wait for each other: {steps}"),
        "make calls in the same order on all ranks, and group sends with their receives",
    )
}
