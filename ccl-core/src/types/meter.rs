//! Where an executor counts its calls and waits, and any thread reads them.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, fence};
use core::time::Duration;

use spin::{Mutex, Once};

use crate::types::{Activity, Collective, Span, Statistics, Tracer};

/// A longer name is cut short.
const MAX_NAME_BYTES: usize = 256;
/// How long after a question a device's counts are kept fresh, in nanoseconds.
const INTEREST: u64 = 3_000_000_000;

/// Counts calls of one kind and size, so that a call costs one addition and one comparison.
pub(crate) struct CallCounter {
    calls: AtomicU64,
    /// The number of the next call to time.
    picked: AtomicU64,
    collective: Collective,
    bytes: u64,
}

impl CallCounter {
    /// Counts a call, and returns its number. With one writer, a load and a store do for
    /// an atomic addition, which would cost more.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        let number = self.calls() + 1;
        self.calls.store(number, Relaxed);
        number
    }

    #[inline(always)]
    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    #[inline(always)]
    pub fn is_picked(&self, number: u64) -> bool {
        number >= self.picked.load(Relaxed)
    }

    fn add_to(&self, statistics: &mut Statistics) {
        let calls = self.calls();
        statistics.add_calls(
            self.collective,
            calls,
            calls.wrapping_mul(self.bytes),
            Duration::ZERO,
        );
    }
}

#[derive(Default)]
struct Locked {
    /// The host's finished waits and former counters, or what was last read from a device.
    statistics: Statistics,
    counters: Vec<Arc<CallCounter>>,
    is_from_device: bool,
    /// The peer that is being waited for, and since when.
    wait: Option<(u32, u64)>,
    changed_at: u64,
    name: String,
}

/// The statistics of one rank of one communicator. Times are nanoseconds of its clock.
///
/// One thread at a time counts. It takes the lock only when it waits or plans a call.
#[derive(Default)]
pub struct Meter {
    nanoseconds: [AtomicU64; Collective::ALL.len()],
    /// What `ccl trace` records.
    pub tracer: Tracer,
    /// The clock, and its first reading.
    clock: Once<(fn() -> u64, u64)>,
    wanted_until: AtomicU64,
    locked: Mutex<Locked>,
}

impl Meter {
    /// Gives it a monotonic clock. Without one, all times are 0.
    pub fn set_clock(&self, clock: fn() -> u64) {
        self.clock.call_once(|| (clock, clock()));
    }

    /// Reads the clock.
    pub fn now(&self) -> u64 {
        self.clock.get().map_or(0, |(clock, _)| clock())
    }

    /// The time since the clock was set.
    pub(crate) fn age(&self) -> Duration {
        let start = self.clock.get().map_or(0, |(_, start)| *start);
        Duration::from_nanos(self.now().saturating_sub(start))
    }

    /// Sets the name under which people see the communicator.
    pub fn set_name(&self, name: &str) {
        let end = (0..=MAX_NAME_BYTES).rfind(|end| name.is_char_boundary(*end)).unwrap_or(0);
        self.locked.lock().name = name[..end].into();
    }

    pub(crate) fn name(&self) -> String {
        self.locked.lock().name.clone()
    }

    /// A new counter for calls of `bytes` each.
    pub(crate) fn counter(&self, collective: Collective, bytes: u64) -> Arc<CallCounter> {
        let counter =
            Arc::new(CallCounter { calls: 0.into(), picked: 0.into(), collective, bytes });
        let Locked { counters, statistics, .. } = &mut *self.locked.lock();
        // Those that are no longer used make room. With as much again to spare, that is rare.
        if counters.len() == counters.capacity() {
            let unused = counters.extract_if(.., |it| Arc::strong_count(it) == 1);
            unused.for_each(|counter| counter.add_to(statistics));
            counters.reserve(counters.len());
        }
        counters.push(counter.clone());
        counter
    }

    /// Leaves the calls before `number` untimed, unless they are traced.
    pub(crate) fn pick_next(&self, counter: &CallCounter, number: u64) {
        counter.picked.store(number, Relaxed);
        // Either this sees that a trace has started, or `start_trace` undoes the store.
        fence(SeqCst);
        if self.tracer.is_on() {
            counter.picked.store(0, Relaxed);
        }
    }

    pub(crate) fn add_time(&self, collective: Collective, nanoseconds: u64) {
        let total = &self.nanoseconds[collective as usize];
        total.store(total.load(Relaxed).wrapping_add(nanoseconds), Relaxed);
    }

    /// Starts recording `id`, for which every call is timed.
    pub(crate) fn start_trace(&self, id: u64, nanoseconds: u64, spans: usize) {
        self.tracer.start(id, self.now(), nanoseconds, spans);
        fence(SeqCst);
        self.locked.lock().counters.iter().for_each(|counter| counter.picked.store(0, Relaxed));
    }

    /// Ends the present wait, if any, and starts one for `peer`, if any, `ago` nanoseconds back.
    /// Returns the time of the change.
    pub(crate) fn wait_for(&self, peer: Option<u32>, ago: u64) -> u64 {
        // The clock is read under the lock, so that no reading of the totals exceeds a later one.
        let mut locked = self.locked.lock();
        // Another thread may have timed a wait since the caller's began.
        let end = self.now().saturating_sub(ago).max(locked.changed_at);
        locked.changed_at = end;
        let ended = core::mem::replace(&mut locked.wait, peer.map(|peer| (peer, end)));
        if let Some((peer, start)) = ended {
            let time = Duration::from_nanos(end.saturating_sub(start));
            locked.statistics.add_wait(peer as usize, time);
            drop(locked);
            self.tracer.record(Span { start, end, activity: Activity::Wait { peer } });
        }
        end
    }

    /// Ends recording `id` with the wait that is still going on, so that a stalled job shows it.
    pub(crate) fn end_trace(&self, id: u64) {
        let wait = self.locked.lock().wait;
        if let Some((peer, start)) = wait.filter(|_| self.tracer.has(id)) {
            self.tracer.record(Span { start, end: self.now(), activity: Activity::Wait { peer } });
        }
        self.tracer.stop(id);
    }

    pub(crate) fn expire_trace(&self) {
        self.tracer.expire(self.now());
    }

    /// The totals so far. For a device, they are those that were last published.
    pub fn statistics(&self) -> Statistics {
        let locked = self.locked.lock();
        let mut statistics = locked.statistics.clone();
        if locked.is_from_device {
            return statistics;
        }
        if let Some((peer, start)) = locked.wait {
            let time = Duration::from_nanos(self.now().saturating_sub(start));
            statistics.add_wait(peer as usize, time);
        }
        locked.counters.iter().for_each(|counter| counter.add_to(&mut statistics));
        drop(locked);
        for (collective, nanoseconds) in Collective::ALL.iter().zip(&self.nanoseconds) {
            statistics.add_calls(
                *collective,
                0,
                0,
                Duration::from_nanos(nanoseconds.load(Relaxed)),
            );
        }
        Statistics { age: self.age(), ..statistics }
    }

    /// Replaces the totals with those that have just been read from a device.
    pub fn publish(&self, statistics: Statistics) {
        let mut locked = self.locked.lock();
        (locked.statistics, locked.is_from_device) =
            (Statistics { age: self.age(), ..statistics }, true);
    }

    pub(crate) fn note_interest(&self) {
        self.wanted_until.store(self.now() + INTEREST, Relaxed);
    }

    /// Whether somebody outside the process wants a device's totals or spans.
    pub fn is_wanted(&self) -> bool {
        self.tracer.is_on() || self.now() < self.wanted_until.load(Relaxed)
    }
}
