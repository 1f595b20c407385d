//! A rank's status report, and the text that users see of all ranks' reports.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::overlay::Absence;
use super::ranks::name_ranks;
use super::survey::{Detail, Response, Survey, Topic};
use super::wire::wire_struct;
use crate::types::{CallRecord, Error, Series, has_reached};

/// The most late ranks whose last calls a message quotes.
const MAX_QUOTED: usize = 4;
/// Up to this many ranks each get a status line. Beyond it, ranks in the same state share one.
const MAX_LISTED: usize = 64;
const MAX_LINES: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    pub rank: usize,
    pub absence: Option<Absence>,
    /// Its host and process.
    pub label: String,
    /// The sequence number of its latest collective.
    pub collectives: u32,
    pub last_finished: Option<CallRecord>,
    /// Its oldest unfinished calls, and the seconds that each has been seen to last.
    pub current: Vec<(CallRecord, u32)>,
    /// Its latest split, shrink or grow, and the ranks that take no part in that.
    pub last_child: Option<CallRecord>,
    pub excluded: Vec<usize>,
    /// Set if it has graphs.
    pub awaited_by_replays: Option<Vec<usize>>,
    pub detail: Detail,
}

wire_struct!(Report {
    rank,
    absence,
    label,
    collectives,
    last_finished,
    current,
    last_child,
    excluded,
    awaited_by_replays,
    detail
});

pub(super) type Reports = BTreeMap<usize, Report>;

impl Report {
    pub fn absent(rank: usize, absence: Absence) -> Self {
        Self { rank, absence: Some(absence), ..Self::default() }
    }

    /// Whether it is in a collective that differs from `call` at most in its number.
    fn is_in_like(&self, call: &CallRecord) -> bool {
        let sequence = call.signature.sequence();
        let is_like = |it: &CallRecord| it.signature.renumbered(sequence) == call.signature;
        self.current.iter().any(|(it, _)| it.series == call.series && is_like(it))
    }

    fn is_behind(&self, rank: usize, call: &CallRecord) -> bool {
        let sequence = call.signature.sequence();
        let is_in_counterpart = |(theirs, _): &(CallRecord, u32)| {
            theirs.series == call.series.counterpart(rank)
                && has_reached(theirs.signature.sequence(), sequence)
        };
        match call.series {
            Series::OneSided { .. } => true,
            _ if call.is_replay() => !self.current.iter().any(|it| it.0.matches_replay(rank, call)),
            Series::Collectives => !has_reached(self.collectives, sequence),
            Series::Children { .. } => {
                !self.last_child.is_some_and(|it| is_in_counterpart(&(it, 0)))
            }
            _ => !self.current.iter().any(is_in_counterpart),
        }
    }
}

impl Survey {
    /// The answers of `size` ranks to a question that was asked at the time `start`.
    pub(super) fn of(
        size: usize,
        (topic, start): (Topic, u64),
        reports: Reports,
        failure: Option<&Error>,
    ) -> Self {
        let text = topic.includes_calls().then(|| describe_all(size, &reports));
        let response = |mut report: Report| {
            let activity = topic.includes_calls().then(|| activity(Some(&report)));
            if let Detail::Clock { asked, .. } = &mut report.detail {
                *asked = start;
            }
            let Report { rank, label, detail, .. } = report;
            Response { rank, label, activity: activity.unwrap_or_default(), detail }
        };
        Self {
            size,
            text: text.unwrap_or_default(),
            failure: failure.map(|error| error.problem().into()),
            responses: reports.into_values().map(response).collect(),
        }
    }
}

/// The ranks that have not arrived at `call` of `rank`, as far as they have answered.
pub(super) fn late_ranks(
    rank: usize,
    call: &CallRecord,
    size: usize,
    reports: &Reports,
) -> Vec<usize> {
    let needed = call.series.peer().map_or(0..size, |peer| peer..peer + 1);
    // A rank may replay what its peers launch, and then they number their launches differently.
    let has_graphs = reports.values().any(|it| it.awaited_by_replays.is_some());
    let is_by_shape = has_graphs && call.series == Series::Collectives && !call.is_replay();
    let is_behind = |peer: &usize| {
        reports.get(peer).is_none_or(|it| match is_by_shape {
            true if call.signature.is_rooted() => it.is_behind(rank, call) && !it.is_in_like(call),
            true => !it.is_in_like(call),
            false => it.is_behind(rank, call),
        })
    };
    let mut late: Vec<_> = needed.filter(is_behind).collect();
    if let Some(own) = reports.get(&rank).filter(|_| call.is_child()) {
        late.retain(|peer| own.excluded.binary_search(peer).is_err());
    }
    // A replay that has ended leaves no trace, so a rank that nobody waits for may be ahead.
    if call.is_replay() && call.signature.is_rooted() {
        let waiting = reports.values().filter(|it| !it.is_behind(rank, call));
        let awaited: BTreeSet<_> =
            waiting.flat_map(|it| it.awaited_by_replays.iter().flatten()).collect();
        late.retain(|peer| awaited.contains(peer));
    }
    late
}

