//! Finds a rank's stalled calls by scanning its journal periodically.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::message::Message;
use super::report::Report;
use crate::types::{CallRecord, Error, ErrorKind, Journal, Series, Signature, has_reached};

/// The most unfinished calls to track, oldest first.
const MAX_WATCHED: usize = 4;
/// The most collectives that ranks compare at a time.
const MAX_COMPARED: usize = 64;

/// A call that was unfinished at the last scan.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stall {
    pub call: CallRecord,
    pub since: Duration,
    pub is_reported: bool,
}

#[derive(Debug)]
pub(super) struct Stalls {
    pub journal: Arc<Journal>,
    pub calls: Vec<Stall>,
    posted: u64,
    /// The calls made and the collective waited in, as neighbours were last told.
    told: (u64, Option<u32>),
}

impl Stalls {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, calls: Vec::new(), posted: 0, told: (0, None) }
    }

    /// Scans the journal. If the rank has stopped at a new call, returns a message for its
    /// neighbours, so that calls are compared even if no data passes between them.
    pub fn scan(&mut self, now: Duration) -> Option<Message> {
        let posted = self.journal.posted();
        let stall = |call: CallRecord| {
            let known = self.calls.iter().find(|stall| stall.call.number == call.number);
            known.copied().unwrap_or(Stall { call, since: now, is_reported: false })
        };
        self.calls = self.journal.unfinished().take(MAX_WATCHED).map(stall).collect();
        let stalled = || self.calls.iter().filter(|stall| stall.since < now).map(|it| it.call);
        let has_halted = core::mem::replace(&mut self.posted, posted) == posted;
        let waiting = stalled().find(|call| call.series == Series::Collectives);
        let state = (posted, waiting.map(|call| call.signature.sequence()));
        let has_changed = (has_halted || stalled().next().is_some()) && state != self.told;
        has_changed.then(|| {
            self.told = state;
            self.recent(state.1)
        })
    }

    /// The calls that were first seen before the time `scan`, and still have not finished.
    pub fn stalled(&self, scan: Duration) -> impl Iterator<Item = &Stall> {
        let is_unfinished = |stall: &&Stall| self.journal.unfinished().any(|it| it == stall.call);
        self.calls.iter().filter(move |stall| stall.since < scan).filter(is_unfinished)
    }

    /// The collectives around `waiting`. A stream may have queued many more, which matter less.
    pub fn recent(&self, waiting: Option<u32>) -> Message {
        let mut collectives = self.collectives();
        if let Some(last) = waiting.map(|it| it.wrapping_add(MAX_COMPARED as u32 / 2)) {
            collectives.retain(|signature| has_reached(last, signature.sequence()));
        }
        collectives.drain(..collectives.len().saturating_sub(MAX_COMPARED));
        Message::Recent { collectives, waiting }
    }

    /// The first of a peer's collectives that differs from this rank's.
    pub fn compare(&self, rank: usize, peer: usize, theirs: &[Signature]) -> Option<Error> {
        let theirs: BTreeMap<_, _> = theirs.iter().map(|it| (it.sequence(), it)).collect();
        self.collectives().into_iter().find_map(|mine| {
            let theirs = theirs.get(&mine.sequence()).filter(|theirs| ***theirs != mine)?;
            let problem = format!("rank {peer} asked for {theirs}, but rank {rank} for {mine}");
            let remedy = "make the same calls on all ranks, in the same order";
            Some(Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer))
        })
    }

    pub fn report(&self, rank: usize, label: String, now: Duration) -> Report {
        let recent = self.journal.recent();
        let with_age = |call: &CallRecord| {
            let stall = self.calls.iter().find(|stall| stall.call.number == call.number);
            (*call, stall.map_or(0, |stall| now.saturating_sub(stall.since).as_secs() as u32))
        };
        let current = recent.iter().filter(|call| !call.is_finished).take(MAX_WATCHED);
        Report {
            rank,
            absence: None,
            label,
            collectives: self.journal.sequence(Series::Collectives),
            last_finished: recent.iter().rfind(|call| call.is_finished).copied(),
            current: current.map(with_age).collect(),
            ..Report::default()
        }
    }

    fn collectives(&self) -> Vec<Signature> {
        let recent = self.journal.recent().into_iter();
        recent.filter(|call| call.series == Series::Collectives).map(|it| it.signature).collect()
    }
}
