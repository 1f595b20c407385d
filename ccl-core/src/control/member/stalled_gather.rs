//! Finds out why an all-gather waits: which rank is late, or that ranks disagree on a shrink.
//!
//! A rank that waits keeps asking the rank that it waits for. That works in set-up and after a
//! failure too, when no watchdog runs.

use core::time::Duration;

use super::super::gather::Set;
use super::super::message::Message;
use super::super::ranks::name_ranks;
use super::Member;
use crate::types::{Error, ErrorKind};

/// The name of a late rank travels one round of the all-gather in this time.
const ASKING_INTERVAL: Duration = Duration::from_millis(100);
/// A rank that has waited for long asks more rarely.
const LONGEST_ASKING_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct Progress {
    started: Duration,
    next_question: Duration,
    was_healthy: bool,
    /// The rank that was awaited, and the one that it waited for in turn.
    late: Option<(usize, usize)>,
    /// When the caller stopped waiting.
    abandoned: Option<Duration>,
}

impl Progress {
    pub fn new(now: Duration, was_healthy: bool) -> Self {
        Self { started: now, next_question: now + ASKING_INTERVAL, was_healthy, ..Self::default() }
    }
}

impl Member {
    /// The rank that has not started the all-gather, as far as is known.
    pub fn late_for_gather(&self) -> Option<usize> {
        let awaited = self.awaited()?;
        let answer = self.gathers.progress.late.filter(|(asked, _)| *asked == awaited);
        Some(answer.map_or(awaited, |(_, late)| late))
    }

    /// Says that the caller has stopped waiting for the all-gather, because of `error`.
    pub fn abandon_gather(&mut self, error: &Error) {
        if self.waits_in_shrink() && error.kind() == ErrorKind::Timeout {
            self.give_up(self.gathers.attempt.saturating_add(1), error.clone());
        }
        self.gathers.progress.abandoned = Some(self.overlay.now);
        if let Some(gather) = self.gathers.all.get_mut(&self.gathers.latest) {
            gather.abandoned = Some(error.clone());
        }
    }

    fn waits_in_gather(&self) -> bool {
        self.awaited().is_some() && self.gathers.progress.abandoned.is_none()
    }

    fn waits_in_shrink(&self) -> bool {
        self.waits_in_gather() && self.gathers.latest.is_shrink()
    }

    /// Does what is due, and returns when there is more.
    pub(super) fn watch_gather(&mut self) -> Option<Duration> {
        let (now, progress) = (self.overlay.now, &self.gathers.progress);
        // A shrink outlasts the loss of a rank, but not the news that calls wait for each other.
        let mismatch = self.failure.as_ref().filter(|it| it.kind() == ErrorKind::Mismatch);
        if let Some(error) = mismatch.filter(|_| progress.was_healthy && self.waits_in_shrink()) {
            self.give_up(self.gathers.attempt.saturating_add(1), error.clone());
        }
        if !self.waits_in_gather() || self.expulsion.is_some() {
            return None;
        }
        let Progress { started, next_question, .. } = self.gathers.progress;
        if now >= next_question {
            let (set, gather) = (&self.gathers.latest, self.gathers.current()?);
            let question = Message::Gathering { set: set.clone(), number: gather.number };
            // The rank that is awaited may rightly be in a shrink that excludes this one.
            let successor = set.is_shrink().then(|| gather.successor());
            for peer in gather.awaited().into_iter().chain(successor) {
                self.overlay.send(peer, &question);
            }
            let interval = ((now - started) / 16).clamp(ASKING_INTERVAL, LONGEST_ASKING_INTERVAL);
            self.gathers.progress.next_question = now + interval;
        }
        Some(self.gathers.progress.next_question)
    }

