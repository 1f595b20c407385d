//! Puts the calls that graph replays wait in on the journal.
//!
//! The host does not hear of a replay. Its kernel reports a wait that lasts, again and again, so a
//! replay that does not wait pays nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ccl_core::{Journal, ReplayWait};
use ccl_cuda::Status;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// A wait that goes unreported for this many samples has ended.
const MISSED_SAMPLES: u64 = 6;

struct Sighting {
    sample: u64,
    /// A signature that has been read twice is not torn.
    is_confirmed: bool,
}

pub(super) struct ReplayWatch {
    sampled: Instant,
    samples: u64,
    waits: BTreeMap<ReplayWait, Sighting>,
}

impl ReplayWatch {
    pub fn new() -> Self {
        Self { sampled: Instant::now(), samples: 0, waits: BTreeMap::new() }
    }

    pub fn watch(&mut self, status: &Status, journal: &Journal) {
        let is_needed = status.has_graphs() || !self.waits.is_empty();
        // After a fault, the journal keeps the calls that were waiting.
        if !is_needed || status.has_fault() || self.sampled.elapsed() < SAMPLE_INTERVAL {
            return;
        }
        (self.sampled, self.samples) = (Instant::now(), self.samples + 1);
        for wait in status.take_replay_waits() {
            let is_confirmed = self.waits.contains_key(&wait);
            self.waits.insert(wait, Sighting { sample: self.samples, is_confirmed });
        }
        self.waits.retain(|_, sighting| self.samples - sighting.sample < MISSED_SAMPLES);
        let confirmed = self.waits.iter().filter(|(_, sighting)| sighting.is_confirmed);
        journal.set_replay_waits(confirmed.map(|(wait, _)| *wait));
    }
}
