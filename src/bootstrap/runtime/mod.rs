//! What all communicators of a process share: the control thread and its clock.

pub mod control_thread;
pub mod system;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The zero of [`clock`].
pub static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time as the control protocol's state machines take it.
pub fn clock() -> Duration {
    EPOCH.elapsed()
}
