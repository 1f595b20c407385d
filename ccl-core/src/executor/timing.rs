//! Times calls and waits, and reads the clock seldom enough that short calls do not notice.

use core::cell::Cell;

use super::cached_plan::CachedPlan;
use crate::types::{Activity, Call, Meter, Signature, Span};

/// Two reads of the clock would be more than half a percent of a shorter call, in nanoseconds.
const SHORT_CALL: u64 = 8_000;
/// The calls that count as lasting as long as the short one before them. Samples are a prime
/// number apart, so that they do not fall into step with the program.
const UNTIMED_CALLS: u32 = 126;
/// The polls without progress after which a wait is timed. Shorter waits are part of any call.
const IDLE_POLLS: u32 = 64;

/// When a call started to be timed. 0 while it is not.
pub(super) type Started = u64;

/// Picks the calls of one plan that are timed.
pub(super) struct Sampler {
    bytes: u64,
    untimed_left: Cell<u32>,
    estimate: Cell<u32>,
}

impl Sampler {
    pub fn new(bytes: usize) -> Self {
        Self { bytes: bytes as u64, untimed_left: Cell::new(0), estimate: Cell::new(0) }
    }
}

impl CachedPlan {
    /// A call starts to run.
    #[inline(always)]
    pub fn start_timing(&self, meter: &Meter) -> Started {
        #[cold]
        fn now(meter: &Meter) -> Started {
            meter.now().max(1)
        }
        if self.sampler.untimed_left.get() == 0 || meter.tracer.is_on() { now(meter) } else { 0 }
    }

    /// Follows [`start_timing`](Self::start_timing), after the call's first messages.
    #[inline(always)]
    pub fn count(&self, meter: &Meter, started: Started) {
        let Sampler { bytes, untimed_left, estimate } = &self.sampler;
        let mut nanoseconds = 0;
        if started == 0 {
            untimed_left.set(untimed_left.get() - 1);
            nanoseconds = estimate.get();
        }
        meter.add(self.call.collective, 1, *bytes, nanoseconds.into());
    }

    /// A timed call has ended.
    #[cold]
    pub fn end_timing(&self, meter: &Meter, start: Started, signature: Signature) {
        let (Call { collective, root, .. }, end) = (&self.call, meter.now());
        let nanoseconds = end.saturating_sub(start);
        meter.add(*collective, 0, 0, nanoseconds);
        if self.sampler.untimed_left.get() == 0 && nanoseconds < SHORT_CALL {
            self.sampler.untimed_left.set(UNTIMED_CALLS);
            self.sampler.estimate.set(nanoseconds as u32);
        }
        let peer = collective.is_point_to_point().then_some(*root as u32);
        let activity = Activity::Call { collective: *collective, signature, peer };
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
