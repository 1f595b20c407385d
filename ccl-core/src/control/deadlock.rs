//! Follows a stalled call to the rank that it waits for, and on to what that rank waits for.
//!
//! The trail ends at a rank that has left, at one that is merely late, or where it has been
//! before. A collective's late rank is sought by walking down the ranks.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use super::blame::left_early;
use super::message::Message;
use super::overlay::{Output, Overlay};
use super::stalls::Stall;
use super::wire::wire_struct;
use crate::types::{CallRecord, Error, ErrorKind, Journal, Result, Series, has_reached};

const LONGEST_TRAIL: usize = 256;
const MAX_QUOTED: usize = 8;

/// A stalled call, which waits for the rank of the next step.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Step {
    communicator: u32,
    rank: usize,
    call: CallRecord,
}

wire_struct!(Step { communicator, rank, call });

/// Asks whether `rank` has made its side of the trail's last call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Probe {
    rank: usize,
    trail: Vec<Step>,
}

wire_struct!(Probe { rank, trail });

/// The search, among a process's communicators, for the call that keeps another from being made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chase {
    probe: Probe,
    obstacle: Obstacle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Obstacle {
    /// The call has not been made. This thread probably would, if there is a guess.
    Thread(Option<u64>),
    /// The call is on `stream`, perhaps behind an earlier launch.
    Stream { communicator: u32, stream: u64, launch: u64 },
}

impl Chase {
    /// Whether `stall`, a call of `communicator`, is the obstacle. That is certain only where the
    /// process has one thread. A guess counts once the call has lasted for `patience`.
    pub(super) fn is_held_by(
        &self,
        (communicator, stall): (u32, &Stall),
        (now, patience): (Duration, Duration),
        has_one_thread: bool,
    ) -> bool {
        let (call, is_overdue) = (stall.call, now >= stall.since + patience);
        match self.obstacle {
            Obstacle::Thread(_) if call.launch != 0 || call.caller == 0 => false,
            Obstacle::Thread(guess) => has_one_thread || (is_overdue && guess == Some(call.caller)),
            Obstacle::Stream { communicator: own, stream, launch } => {
                let is_in_line = own == communicator || call.caller == stream;
                is_overdue && is_in_line && (1..launch).contains(&call.launch)
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Tracker {
    /// Equal on all ranks of the communicator.
    pub communicator: u32,
    /// What each neighbour that left had finished.
    pub last_words: BTreeMap<usize, Vec<(Series, u32)>>,
}

impl Tracker {
    /// Starts a trail at `call`, or takes the trail of `chase` on through it.
    pub fn follow(
        &self,
        call: CallRecord,
        chase: Option<&Chase>,
        overlay: &mut Overlay,
    ) -> Result<()> {
        let mut trail = chase.map(|chase| chase.probe.trail.clone()).unwrap_or_default();
        let step = Step { communicator: self.communicator, rank: overlay.rank, call };
        let at = trail.iter().position(|earlier| *earlier == step);
        let verdict = at.map(|at| deadlock(&trail[at..]).with_peer(overlay.rank));
        // A cycle is gone round once more, so that each of its communicators fails.
        trail.drain(..at.map_or(0, |at| at + 1));
        trail.push(step);
        if trail.len() <= LONGEST_TRAIL {
            let rank = call.series.peer().unwrap_or(overlay.below(overlay.rank));
            self.send(Probe { rank, trail }, overlay)?;
        }
        verdict.map_or(Ok(()), Err)
    }

    pub fn receive(&self, probe: Probe, journal: &Journal, overlay: &mut Overlay) -> Result<()> {
        let Some((series, sequence)) = probe.wanted().filter(|_| probe.rank < overlay.size) else {
            return Ok(());
        };
        if probe.rank != overlay.rank {
            let is_known = self.last_words.contains_key(&probe.rank);
            return if is_known { self.send(probe, overlay) } else { Ok(()) };
        }
        let is_wanted =
            |it: &CallRecord| (it.series, it.signature.sequence()) == (series, sequence);
        let obstacle = if !has_reached(journal.sequence(series), sequence) {
            // Where one thread receives and another sends, the last to call is no guide.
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

    /// Nothing in this process holds the wanted call back.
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

    /// A rank that has left is answered for by the next one up, which heard its last words.
    fn send(&self, mut probe: Probe, overlay: &mut Overlay) -> Result<()> {
        let Some(((series, sequence), last)) = probe.wanted().zip(probe.trail.last()) else {
            return Ok(());
        };
        while let Some(finished) = self.last_words.get(&probe.rank) {
            let reached = finished.iter().find(|(it, _)| *it == series).map_or(0, |(_, it)| *it);
            if !has_reached(reached, sequence) {
                return Err(left_early(probe.rank));
            }
            if series != Series::Collectives {
                return Ok(());
            }
            probe.rank = overlay.below(probe.rank);
        }
        let heir = || overlay.successors(probe.rank).next();
        let to = Some(probe.rank).filter(|rank| overlay.is_present(*rank)).or_else(heir);
        if let Some(to) = to.filter(|to| *to != overlay.rank && probe.rank != last.rank) {
            overlay.send(to, &Message::Probe { probe });
        }
        Ok(())
    }
}

impl Probe {
    fn wanted(&self) -> Option<(Series, u32)> {
        let Step { rank, call, .. } = self.trail.last()?;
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
