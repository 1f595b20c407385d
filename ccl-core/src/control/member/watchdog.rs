//! The watchdog over a member's calls. It finds what the data path cannot: ranks that wait in
//! different calls, are late, or have left.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::super::deadlock::{Chase, Tracker};
use super::super::message::Message;
use super::super::overlay::{Output, Overlay};
use super::super::report::{Report, Reports, describe_late, late_ranks};
use super::super::stalls::{Stall, Stalls, Wait};
use super::super::status_query::StatusQueries;
use super::super::survey::{Detail, Survey, Topic};
use super::Member;
use crate::types::{CallRecord, Error, ErrorKind, Journal, Result, Series};

/// A call counts as stalled at the second scan, and its wait chain is complete by the third.
const SCAN_INTERVAL: Duration = Duration::from_millis(400);
/// Scans come sooner where a short wait should cause a warning.
const SHORTEST_SCAN_INTERVAL: Duration = Duration::from_millis(25);
/// Up to this size, any rank whose call times out asks all others.
const SMALL_JOB: usize = 64;

/// Why this rank asks the others what they are doing.
#[derive(Debug)]
enum Purpose {
    /// For the owner's `client`, from the time `asked` on the meter's clock.
    Survey {
        client: u64,
        topic: Topic,
        asked: u64,
    },
    Warning(CallRecord),
    Timeout(CallRecord),
}

#[derive(Debug)]
pub(super) struct Watchdog {
    stalls: Stalls,
    tracker: Tracker,
    queries: StatusQueries<Purpose>,
    label: String,
    last_scan: Duration,
    /// The call of many ranks that the rank below this one waits in.
    waiting_below: Option<CallRecord>,
    surveys: Vec<(u64, Survey)>,
}

impl Watchdog {
    fn report(&self, topic: Topic, overlay: &Overlay) -> Report {
        let detail = topic.answer(self.stalls.journal.meter(), overlay.size);
        if !topic.includes_calls() {
            return Report { rank: overlay.rank, detail, ..Report::default() };
        }
        Report { detail, ..self.stalls.report(overlay.rank, self.label.clone(), overlay.now) }
    }

    fn ask(&mut self, purpose: Purpose, peer: Option<usize>, overlay: &mut Overlay) {
        let topic = if let Purpose::Survey { topic, .. } = purpose { topic } else { Topic::Calls };
        let mine = self.report(topic, overlay);
        self.queries.start((purpose, topic), peer, mine, overlay);
    }

    /// How this rank waits in its oldest call.
    fn wait(&self, timeout: Duration, overlay: &Overlay) -> Wait {
        let oldest = self.stalls.stalled(self.last_scan).first().copied();
        Wait {
            is_overdue: oldest.is_some_and(|stall| overlay.now >= stall.since + timeout),
            exceeds_share: self.stalls.journal.occupancy().exceeds_share.then_some(overlay.rank),
            has_graphs: self.stalls.journal.has_graphs(),
        }
    }

    /// Of each run of ranks that wait in one collective, only the first investigates.
    fn investigates(&self, call: &CallRecord, overlay: &Overlay) -> bool {
        let is_follower = self.waiting_below.is_some_and(|below| below.is_like(call));
        call.series.peer().is_some() || overlay.rank == 0 || !is_follower
    }
}

impl Member {
    /// Starts to watch the calls in `journal`. `communicator` is a number that all ranks share,
    /// and `label` tells people where this rank runs.
    pub fn watch(&mut self, journal: Arc<Journal>, communicator: u32, label: String) {
        self.watchdog = Some(Watchdog {
            stalls: Stalls::new(journal),
            tracker: Tracker { communicator, ..Tracker::default() },
            queries: StatusQueries::new(),
            label,
            last_scan: self.overlay.now,
            waiting_below: None,
            surveys: Vec::new(),
        });
    }

    /// Asks every rank about `topic`. `client` is the owner's number for the question.
    pub fn start_survey(&mut self, client: u64, topic: Topic) {
        if let Some(watchdog) = &mut self.watchdog {
            let asked = watchdog.stalls.journal.meter().now();
            watchdog.ask(Purpose::Survey { client, topic, asked }, None, &mut self.overlay);
        }
    }

