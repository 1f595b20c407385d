//! Sleep for a rank whose plugin cannot wake it, and often moves data only while it is polled.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// A nap is this many times shorter than the wait so far, so it delays a message by little.
const SHARE: u32 = 32;
/// The system cannot time a shorter one, so until then the rank does not sleep at all.
const SHORTEST: Duration = Duration::from_micros(50);
const LONGEST: Duration = Duration::from_millis(8);

pub struct Nap {
    timer: TimerFd,
    pub last_movement: Instant,
}

impl Nap {
    pub fn new() -> nix::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer, last_movement: Instant::now() })
    }

    /// A descriptor that becomes readable when it is time to poll again.
    pub fn start(&self) -> nix::Result<RawFd> {
        let nap = LONGEST.min(self.last_movement.elapsed() / SHARE);
        // To the system, zero means never.
        let nap = if nap < SHORTEST { Duration::from_nanos(1) } else { nap };
        self.timer.set(Expiration::OneShot(nap.into()), TimerSetTimeFlags::empty())?;
        Ok(self.timer.as_fd().as_raw_fd())
    }
}