    pub(super) fn answer_gathering(&mut self, peer: usize, set: Set, number: u64) {
        let is_over = self.gathers.all.get(&set).is_some_and(|gather| gather.number > number);
        if set.is_shrink() && set.attempt == self.gathers.attempt && !is_over {
            self.check_list(peer, &set);
        }
        let attempt = self.gathers.attempt;
        if set.is_shrink() && set.attempt < attempt {
            if let Some(error) = self.gathers.given_up.clone() {
                self.overlay.send(peer, &Message::GaveUp { attempt, error });
            }
        } else if let Some(late) = self.late_for_gather().filter(|_| self.is_in(&set, number)) {
            self.overlay.send(peer, &Message::GatherWaits { set, number, late });
        }
    }

    /// Gives up the shrink if `peer`, which waits in a shrink of `theirs`, will never finish that.
    fn check_list(&mut self, peer: usize, theirs: &Set) {
        let rank = self.overlay.rank;
        if self.failure.is_some() && self.agreement.has_ballot_of(rank) {
            let problem = format_args!(
                "rank {rank} shrinks to the survivors, but rank {peer} excludes a list of ranks"
            );
            let error = Error::new(ErrorKind::Mismatch, problem, "shrink in one way on all ranks");
            return self.give_up(self.gathers.attempt.saturating_add(1), error.with_peer(peer));
        }
        let (mine, Progress { abandoned, .. }) = (&self.gathers.latest, &self.gathers.progress);
        if !mine.is_shrink() || mine == theirs || !mine.includes(peer) || self.awaited().is_none() {
            return;
        }
        // A rank whose list lacks a lost rank is told so, and gets some time to try again.
        let lacks_lost = |set: &Set| self.overlay.absent.keys().any(|rank| set.includes(*rank));
        let is_conflict = match abandoned {
            Some(since) => self.overlay.now >= *since + self.limits.peer_timeout,
            None => !lacks_lost(mine),
        };
        if is_conflict && !lacks_lost(theirs) {
            let error = different_lists([(rank, mine), (peer, theirs)]);
            self.give_up(self.gathers.attempt.saturating_add(1), error);
        }
    }

    /// Returns `None` for a rank that does not exist.
    pub(super) fn note_late(
        &mut self,
        peer: usize,
        set: &Set,
        number: u64,
        late: usize,
    ) -> Option<()> {
        if self.is_in(set, number) && self.awaited() == Some(peer) && late != self.overlay.rank {
            self.gathers.progress.late = Some((peer, late));
        }
        (late < self.overlay.size).then_some(())
    }

    pub(super) fn hear_of_giving_up(&mut self, peer: usize, attempt: u32, error: Error) {
        let is_needed = self.waits_in_shrink() && self.gathers.latest.includes(peer);
        if is_needed && attempt > self.gathers.attempt {
            self.give_up(attempt, error);
        }
    }

    /// Ends the shrink here and on the ranks that wait in it. One that comes later is told then.
    fn give_up(&mut self, attempt: u32, error: Error) {
        self.gathers.all.retain(|set, _| !set.is_shrink() || set.attempt >= attempt);
        (self.gathers.attempt, self.gathers.given_up) = (attempt, Some(error.clone()));
        self.overlay.send_to_all(&Message::GaveUp { attempt, error: error.clone() });
        self.fail(error);
    }

    fn is_in(&self, set: &Set, number: u64) -> bool {
        self.gathers.latest == *set && self.gathers.current().is_some_and(|it| it.number == number)
    }
}

fn different_lists([(rank, mine), (peer, theirs)]: [(usize, &Set); 2]) -> Error {
    // Long lists may differ only where their names are cut off.
    let same = mine.excluded.iter().zip(&theirs.excluded).take_while(|(a, b)| a == b).count();
    let skipped = same.saturating_sub(4);
    let [mine, theirs] = [mine, theirs].map(|Set { excluded, .. }| {
        name_ranks(excluded[skipped..].iter().copied(), excluded.len())
    });
    let problem = format_args!(
        "rank {rank} and rank {peer} exclude different ranks: {mine} against {theirs}"
    );
    let remedy = "give all the same list, or let the survivors agree on one";
    Error::new(ErrorKind::Mismatch, problem, remedy).with_peer(peer)
}