    /// A client's answers. They are there within a second.
    pub fn take_survey(&mut self) -> Option<(u64, Survey)> {
        self.watchdog.as_mut()?.surveys.pop()
    }

    /// Continues `chase` if one of this communicator's calls is the blocking one. `has_one_thread`
    /// says that the application has no other thread that could make calls.
    pub fn chase(&mut self, chase: &Chase, has_one_thread: bool) -> bool {
        let Some(watchdog) = self.watchdog.as_ref().filter(|_| self.failure.is_none()) else {
            return false;
        };
        let (communicator, times) =
            (watchdog.tracker.communicator, (self.overlay.now, self.limits.peer_timeout));
        let occupancy = watchdog.stalls.journal.occupancy();
        let obstacle = watchdog.stalls.stalled(watchdog.last_scan).iter().find_map(|stall| {
            let blocking =
                chase.obstacle.blocking((communicator, stall, occupancy), times, has_one_thread)?;
            Some((stall.call, blocking))
        });
        let Some((call, blocking)) = obstacle else { return false };
        let (wait, chase) = (watchdog.wait(times.1, &self.overlay), Some((chase, blocking)));
        let outcome = watchdog.tracker.follow(
            (call, wait),
            chase,
            &watchdog.stalls.journal,
            &mut self.overlay,
        );
        self.fail_on_error(outcome);
        true
    }

    /// Takes back its own `chase`, after no member has continued it.
    pub fn resume(&mut self, chase: Chase) {
        let Some(watchdog) = &self.watchdog else { return };
        let wait = watchdog.wait(self.limits.peer_timeout, &self.overlay);
        let outcome = watchdog.tracker.resume(chase, wait, &mut self.overlay);
        self.fail_on_error(outcome);
    }

    /// Returns `None` for a message that no correct peer sends.
    pub(super) fn handle_watchdog(&mut self, peer: usize, message: Message) -> Option<()> {
        let (overlay, Some(watchdog)) = (&mut self.overlay, &mut self.watchdog) else {
            return Some(());
        };
        let outcome = match message {
            Message::Recent { collectives, waiting } => {
                if peer == overlay.below(overlay.rank) {
                    watchdog.waiting_below = waiting;
                }
                watchdog.stalls.compare(overlay.rank, peer, &collectives).map_or(Ok(()), Err)
            }
            Message::Probe { probe } => watchdog.tracker.receive(probe, &watchdog.stalls, overlay),
            Message::Question { query, path, span, topic } => {
                let mine = watchdog.report(topic, overlay);
                return watchdog.queries.question((query, path, span, topic), mine, overlay);
            }
            Message::Answer { query, path, mut report } => {
                // The asker is the last to stamp it.
                if let Detail::Clock { answered, .. } = &mut report.detail {
                    *answered = watchdog.stalls.journal.meter().now();
                }
                return watchdog.queries.answer(query, path, *report, overlay);
            }
            _ => return None,
        };
        self.fail_on_error(outcome);
        Some(())
    }

    /// Does what is due, and returns when there is more.
    pub(super) fn watch_calls(&mut self) -> Option<Duration> {
        let (now, watchdog) = (self.overlay.now, self.watchdog.as_mut()?);
        watchdog.stalls.journal.meter().expire_trace();
        let interval = (self.limits.late_warning / 2).clamp(SHORTEST_SCAN_INTERVAL, SCAN_INTERVAL);
        if self.failure.is_none() && now >= watchdog.last_scan + interval {
            watchdog.last_scan = now;
            let outcome = self.scan();
            self.fail_on_error(outcome);
        }
        loop {
            let watchdog = self.watchdog.as_mut()?;
            let Some((purpose, reports)) = watchdog.queries.finished(&mut self.overlay) else {
                let next_scan = self.failure.is_none().then(|| watchdog.last_scan + interval);
                return next_scan.into_iter().chain(watchdog.queries.deadline()).min();
            };
            self.use_reports(&purpose, reports);
        }
    }

