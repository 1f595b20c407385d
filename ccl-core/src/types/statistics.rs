//! What a rank's calls have added up to.

use alloc::collections::BTreeMap;
use core::time::Duration;

use crate::types::Collective;

/// One rank's calls of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallTotals {
    /// How many have started.
    pub calls: u64,
    /// The sum of each call's longer buffer on this rank.
    pub bytes: u64,
    /// The time that they have run for, with their waits. That of short host calls is sampled.
    pub time: Duration,
}

/// One rank's totals since its communicator was made. Subtract two readings to get rates.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias("counters", "metrics", "straggler"))]
pub struct Statistics {
    pub(crate) age: Duration,
    pub(crate) totals: [CallTotals; Collective::ALL.len()],
    pub(crate) waited: Duration,
    pub(crate) waits: BTreeMap<usize, Duration>,
}

impl Statistics {
    /// The communicator's age at this reading.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// The totals of one kind of call.
    pub fn of(&self, collective: Collective) -> CallTotals {
        self.totals[collective as usize]
    }

    /// The totals of each kind that has been called.
    pub fn collectives(&self) -> impl Iterator<Item = (Collective, CallTotals)> {
        Collective::ALL.iter().copied().zip(self.totals).filter(|(_, totals)| totals.calls > 0)
    }

    /// How long calls have waited for all peers together. No moment counts twice.
    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// How long calls have waited for `peer`, which may itself have waited for another.
    pub fn waited_for(&self, peer: usize) -> Duration {
        self.waits.get(&peer).copied().unwrap_or_default()
    }

    /// Each peer that calls have waited for and how long, in rank order.
    pub fn waits(&self) -> impl Iterator<Item = (usize, Duration)> {
        self.waits.iter().map(|(peer, time)| (*peer, *time))
    }

    /// For an executor that keeps its own counts.
    #[doc(hidden)]
    pub fn add_calls(&mut self, collective: Collective, calls: u64, bytes: u64, time: Duration) {
        let totals = &mut self.totals[collective as usize];
        totals.calls = totals.calls.wrapping_add(calls);
        totals.bytes = totals.bytes.wrapping_add(bytes);
        totals.time += time;
    }

    /// For an executor that keeps its own counts.
    #[doc(hidden)]
    pub fn add_wait(&mut self, peer: usize, time: Duration) {
        *self.waits.entry(peer).or_default() += time;
        self.waited += time;
    }
}
