//! Deadlock detection by edge chasing. A probe goes from a stalled call to the rank that it waits
//! for, then to what that rank waits for, and records this wait chain.
//!
//! The chain ends at a rank that has left, at one that is only late, or in a cycle. For a
//! collective, the probe walks down the ranks until it finds one that has not made the call.
//!
//! A launch also waits for those that leave it no room on its GPU. Ranks do not know which replays
//! they have finished, so the probe of a replay follows the ranks that the kernels wait for.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::errors::{differing_calls, left_early};
use super::message::Message;
use super::obstacle::{Blocking, Obstacle};
use super::overlay::{Output, Overlay};
use super::stalls::{Stalls, Wait};
use super::wire::wire_struct;
use crate::types::{CallRecord, Error, ErrorKind, Journal, Result, Series, has_reached};

/// A probe holds the first steps of its chain and the last. Every call of a cycle starts probes, or
/// waits beside one that does, so some probe has the start of the cycle among those.
const MAX_STEPS: usize = 64;
/// Every probe may take this many steps, every second one twice as many, and so on. So a cycle of
/// any length is found, and a long chain to a late rank costs each rank few messages.
const LEAST_BUDGET: u32 = 128;
const MAX_DOUBLINGS: u32 = 24;
const MAX_QUOTED: usize = 8;
const ROOM_REMEDY: &str = "set NCCL_LAUNCH_ORDER_IMPLICIT=1 and make calls in the same order on all \
    ranks, or lower NCCL_MAX_CTAS";

/// A stalled call, which waits for the rank of the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// How many steps before the last have been left out.
    omitted: usize,
    /// How many more it may take.
    budget: u32,
    /// The ranks not to ask: those that a shrink excludes, or the last that a replay's probe passed.
    skipped: Vec<usize>,
}

wire_struct!(Probe { rank, chain, wait, omitted, budget, skipped });

/// A search among a process's communicators for the stalled call that blocks the awaited one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chase {
    probe: Probe,
    pub(super) obstacle: Obstacle,
}

#[derive(Debug, Default)]
pub(super) struct Tracker {
    /// Equal on all ranks of the communicator.
    pub communicator: u32,
    /// For each neighbour that left, the sequence numbers that it had finished.
    pub final_sequences: BTreeMap<usize, Vec<(Series, u32)>>,
    /// Varies the probes from one scan to the next.
    pub scans: usize,
}

impl Tracker {
    /// Starts a wait chain at `call`, or extends the chain of `chase` with it.
    pub fn follow(
        &self,
        (call, wait): (CallRecord, Wait),
        chase: Option<(&Chase, Blocking)>,
        journal: &Journal,
        overlay: &mut Overlay,
    ) -> Result<()> {
        // Nothing shows which of the peer's calls would end such a wait.
        if matches!(call.series, Series::OneSided { .. }) {
            return Ok(());
        }
        let doublings = self.scans.wrapping_add(overlay.rank).trailing_zeros().min(MAX_DOUBLINGS);
        let (mut chain, mut omitted, budget) = match chase {
            Some((Chase { probe, .. }, _)) => (probe.chain.clone(), probe.omitted, probe.budget),
            None => (Vec::new(), 0, LEAST_BUDGET << doublings),
        };
        let takes_room = chase.is_some_and(|(_, blocking)| blocking == Blocking::TakesRoom);
        let step = Step { communicator: self.communicator, rank: overlay.rank, call, takes_room };
        let at = chain.iter().position(|earlier| Step { takes_room, ..*earlier } == step);
        at.inspect(|at| chain[*at].takes_room = takes_room);
        let verdict = at.map(|at| deadlock(&chain[at..], omitted).with_peer(overlay.rank));
        // The probe goes round a cycle once more, so that each of its communicators fails.
        chain.drain(..at.map_or(0, |at| at + 1));
        if chain.len() >= MAX_STEPS {
            chain.pop();
            omitted = omitted.saturating_add(1);
        }
        chain.push(step);
        let skipped = if call.is_child() { journal.excluded() } else { Vec::new() };
        if let Some(budget) = budget.checked_sub(1) {
            let probe = Probe { rank: overlay.rank, chain, wait, omitted, budget, skipped };
            match call.series.peer() {
                Some(rank) => self.send(Probe { rank, ..probe }, overlay)?,
                None if call.is_replay() => self.send_to_awaited(probe, journal, overlay)?,
                None => self.send(probe.one_down(overlay), overlay)?,
            }
        }
        verdict.map_or(Ok(()), Err)
    }

