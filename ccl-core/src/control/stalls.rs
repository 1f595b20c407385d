//! Finds a rank's stalled calls by scanning its journal periodically.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::errors::differing_calls;
use super::message::Message;
use super::report::Report;
use super::wire::wire_struct;
use crate::types::{CallRecord, Error, Journal, Series, Signature, has_reached};

/// How many of the oldest unfinished calls are tracked.
const MAX_WATCHED: usize = 4;
/// The most collectives that ranks compare at a time.
const MAX_COMPARED: usize = 64;

/// A call that was unfinished at the last scan.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stall {
    pub call: CallRecord,
    pub since: Duration,
    /// Since when its kernel has been waiting on the GPU, and not in a stream.
    pub running_since: Option<Duration>,
    pub is_reported: bool,
}

/// How some ranks wait in one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Wait {
    /// Whether all have waited for longer than the peer timeout.
    pub is_overdue: bool,
    /// One whose process takes more than its share of a GPU.
    pub exceeds_share: Option<usize>,
    /// Whether the first has graphs.
    pub has_graphs: bool,
}

wire_struct!(Wait { is_overdue, exceeds_share, has_graphs });

#[derive(Debug)]
pub(super) struct Stalls {
    pub journal: Arc<Journal>,
    pub calls: Vec<Stall>,
    /// The last replays that were tracked. A busy GPU may leave gaps in their reports.
    replays: Vec<Stall>,
    posted: u64,
    /// The calls made and the call waited in, as neighbours were last told.
    told: (u64, Option<CallRecord>),
}

/// The oldest calls, and the oldest of each kind that could hide behind them: receives that are
/// posted ahead may rightly wait for ever. A launch waits for a replay, and not for a peer.
fn watched(mut calls: Vec<CallRecord>) -> Vec<CallRecord> {
    if calls.iter().any(CallRecord::is_replay) {
        calls.retain(|call| call.is_replay() || call.launch == 0);
    }
    let kinds: [fn(&CallRecord) -> bool; 3] =
        [|it| it.series == Series::Collectives, |it| it.caller != 0, CallRecord::is_child];
    let firsts = kinds.map(|is_of_kind| calls.iter().position(is_of_kind));
    let is_watched = |at: usize| at < MAX_WATCHED || firsts.contains(&Some(at));
    calls.into_iter().enumerate().filter_map(|(at, call)| is_watched(at).then_some(call)).collect()
}

