//! Times calls and waits, and reads the clock seldom enough that short calls do not notice.

use alloc::sync::Arc;
use core::cell::Cell;

use crate::types::{Activity, Call, CallCounter, Meter, Signature, Span};

/// Two reads of the clock would be more than half a percent of a shorter call, in nanoseconds.
const SHORT_CALL: u64 = 8_000;
/// A short call stands for this many. It is a prime, so as not to fall into step with the program.
const SAMPLE_INTERVAL: u64 = 1021;
/// The polls without progress after which a wait is timed. Shorter waits are part of any call.
const IDLE_POLLS: u32 = 64;

/// When a call started to be timed. 0 while it is not.
pub(super) type Started = u64;

#[cold]
#[inline(never)]
fn now(meter: &Meter) -> Started {
    meter.now().max(1)
}

/// Counts the calls of one plan, and picks those that are timed.
pub(super) struct Sampler {
    counter: Arc<CallCounter>,
    /// Whether the next call was known to be picked when the latest was counted.
    is_due: Cell<bool>,
    /// The number of the last call that was picked, and its nanoseconds.
    sample: Cell<(u64, u64)>,
}

impl Sampler {
    pub fn new(counter: Arc<CallCounter>) -> Self {
        Self { counter, is_due: Cell::new(true), sample: Cell::new((0, 0)) }
    }

    /// A call starts to run.
    #[inline(always)]
    pub fn start(&self, meter: &Meter) -> Started {
        self.count(meter, self.read_clock_if_due(meter))
    }

    /// The part of [`start`](Self::start) that must come before a call's first messages.
    #[inline(always)]
    pub fn read_clock_if_due(&self, meter: &Meter) -> Started {
        if self.is_due.get() { now(meter) } else { 0 }
    }

    /// The rest, which can hide behind their latency.
    #[inline(always)]
    pub fn count(&self, meter: &Meter, started: Started) -> Started {
        let number = self.counter.count();
        if !self.counter.is_picked(number + 1) {
            return started;
        }
        self.is_due.set(true);
        // A trace that has just begun picks a call without notice.
        if started == 0 && self.counter.is_picked(number) { now(meter) } else { started }
    }

    /// The latest call, which was timed, has ended.
    #[cold]
    #[inline(never)]
    pub fn end(&self, meter: &Meter, start: Started, call: &Call, signature: Signature) {
        let (&Call { collective, root, .. }, end) = (call, meter.now());
        let (nanoseconds, number) = (end.saturating_sub(start), self.counter.calls());
        let mut untimed_nanoseconds = 0;
        if self.counter.is_picked(number) {
            let (last, estimate) = self.sample.replace((number, nanoseconds));
            untimed_nanoseconds = number.saturating_sub(last + 1) * estimate.min(SHORT_CALL);
            if nanoseconds < SHORT_CALL {
                meter.pick_next(&self.counter, number + SAMPLE_INTERVAL);
                self.is_due.set(self.counter.is_picked(number + 1));
            }
        }
        meter.add_time(collective, nanoseconds + untimed_nanoseconds);
        let peer = collective.is_point_to_point().then_some(root as u32);
        let activity = Activity::Call { collective, signature, peer };
        meter.tracer.record(Span { start, end, activity });
    }
}

/// The wait that the meter is timing.
pub(super) struct Wait {
    idle_polls: u32,
    peer: Option<u32>,
}

impl Wait {
    pub const NONE: Self = Self { idle_polls: 0, peer: None };

    /// Counts a poll that found nothing to do for want of `peer`. Returns whether to call
    /// [`begin`](Self::begin).
    #[inline]
    pub fn is_due(&mut self, peer: u32) -> bool {
        self.idle_polls = self.idle_polls.saturating_add(1);
        self.idle_polls >= IDLE_POLLS && self.peer != Some(peer)
    }

    /// Makes the next idle poll due, since a long pause will follow it.
    pub fn expect_pause(&mut self) {
        self.idle_polls = IDLE_POLLS;
    }

    pub fn is_timed(&self) -> bool {
        self.peer.is_some()
    }

    /// Starts to time a wait for `peer` that began `ago` nanoseconds back, and returns its start.
    pub fn begin(&mut self, meter: &Meter, peer: u32, ago: u64) -> Started {
        *self = Self { idle_polls: IDLE_POLLS, peer: Some(peer) };
        meter.wait_for(self.peer, ago).max(1)
    }

    #[inline]
    pub fn end(&mut self, meter: &Meter) {
        if self.is_timed() {
            meter.wait_for(None, 0);
        }
        *self = Self::NONE;
    }
}
