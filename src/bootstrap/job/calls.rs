//! The flight recorder, as executors use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ccl_core::{Call, CallRecord, Journal, Meter};

use super::Job;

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
        static LAUNCHES: AtomicU64 = AtomicU64::new(1);
        let launch = LAUNCHES.fetch_add(1, Ordering::Relaxed);
        calls.into_iter().fold(0, |_, call| self.journal.post_launch(call, stream, launch))
    }

    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.journal.recent()
    }
}
