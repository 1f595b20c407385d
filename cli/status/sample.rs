//! One reading of all ranks of a communicator, and what has changed between two.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use ccl::{RunningCommunicator, Statistics};
use ccl_core::control::{Detail, Response, Survey, Topic};

use super::slowest::{self, Slowest, Waits};

/// A GPU's statistics are read only once somebody has asked, which takes less than this.
const DEVICE_DELAY: Duration = Duration::from_millis(100);

pub struct Sample {
    pub id: u32,
    /// The error says why no rank has answered.
    pub survey: Result<Survey, String>,
}

impl Sample {
    /// `None` if the communicator has gone.
    pub fn take(communicator: &mut RunningCommunicator) -> Option<Self> {
        let is_old = |response: &Response| matches!(response.detail, Detail::Statistics { lag, .. } if lag > DEVICE_DELAY);
        let mut survey = communicator.ask(Topic::Statistics);
        if survey.as_ref().is_ok_and(|survey| survey.responses.iter().any(is_old)) {
            thread::sleep(DEVICE_DELAY);
            survey = communicator.ask(Topic::Statistics);
        }
        let survey = match survey {
            Ok(survey) => Ok(survey),
            Err(reason) => Err(reason?),
        };
        Some(Self { id: communicator.id, survey })
    }

    fn responses(&self) -> impl Iterator<Item = &Response> {
        self.survey.iter().flat_map(|survey| &survey.responses)
    }
}

/// A communicator as it is reported.
pub struct View<'a> {
    pub id: u32,
    pub name: &'a str,
    pub survey: Result<&'a Survey, &'a String>,
    pub responses: BTreeMap<usize, &'a Response>,
    /// The earlier and the latest statistics of each rank that gave both.
    pub changes: Vec<(&'a Statistics, &'a Statistics)>,
    pub slowest: Option<Slowest>,
}

impl<'a> View<'a> {
    pub fn new(latest: &'a Sample, earlier: &'a [Sample]) -> Self {
        let responses: BTreeMap<_, _> = latest.responses().map(|it| (it.rank, it)).collect();
        let (mut changes, mut waits) = (Vec::new(), BTreeMap::new());
        for response in earlier.iter().filter(|it| it.id == latest.id).flat_map(Sample::responses) {
            if let Detail::Statistics { statistics: before, omits_waits, .. } = &response.detail
                && let Some(after) = responses.get(&response.rank).and_then(|it| statistics(it))
                && after.age() > before.age()
            {
                changes.push((&**before, after));
                waits.insert(response.rank, waits_between(before, *omits_waits, after));
            }
        }
        Self {
            id: latest.id,
            name: latest.survey.as_ref().map_or("", Survey::name),
            survey: latest.survey.as_ref(),
            responses,
            changes,
            slowest: slowest::find(&waits),
        }
    }

    /// The mean over the ranks of the time between their two readings.
    pub fn interval(&self) -> Option<f64> {
        let seconds = self.changes.iter().map(|(before, after)| seconds_between(before, after));
        (!self.changes.is_empty()).then(|| seconds.sum::<f64>() / self.changes.len() as f64)
    }
}

pub fn statistics(response: &Response) -> Option<&Statistics> {
    match &response.detail {
        Detail::Statistics { statistics, .. } => Some(statistics),
        _ => None,
    }
}

fn seconds_between(before: &Statistics, after: &Statistics) -> f64 {
    (after.age() - before.age()).as_secs_f64()
}

fn waits_between(before: &Statistics, omits_waits: bool, after: &Statistics) -> Waits {
    let seconds = seconds_between(before, after);
    let share = |now: Duration, then| (now.saturating_sub(then).as_secs_f64() / seconds).min(1.0);
    // A wait that was left out was no longer than the shortest that was listed.
    let unlisted = before.waits().map(|(_, time)| time).min().filter(|_| omits_waits);
    let wait = |(peer, time)| {
        (peer, share(time, before.waited_for(peer).max(unlisted.unwrap_or_default())))
    };
    let total = share(after.waited(), before.waited());
    Waits { total, by_peer: after.waits().map(wait).filter(|(_, share)| *share > 0.0).collect() }
}
