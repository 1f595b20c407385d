//! The host's clock.

use std::time::Duration;

use nix::time::ClockId;

/// Unlike an `Instant`, it can be compared between the processes of a host.
pub(crate) fn monotonic_nanoseconds() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |time| Duration::from(time).as_nanos() as u64)
}
