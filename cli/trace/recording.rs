//! Has all ranks record, and collects their spans while they do.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::{Duration, Instant};

use ccl::RunningCommunicator;
use ccl_core::control::{Detail, Response, Topic};
use ccl_core::{MAX_SPANS, Span};

use super::clocks::{self, Bounds, Clock};
use crate::running::{each, place, title};

/// The spans of a communicator, unless a flag sets a limit. More would open slowly.
const SPANS: usize = 500_000;
const LEAST_SPANS_PER_RANK: usize = 1000;
/// Collecting this often keeps most of the spans of a job that ends meanwhile.
const COLLECT_INTERVAL: Duration = Duration::from_millis(250);
/// How long a GPU's last records take to reach its host.
const DEVICE_DELAY: Duration = Duration::from_millis(100);
const CLOCK_ROUNDS: usize = 32;
const CLOCK_TIME: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Rank {
    pub label: String,
    pub clock: Clock,
    pub spans: Vec<Span>,
    is_silent: bool,
    has_overflowed: bool,
}

pub struct Recording {
    pub title: String,
    pub size: usize,
    /// The ranks that answered at the start.
    pub ranks: BTreeMap<usize, Rank>,
    round: u32,
}

impl Recording {
    /// Learns the ranks and their clocks.
    pub fn prepare(communicator: &mut RunningCommunicator) -> Result<Self, Option<String>> {
        let survey = communicator.ask(Topic::Statistics)?;
        let title = title(communicator.id, survey.name());
        let present = survey.responses.into_iter().filter(|it| !it.label.is_empty());
        let ranks = present.map(|it| (it.rank, Rank { label: it.label, ..Rank::default() }));
        let mut recording = Self { title, size: survey.size, ranks: ranks.collect(), round: 0 };
        recording.read_clocks(communicator, 0);
        Ok(recording)
    }

    /// What the file lacks.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let warning = |what: &str, applies: fn(Option<&Rank>) -> bool| {
            let mut ranks = (0..self.size).filter(|rank| applies(self.ranks.get(rank)));
            let (first, more) = (ranks.next()?, ranks.count());
            let more = if more == 0 { String::new() } else { format!(" and {more} more") };
            let title = self.title.replace(char::is_control, "?");
            Some(format!("{title}: rank {first}{more} {what}"))
        };
        let silent = "ended, did not answer or began another trace, so calls may be missing";
        let full = "made more calls than fit; lower --seconds, or raise --max-events";
        (warning(silent, |rank| rank.is_none_or(|it| it.is_silent)).into_iter())
            .chain(warning(full, |rank| rank.is_some_and(|it| it.has_overflowed)))
    }

    fn read_clocks(&mut self, communicator: &mut RunningCommunicator, which: usize) {
        let start = Instant::now();
        for _ in (0..CLOCK_ROUNDS).take_while(|round| *round == 0 || start.elapsed() < CLOCK_TIME) {
            for response in communicator.ask(Topic::Clock).unwrap_or_default().responses {
                if let (Detail::Clock { asked, time, answered }, Some(rank)) =
                    (response.detail, self.ranks.get_mut(&response.rank))
                {
                    let bounds = Bounds::of(asked, time, answered);
                    rank.clock.0[which].get_or_insert(bounds).narrow(bounds);
                }
            }
        }
        clocks::share_within_hosts(self.ranks.values_mut().filter_map(
            |Rank { label, clock, .. }| Some((place(label)?.0, clock.0[which].as_mut()?)),
        ));
    }

    /// Collects one round of spans. Returns whether any rank that answers has more.
    fn collect(&mut self, communicator: &mut RunningCommunicator, id: u64, is_last: bool) -> bool {
        self.round += 1;
        let topic = Topic::Spans { id, round: self.round, is_last };
        let mut pages = BTreeMap::new();
        // A rank that has answered so far gets a second chance, or it would skip these spans.
        for _ in 0..2 {
            for Response { rank, detail, .. } in
                communicator.ask(topic).unwrap_or_default().responses
            {
                if let Detail::Spans { page } = detail {
                    pages.insert(rank, page);
                }
            }
            if self.ranks.iter().all(|(rank, it)| it.is_silent || pages.contains_key(rank)) {
                break;
            }
        }
        let mut has_more = false;
        for (number, rank) in &mut self.ranks {
            let Some(page) = pages.remove(number) else {
                rank.is_silent = true;
                continue;
            };
            has_more |= page.has_more && rank.spans.len() < MAX_SPANS && !page.spans.is_empty();
            rank.has_overflowed |= page.has_overflowed;
            rank.spans.extend(page.spans);
        }
        has_more
    }
}

/// Records for `duration`, or until all the communicators have gone.
pub fn record(all: &mut [(Recording, RunningCommunicator)], duration: Duration, most: Option<u32>) {
    let id = RandomState::new().hash_one(std::process::id());
    each(all, |(recording, communicator)| {
        let share = (SPANS / recording.size.max(1)).max(LEAST_SPANS_PER_RANK);
        let (nanoseconds, spans) =
            (duration.as_nanos() as u64, most.map_or(share, |it| it as usize));
        // A rank that misses this is found out when its spans are collected.
        _ = communicator.ask(Topic::StartTrace { id, nanoseconds, spans });
    });
    let end = Instant::now() + duration + DEVICE_DELAY;
    let (mut has_more, mut is_last) = (false, false);
    while has_more || !is_last {
        if !has_more {
            thread::sleep(COLLECT_INTERVAL.min(end.saturating_duration_since(Instant::now())));
        }
        let have_gone = all.iter().flat_map(|(it, _)| it.ranks.values()).all(|it| it.is_silent);
        is_last = have_gone || Instant::now() >= end;
        has_more = each(all, |(it, asked)| it.collect(asked, id, is_last)).contains(&true);
    }
    each(all, |(recording, communicator)| recording.read_clocks(communicator, 1));
}