impl Stalls {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, calls: Vec::new(), replays: Vec::new(), posted: 0, told: (0, None) }
    }

    /// Scans the journal. If the rank has stopped at a new call, returns a message for its
    /// neighbours, so that calls are compared even if no data passes between them.
    pub fn scan(&mut self, now: Duration) -> Option<Message> {
        let (posted, calls) = (self.journal.posted(), watched(self.journal.unfinished()));
        if self.calls.iter().any(|stall| stall.call.is_replay()) {
            self.replays = self.calls.iter().filter(|it| it.call.is_replay()).copied().collect();
        }
        let running = calls.iter().map(|call| call.launch).find(|launch| *launch != 0);
        let running =
            running.filter(|_| calls[0].is_replay() || self.journal.occupancy().is_running);
        let stall = |call: &CallRecord| {
            let known = self.calls.iter().chain(&self.replays).find(|stall| stall.call == *call);
            let new = Stall { call: *call, since: now, running_since: None, is_reported: false };
            let stall = known.copied().unwrap_or(new);
            let is_running = call.is_replay() || running == Some(call.launch);
            Stall { running_since: is_running.then(|| stall.running_since.unwrap_or(now)), ..stall }
        };
        self.calls = calls.iter().map(stall).collect();
        let stalled = || self.calls.iter().filter(|stall| stall.since < now).map(|it| it.call);
        let has_halted = core::mem::replace(&mut self.posted, posted) == posted;
        let state = (posted, stalled().find(|call| call.series.peer().is_none()));
        let has_changed = (has_halted || stalled().next().is_some()) && state != self.told;
        has_changed.then(|| {
            self.told = state;
            self.recent(state.1)
        })
    }

    /// The calls that were first seen before the time `scan`, and still have not finished.
    pub fn stalled(&self, scan: Duration) -> Vec<Stall> {
        let mut stalls: Vec<_> = self.calls.iter().filter(|it| it.since < scan).copied().collect();
        let unfinished = if stalls.is_empty() { Vec::new() } else { self.journal.unfinished() };
        stalls.retain(|stall| unfinished.contains(&stall.call));
        stalls
    }

    /// The collectives around `waiting`. A stream may have queued many more, which matter less.
    pub fn recent(&self, waiting: Option<CallRecord>) -> Message {
        let mut collectives = self.collectives();
        if let Some(call) = waiting.filter(|call| !call.is_child() && !call.is_replay()) {
            let last = call.signature.sequence().wrapping_add(MAX_COMPARED as u32 / 2);
            collectives.retain(|signature| has_reached(last, signature.sequence()));
        }
        collectives.drain(..collectives.len().saturating_sub(MAX_COMPARED));
        Message::Recent { collectives, waiting }
    }

    /// The first of a peer's collectives that differs from this rank's.
    pub fn compare(&self, rank: usize, peer: usize, theirs: &[Signature]) -> Option<Error> {
        let own: BTreeMap<_, _> =
            self.collectives().into_iter().map(|it| (it.sequence(), it)).collect();
        theirs.iter().find_map(|theirs| {
            let sequence = theirs.sequence();
            let mine = own.get(&sequence).copied().or_else(|| self.journal.rooted(sequence))?;
            (mine != *theirs).then(|| differing_calls((peer, theirs), (rank, mine)))
        })
    }

    /// Compares a collective that `peer` is stalled in. Where either rank `has_graphs`, only two
    /// calls that have both waited for long show that the ranks number them alike.
    pub fn compare_stalled(
        &self,
        (rank, peer): (usize, usize),
        theirs: Signature,
        Wait { is_overdue, has_graphs, .. }: Wait,
    ) -> Option<Error> {
        if !has_graphs && !self.journal.has_graphs() {
            return self.compare(rank, peer, &[theirs]);
        }
        let mine = self.calls.first().filter(|it| it.call.series == Series::Collectives)?.call;
        (is_overdue && !mine.is_replay() && mine.signature.differs_in_root(&theirs))
            .then(|| differing_calls((peer, theirs), (rank, mine)))
    }

    pub fn report(&self, rank: usize, label: String, now: Duration) -> Report {
        let recent = self.journal.recent();
        let with_age = |call: CallRecord| {
            let stall = self.calls.iter().find(|stall| stall.call == call);
            (call, stall.map_or(0, |stall| now.saturating_sub(stall.since).as_secs() as u32))
        };
        Report {
            rank,
            absence: None,
            label,
            collectives: self.journal.sequence(Series::Collectives),
            last_finished: recent.iter().rfind(|call| call.is_finished).copied(),
            current: watched(self.journal.unfinished()).into_iter().map(with_age).collect(),
            last_child: recent.iter().rfind(|call| call.is_child()).copied(),
            excluded: self.journal.excluded(),
            awaited_by_replays: self.journal.awaited_by_replays(),
            ..Report::default()
        }
    }

    /// Those that other ranks number alike.
    fn collectives(&self) -> Vec<Signature> {
        let is_posted = |call: &CallRecord| call.series == Series::Collectives && !call.is_replay();
        let calls = self.journal.recent().into_iter().filter(is_posted);
        let signatures: Vec<_> = calls.map(|it| it.signature).collect();
        // Asked last, so that it covers every call that has been read.
        if self.journal.has_graphs() { Vec::new() } else { signatures }
    }
}
