//! Counts calls. The host cannot see a graph's replays, so kernels count those launches, each in a
//! tally that the host knows the calls of.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ccl_core::{Call, Collective, Side, Statistics};

use crate::kernel::abi;

/// The first tallies hold only time, one for each kind of call.
const KINDS: usize = Collective::ALL.len();

/// A launch's calls and bytes of each kind.
type Contents = [(u64, u64); KINDS];

pub struct Tallies {
    rank: usize,
    ranks: usize,
    /// The calls and bytes outside graphs.
    eager: [[AtomicU64; 2]; KINDS],
    /// The tally of each launch in a graph, by its first call's kind and its contents.
    captured: Mutex<HashMap<(Collective, Contents), u32>>,
}

impl Tallies {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, eager: Default::default(), captured: Mutex::default() }
    }

    /// Counts the calls of a launch outside a graph, and returns its tally. For one thread at a time.
    #[inline]
    pub fn count<'a>(&self, calls: impl Iterator<Item = &'a Call>) -> u32 {
        let mut first = None;
        for call in calls {
            let counters = &self.eager[call.collective as usize];
            for (counter, more) in counters.iter().zip([1, self.bytes(call)]) {
                counter.store(counter.load(Relaxed).wrapping_add(more), Relaxed);
            }
            first.get_or_insert(call.collective as u32);
        }
        first.unwrap_or_default()
    }

    /// The tally of a launch in a graph. When none is left, only its time is counted.
    pub fn assign<'a>(&self, calls: impl Iterator<Item = &'a Call>) -> u32 {
        let (mut first, mut contents) = (None, Contents::default());
        for call in calls {
            let (count, bytes) = &mut contents[call.collective as usize];
            (*count, *bytes) = (*count + 1, bytes.wrapping_add(self.bytes(call)));
            first.get_or_insert(call.collective);
        }
        let Some(first) = first else { return 0 };
        let mut captured = self.captured();
        match KINDS + captured.len() {
            abi::TALLIES => captured.get(&(first, contents)).copied().unwrap_or(first as u32),
            next => *captured.entry((first, contents)).or_insert(next as u32),
        }
    }

    /// How many tallies are in use.
    pub fn used(&self) -> usize {
        KINDS + self.captured().len()
    }

    /// For each tally in use, the kind of its launches' first call.
    pub fn kinds(&self) -> Vec<Collective> {
        let captured = self.captured();
        let mut kinds = Collective::ALL.to_vec();
        kinds.resize(KINDS + captured.len(), Collective::Barrier);
        captured.iter().for_each(|((first, _), tally)| kinds[*tally as usize] = *first);
        kinds
    }

    /// Adds up the calls, given the first tallies as read from the device. A launch's time goes to
    /// the kind of its first call.
    pub fn total(&self, tallies: &[abi::Tally]) -> Statistics {
        let mut statistics = Statistics::default();
        let time = |tally: &abi::Tally| Duration::from_nanos(tally.nanoseconds);
        for ((kind, [calls, bytes]), tally) in Collective::ALL.iter().zip(&self.eager).zip(tallies)
        {
            statistics.add_calls(*kind, calls.load(Relaxed), bytes.load(Relaxed), time(tally));
        }
        for ((first, contents), index) in &*self.captured() {
            let Some(tally) = tallies.get(*index as usize) else { continue };
            statistics.add_calls(*first, 0, 0, time(tally));
            for (kind, (calls, bytes)) in Collective::ALL.iter().zip(contents) {
                let [calls, bytes] = [calls, bytes].map(|it| it.wrapping_mul(tally.launches));
                statistics.add_calls(*kind, calls, bytes, Duration::ZERO);
            }
        }
        statistics
    }

    #[inline]
    fn bytes(&self, call: &Call) -> u64 {
        let len = |side| call.len(side, self.rank, self.ranks);
        (len(Side::Input).max(len(Side::Output)) * call.data_type.size()) as u64
    }

    fn captured(&self) -> MutexGuard<'_, HashMap<(Collective, Contents), u32>> {
        self.captured.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