    fn scan(&mut self) -> Result<()> {
        let (overlay, Some(watchdog)) = (&mut self.overlay, &mut self.watchdog) else {
            return Ok(());
        };
        let now = overlay.now;
        if let Some(message) = watchdog.stalls.scan(now) {
            overlay.send_to_all(&message);
        }
        watchdog.tracker.scans = watchdog.tracker.scans.wrapping_add(1);
        let stalls = watchdog.stalls.stalled(now);
        let wait = watchdog.wait(self.limits.peer_timeout, overlay);
        for &Stall { call, .. } in &stalls {
            // Each rank's replay waits for other ranks, so none can stand in for another.
            if call.is_replay() || watchdog.investigates(&call, overlay) {
                watchdog.tracker.follow((call, wait), None, &watchdog.stalls.journal, overlay)?;
            }
        }
        let is_overdue = |stall: &&Stall| now >= stall.since + self.limits.late_warning;
        if let Some(&Stall { call, .. }) =
            stalls.iter().filter(is_overdue).find(|it| !it.is_reported)
        {
            watchdog.stalls.calls.iter_mut().for_each(|stall| stall.is_reported = true);
            if watchdog.investigates(&call, overlay) {
                watchdog.ask(Purpose::Warning(call), call.series.peer(), overlay);
            }
        }
        let Some(&oldest) = stalls.first() else { return Ok(()) };
        let (call, waited) = (oldest.call, now - oldest.since);
        if call.launch != 0 && self.limits.timeout.is_some_and(|limit| waited >= limit) {
            let problem = format_args!("{call} has waited for {:.1} s", waited.as_secs_f64());
            let remedy = "check that all ranks make this call, or raise CCL_TIMEOUT";
            self.suspect(Error::new(ErrorKind::Timeout, problem, remedy));
        }
        Ok(())
    }

    /// Starts to find out who is late for the oldest call, or for the one that gathers. Returns
    /// `false` if there is no call.
    pub(super) fn query_late_ranks(&mut self) -> bool {
        let is_gathering = self.awaited().is_some();
        let (overlay, Some(watchdog)) = (&mut self.overlay, &mut self.watchdog) else {
            return false;
        };
        let mut calls = watchdog.stalls.journal.unfinished().into_iter();
        let Some(call) = calls.find(|call| call.is_child() || !is_gathering) else { return false };
        if overlay.size <= SMALL_JOB || watchdog.investigates(&call, overlay) {
            watchdog.ask(Purpose::Timeout(call), call.series.peer(), overlay);
        }
        true
    }

    fn use_reports(&mut self, purpose: &Purpose, answers: Reports) {
        let (Overlay { rank, size, .. }, reports) = (&self.overlay, &answers);
        let (rank, size) = (*rank, *size);
        match purpose {
            &Purpose::Survey { client, topic, asked } => {
                let survey = Survey::of(size, (topic, asked), answers, self.failure.as_ref());
                if let Some(watchdog) = &mut self.watchdog {
                    watchdog.surveys.push((client, survey));
                }
            }
            Purpose::Warning(call) => {
                let waits = |it: &&Report| it.current.iter().any(|(it, _)| it.is_like(call));
                // Several ranks may have asked. Only the lowest that still waits warns.
                if reports.values().find(waits).is_some_and(|first| first.rank == rank) {
                    let late = describe_late(&late_ranks(rank, call, size, reports), reports);
                    let seconds = self.limits.late_warning.as_secs_f64();
                    let text = format!("rank {rank}: {call} has waited for {seconds} s; {late}");
                    self.overlay.outputs.push_back(Output::Warn { text });
                }
            }
            Purpose::Timeout(call) => {
                let Some((error, _)) = self.suspicion.take() else { return };
                let late = late_ranks(rank, call, size, reports);
                let problem = format!("{}; {}", error.problem(), describe_late(&late, reports));
                let error = Error::new(error.kind(), problem, error.remedy());
                self.fail(late.into_iter().take(1).fold(error, Error::with_peer));
            }
        }
    }

    /// Sends the neighbours its calls for a last comparison, and returns what it has finished.
    pub(super) fn final_sequences(&mut self) -> Vec<(Series, u32)> {
        let Some(watchdog) = &self.watchdog else { return Vec::new() };
        self.overlay.send_to_all(&watchdog.stalls.recent(None));
        watchdog.stalls.journal.finished()
    }

    pub(super) fn record_final_sequences(&mut self, peer: usize, finished: Vec<(Series, u32)>) {
        if let Some(watchdog) = &mut self.watchdog {
            watchdog.tracker.final_sequences.insert(peer, finished);
        }
    }

    fn fail_on_error(&mut self, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.fail(error));
    }
}