    pub fn receive(&self, probe: Probe, stalls: &Stalls, overlay: &mut Overlay) -> Result<()> {
        let Some(&last) = probe.chain.last().filter(|_| probe.rank < overlay.size) else {
            return Ok(());
        };
        if probe.rank != overlay.rank {
            let is_known = self.final_sequences.contains_key(&probe.rank);
            return if is_known { self.send(probe, overlay) } else { Ok(()) };
        }
        let journal = &*stalls.journal;
        if last.call.is_replay() {
            return self.receive_for_replay(probe, last, journal, overlay);
        }
        let (series, sequence) = last.wanted();
        let is_wanted = |it: &CallRecord| {
            (it.series, it.signature.sequence()) == (series, sequence) && !it.is_replay()
        };
        let obstacle = if !has_reached(journal.sequence(series), sequence) {
            // A rank that is suspending makes no call, and the other cannot follow it before its
            // launch has ended. With graphs, the numbers prove nothing.
            let own = journal.unfinished().into_iter().find(CallRecord::is_suspension);
            if let Some(own) = own.filter(|_| last.call.launch != 0)
                && !(probe.wait.has_graphs || journal.has_graphs())
            {
                return Err(differing_calls((last.rank, last.call), (overlay.rank, own)));
            }
            // Where one thread receives and another sends, the last caller predicts nothing.
            let (thread, is_sole) = journal.caller();
            Obstacle::Thread((is_sole || series.peer().is_none()).then_some(thread))
        } else if series == Series::Collectives
            && let Some(error) =
                stalls.compare_stalled((overlay.rank, last.rank), last.call.signature, probe.wait)
        {
            return Err(error);
        } else if let Some(call) =
            journal.unfinished().into_iter().find(is_wanted).filter(|it| it.launch != 0)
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

    /// A rank that a kernel waits for long is in the same call, or has not started it.
    fn receive_for_replay(
        &self,
        probe: Probe,
        Step { rank, call, .. }: Step,
        journal: &Journal,
        overlay: &mut Overlay,
    ) -> Result<()> {
        let mut calls = journal.unfinished();
        let first = calls.iter().map(|it| it.launch).find(|launch| *launch != 0);
        calls.retain(|it| Some(it.launch) == first);
        let Some(own) = calls.iter().find(|it| it.matches_replay(rank, &call)) else {
            let (communicator, occupancy) = (self.communicator, journal.occupancy());
            let obstacle = Obstacle::Replay { communicator, occupancy };
            overlay.outputs.push_back(Output::Chase(Chase { probe, obstacle }));
            return Ok(());
        };
        if !own.is_replay() || own.series != Series::Collectives {
            return Ok(());
        }
        if own.signature != call.signature {
            return Err(differing_calls((rank, call), (overlay.rank, own)));
        }
        let Some(budget) = probe.budget.checked_sub(1) else { return Ok(()) };
        self.send_to_awaited(Probe { budget, ..probe }, journal, overlay)
    }

    /// Passes the probe to one of the ranks that this rank's replay waits for, each in its turn.
    fn send_to_awaited(
        &self,
        mut probe: Probe,
        journal: &Journal,
        overlay: &mut Overlay,
    ) -> Result<()> {
        probe.skipped.drain(..probe.skipped.len().saturating_sub(MAX_STEPS));
        probe.skipped.push(overlay.rank);
        let mut awaited = journal.awaited_by_replays().unwrap_or_default();
        awaited.retain(|rank| *rank < overlay.size && !probe.skipped.contains(rank));
        let Some(turn) = self.scans.checked_rem(awaited.len()) else { return Ok(()) };
        self.send(Probe { rank: awaited[turn], ..probe }, overlay)
    }

    /// Continues a probe after no call in this process was found to block the awaited one.
    pub fn resume(&self, chase: Chase, wait: Wait, overlay: &mut Overlay) -> Result<()> {
        match chase.obstacle {
            Obstacle::Thread(_) | Obstacle::Replay { .. } => Ok(()),
            Obstacle::Stream { .. } => self.walk_on(chase.probe, wait, overlay),
        }
    }

    /// `own` is how this rank waits in the call.
    fn walk_on(&self, probe: Probe, own: Wait, overlay: &mut Overlay) -> Result<()> {
        let Some(&Step { rank: first, call, .. }) = probe.chain.last() else { return Ok(()) };
        let wait = Wait {
            is_overdue: probe.wait.is_overdue && own.is_overdue,
            exceeds_share: probe.wait.exceeds_share.or(own.exceeds_share),
            ..probe.wait
        };
        let next = call.series.peer().is_none().then(|| Probe { wait, ..probe }.one_down(overlay));
        match (next.filter(|it| it.rank != first), wait.exceeds_share.filter(|_| wait.is_overdue)) {
            (Some(next), _) => self.send(next, overlay),
            // No rank is late, and no chain can follow room on a GPU from one process to another.
            (None, Some(exceeding)) => Err(exceeded_share(call, exceeding)),
            (None, None) => Ok(()),
        }
    }

    /// A probe for a rank that has left goes to its successor, which received its goodbye.
    fn send(&self, mut probe: Probe, overlay: &mut Overlay) -> Result<()> {
        let Some(&last) = probe.chain.last() else { return Ok(()) };
        let (series, sequence) = last.wanted();
        // A wrong list of skipped ranks must not keep this going for ever.
        for _ in 0..overlay.size {
            let Some(finished) = self.final_sequences.get(&probe.rank) else { break };
            let reached = finished.iter().find(|(it, _)| *it == series).map_or(0, |(_, it)| *it);
            // What a rank's last replay sent may still be on its way, but not for so long.
            let is_missed = match last.call.is_replay() {
                true => probe.wait.is_overdue,
                false => !has_reached(reached, sequence),
            };
            if is_missed {
                return Err(left_early(probe.rank));
            }
            if series.peer().is_some() || last.call.is_replay() {
                return Ok(());
            }
            probe = probe.one_down(overlay);
        }
        // A rank that could not be reached may have left or not, so both get the probe.
        let direct = Some(probe.rank).filter(|rank| overlay.is_present(*rank));
        let is_reached = |rank: &usize| !overlay.unreached.contains(rank);
        let successor = match direct.filter(is_reached) {
            Some(_) => None,
            None => overlay.successors(probe.rank).find(is_reached),
        };
        for to in direct.into_iter().chain(successor) {
            if to != overlay.rank && probe.rank != last.rank {
                overlay.send(to, &Message::Probe { probe: probe.clone() });
            }
        }
        Ok(())
    }
}

impl Step {
    /// The call that it waits for on other ranks.
    fn wanted(&self) -> (Series, u32) {
        (self.call.series.counterpart(self.rank), self.call.signature.sequence())
    }
}

impl Probe {
    /// Addresses the next rank below that takes part in the call.
    fn one_down(self, overlay: &Overlay) -> Self {
        let below = (1..overlay.size).rev().map(|distance| overlay.above(self.rank, distance));
        let rank = { below }.find(|rank| self.skipped.binary_search(rank).is_err());
        Self { rank: rank.unwrap_or(self.rank), ..self }
    }
}

fn exceeded_share(call: CallRecord, rank: usize) -> Error {
    let problem = format_args!(
        "all ranks have made {call}, but their launches cannot all be resident: the communicators \
         that are busy on rank {rank} take more than its share of the GPU"
    );
    Error::new(ErrorKind::Mismatch, problem, ROOM_REMEDY)
}

fn deadlock(cycle: &[Step], omitted: usize) -> Error {
    let is_one = cycle.iter().all(|step| step.communicator == cycle[0].communicator);
    let describe = |Step { communicator, rank, call, .. }: &Step| match is_one {
        true => format!("rank {rank} is in {call}"),
        false => format!("rank {rank} of communicator {communicator:08x} is in {call}"),
    };
    let mut steps: Vec<String> = cycle.iter().take(MAX_QUOTED).map(describe).collect();
    let more = cycle.len().saturating_add(omitted) - steps.len();
    steps.extend((more > 0).then(|| format!("{more} more")));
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
