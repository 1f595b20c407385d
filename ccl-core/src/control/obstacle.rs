//! Decides whether a stalled call keeps its process from making or starting another call.

use core::time::Duration;

use super::stalls::Stall;
use crate::types::{Occupancy, Series};

/// Where a call that a peer waits for stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// It has not been made. Holds the thread that is expected to make it, if known.
    Thread(Option<u64>),
    /// It is on `stream`, perhaps behind an earlier launch.
    Stream { communicator: u32, stream: u64, launch: u64, occupancy: Occupancy },
    /// It is part of a replay that has not reached it, or that the host has yet to start.
    Replay { communicator: u32, occupancy: Occupancy },
}

/// How a stalled call holds up the awaited one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blocking {
    ComesFirst,
    TakesRoom,
}

impl Obstacle {
    /// Whether `stall`, a call of `communicator`, is in the way. That is certain only where the
    /// process has one thread. A guess counts once the call has lasted for `timeout`.
    pub fn blocking(
        self,
        (communicator, stall, theirs): (u32, &Stall, Occupancy),
        (now, timeout): (Duration, Duration),
        has_one_thread: bool,
    ) -> Option<Blocking> {
        let (call, is_overdue) = (stall.call, now >= stall.since + timeout);
        let (own, ours, place) = match self {
            Self::Thread(guess) => {
                let is_caller = has_one_thread || (is_overdue && guess == Some(call.caller));
                let blocks = call.launch == 0 && call.caller != 0 && is_caller;
                return blocks.then_some(Blocking::ComesFirst);
            }
            _ if !is_overdue || call.launch == 0 => return None,
            Self::Stream { communicator, stream, launch, occupancy } => {
                (communicator, occupancy, Some((stream, launch)).filter(|_| !call.is_replay()))
            }
            Self::Replay { communicator, occupancy } => (communicator, occupancy, None),
        };
        let is_beside = own != communicator && ours.context == theirs.context;
        let is_ordered = own == communicator || is_beside && ours.is_ordered && theirs.is_ordered;
        let takes_room = is_beside && ours.lacks_room && theirs.is_running;
        if let Some((stream, launch)) = place {
            let comes_first = (is_ordered || call.caller == stream) && call.launch < launch;
            let room = takes_room.then_some(Blocking::TakesRoom);
            return comes_first.then_some(Blocking::ComesFirst).or(room);
        }
        // The host does not see in which order replays start, nor on which streams. So only a
        // kernel that runs counts as first. Sends and receives often wait on streams of their own.
        stall.running_since.filter(|since| now >= *since + timeout)?;
        let is_likely_first = is_beside && !ours.is_running && call.series == Series::Collectives;
        match takes_room && !is_ordered {
            true => Some(Blocking::TakesRoom),
            false => (is_ordered || is_likely_first).then_some(Blocking::ComesFirst),
        }
    }
}
