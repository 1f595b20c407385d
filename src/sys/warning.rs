//! Warnings that must be seen, whether or not the program has a logger.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Mutex;

use log::LevelFilter;

use super::lock;

/// Without a logger, the text goes to standard error.
pub(crate) fn warn(text: &str) {
    if log::max_level() == LevelFilter::Off { print(text) } else { log::warn!("{text}") }
}

/// Warns of each `text` once in a process, however many communicators it makes.
pub(crate) fn warn_once(text: &str) {
    if is_first_mention(text) {
        warn(text);
    }
}

/// Whether this process has not asked about `subject` before.
pub(crate) fn is_first_mention(subject: &str) -> bool {
    static MENTIONED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    lock(&MENTIONED).insert(subject.into())
}

/// Writes to standard error in one call, so that the output of several ranks does not interleave.
pub(crate) fn print(text: &str) {
    _ = io::stderr().write_all(format!("ccl: {text}\n").as_bytes());
}
