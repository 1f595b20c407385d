//! What all communicators of a process share: the control thread, its clock, and warnings.

pub mod control_thread;
pub mod system;

use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use log::LevelFilter;

/// The zero of [`clock`].
pub static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time as the control protocol's state machines take it.
pub fn clock() -> Duration {
    EPOCH.elapsed()
}

/// A warning must be seen, so without a logger it goes to standard error.
pub fn warn(text: &str) {
    if log::max_level() == LevelFilter::Off { print(text) } else { log::warn!("{text}") }
}

/// Writes to standard error in one call, so that the output of several ranks does not interleave.
pub fn print(text: &str) {
    _ = io::stderr().write_all(format!("ccl: {text}\n").as_bytes());
}
