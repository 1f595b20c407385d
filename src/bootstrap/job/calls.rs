//! The flight recorder, as executors use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ccl_core::{Call, CallRecord, ChildCall, Journal, Meter, OneSidedCall, Result};

use super::Job;
use crate::sys::this_thread;

static LAUNCHES: AtomicU64 = AtomicU64::new(1);

impl Job {
    pub fn journal(&self) -> &Arc<Journal> {
        &self.journal
    }

    pub fn meter(&self) -> &Meter {
        self.journal.meter()
    }

    /// Records the checked calls of one launch on `stream`, and returns the last one's number.
    /// For one thread at a time.
    #[allow(dead_code, reason = "only GPU communicators launch")]
    pub fn record_launch<'a>(&self, calls: impl IntoIterator<Item = &'a Call>, stream: u64) -> u64 {
        let launch = LAUNCHES.fetch_add(1, Ordering::Relaxed);
        calls.into_iter().fold(0, |_, call| self.journal.post_launch(call, stream, launch))
    }

    /// The same for one-sided calls.
    #[allow(dead_code, reason = "only GPU communicators launch")]
    pub fn record_one_sided(&self, calls: &[OneSidedCall], stream: u64) -> u64 {
        let launch = LAUNCHES.fetch_add(1, Ordering::Relaxed);
        calls.iter().fold(0, |_, call| self.journal.post_one_sided(call, stream, launch))
    }

    /// Runs `make` with `call` on the journal, so that the watchdog sees this thread wait in it.
    pub fn record_child<T>(
        &self,
        call: ChildCall<'_>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.journal.start_child(call, this_thread());
        let made = make();
        self.journal.end_child(made.is_ok());
        made
    }

    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.journal.recent()
    }
}
