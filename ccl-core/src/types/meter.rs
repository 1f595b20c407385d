//! Where an executor counts its calls and waits, and any thread reads them.

use alloc::string::String;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use spin::{Mutex, Once};

use crate::types::{Activity, Collective, Span, Statistics, Tracer};

/// A longer name is cut short.
const MAX_NAME_BYTES: usize = 256;
/// How long after a question a device's counts are kept fresh, in nanoseconds.
const INTEREST: u64 = 3_000_000_000;

#[derive(Default)]
struct Counters {
    calls: AtomicU64,
    bytes: AtomicU64,
    nanoseconds: AtomicU64,
}

#[derive(Default)]
struct Locked {
    /// The host's finished waits, or all that a device had counted when it was last read.
    statistics: Statistics,
    is_from_device: bool,
    /// The peer that is being waited for, and since when.
    wait: Option<(u32, u64)>,
    changed_at: u64,
    name: String,
}

/// The statistics of one rank of one communicator. Times are nanoseconds of its clock.
///
/// One thread at a time counts. It takes the lock only when it has to wait anyway.
#[derive(Default)]
pub struct Meter {
    counters: [Counters; Collective::ALL.len()],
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

    /// With one writer, a load and a store do for an atomic addition, which would cost more.
    #[inline(always)]
    pub(crate) fn add(&self, collective: Collective, calls: u64, bytes: u64, nanoseconds: u64) {
        let add = |to: &AtomicU64, more| to.store(to.load(Relaxed).wrapping_add(more), Relaxed);
        let counters = &self.counters[collective as usize];
        add(&counters.calls, calls);
        add(&counters.bytes, bytes);
        add(&counters.nanoseconds, nanoseconds);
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
        drop(locked);
        for (collective, Counters { calls, bytes, nanoseconds }) in
            Collective::ALL.iter().zip(&self.counters)
        {
            let time = Duration::from_nanos(nanoseconds.load(Relaxed));
            statistics.add_calls(*collective, calls.load(Relaxed), bytes.load(Relaxed), time);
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
