//! The timer that a waiting rank sleeps on. A plugin cannot wake it, and often moves data only
//! while it is polled.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// A sleep is this many times shorter than the wait so far, so it delays a message by little.
const WAIT_PER_SLEEP: u32 = 32;
/// The kernel's timer slack. Until a sleep would be this long, the rank does not sleep at all.
const SHORTEST: Duration = Duration::from_micros(50);
const LONGEST: Duration = Duration::from_millis(8);

/// How long to sleep before the next poll.
pub fn poll_interval(last_progress: Instant) -> Duration {
    let delay = LONGEST.min(last_progress.elapsed() / WAIT_PER_SLEEP);
    if delay < SHORTEST { Duration::ZERO } else { delay }
}

pub struct PollTimer {
    timer: TimerFd,
    pub last_progress: Instant,
}

impl PollTimer {
    pub fn new() -> nix::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer, last_progress: Instant::now() })
    }

    /// A descriptor that becomes readable when it is time to poll again.
    pub fn start(&self) -> nix::Result<RawFd> {
        // A zero delay would disarm the timerfd.
        let delay = poll_interval(self.last_progress).max(Duration::from_nanos(1));
        self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())?;
        Ok(self.timer.as_fd().as_raw_fd())
    }
}