/// Names the `late` ranks and their last calls.
pub(super) fn describe_late(late: &[usize], reports: &Reports) -> String {
    if late.is_empty() {
        return "every rank has made the call".into();
    }
    let quote = |rank: &usize| format!("rank {rank} {}", activity(reports.get(rank)));
    let quotes: Vec<_> = late.iter().take(MAX_QUOTED).map(quote).collect();
    let names = name_ranks(late.iter().copied(), late.len());
    let verb = if late.len() == 1 { "has" } else { "have" };
    format!("{names} {verb} not arrived: {}", quotes.join("; "))
}

/// Completes "rank 3 ...".
fn activity(report: Option<&Report>) -> String {
    let Some(report) = report else { return "does not answer".into() };
    match (report.absence, report.current.first(), report.last_finished) {
        (Some(Absence::Left), ..) => "has left".into(),
        (Some(Absence::Dead), ..) => "has died or exited".into(),
        (Some(Absence::Silent), ..) => "is frozen or cut off".into(),
        (None, None, _) if report.awaited_by_replays.is_some() => {
            "waits in no call or replay".into()
        }
        (None, Some((call, _)), _) if call.is_replay() => format!("is in {call}"),
        (None, Some((call, _)), Some(last)) => format!("is in {call}, after {last}"),
        (None, Some((call, _)), None) => format!("is in {call}"),
        (None, None, Some(last)) => format!("last called {last}"),
        (None, None, None) => "has made no call".into(),
    }
}

/// What each rank is doing, and who is holding up whom.
fn describe_all(size: usize, reports: &Reports) -> String {
    let mut lines = Vec::new();
    let activities: Vec<_> = (0..size).map(|rank| (rank, activity(reports.get(&rank)))).collect();
    for run in activities.chunk_by(|a, b| size > MAX_LISTED && a.1 == b.1) {
        let (rank, activity) = &run[0];
        let who = match reports.get(rank).filter(|it| !it.label.is_empty()) {
            _ if run.len() > 1 => format!("each of ranks {rank} to {}", rank + run.len() - 1),
            Some(report) => format!("rank {rank} ({})", report.label),
            None => format!("rank {rank}"),
        };
        lines.push(format!("{who} {activity}"));
    }
    shorten(&mut lines);
    lines.extend(describe_waits(size, reports));
    lines.iter().flat_map(|line| ["  ", line, "\n"]).collect()
}

fn describe_waits(size: usize, reports: &Reports) -> Vec<String> {
    let mut waits = BTreeMap::<String, (CallRecord, Vec<usize>, u32)>::new();
    for report in reports.values() {
        for (call, seconds) in &report.current {
            let wait = waits.entry(call.to_string()).or_insert((*call, Vec::new(), 0));
            wait.1.push(report.rank);
            wait.2 = wait.2.max(*seconds);
        }
    }
    let mut waits: Vec<_> = waits.into_values().collect();
    waits.sort_by_key(|(_, waiting, seconds)| (u32::MAX - seconds, waiting[0]));
    let describe = |(call, waiting, seconds): (CallRecord, Vec<usize>, u32)| {
        let late = late_ranks(waiting[0], &call, size, reports);
        let [late_names, waiting] =
            [&late, &waiting].map(|ranks| name_ranks(ranks.iter().copied(), ranks.len()));
        let verb = if late.len() == 1 { "holds" } else { "hold" };
        let under = if seconds == 0 { "under " } else { "" };
        let seconds = format!("{under}{}", seconds.max(1));
        (!late.is_empty())
            .then(|| format!("{late_names} {verb} up {waiting} in {call}, for {seconds} s so far"))
    };
    waits.into_iter().take(MAX_LINES).filter_map(describe).collect()
}

fn shorten(lines: &mut Vec<String>) {
    if let Some(more) = lines.len().checked_sub(MAX_LINES + 1) {
        lines.truncate(MAX_LINES);
        lines.push(format!("and {} more lines", more + 1));
    }
}
