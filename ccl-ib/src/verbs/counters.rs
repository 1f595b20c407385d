//! Counts of what a transport has asked of a device, for the debug log.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub enum Counter {
    Writes,
    Sends,
    Reads,
    /// Reads through a loopback pair, which never leave the NIC.
    LocalReads,
    Registrations,
    CompletionQueues,
}

impl Counter {
    pub const ALL: [(Self, &str); 6] = [
        (Self::Writes, "writes"),
        (Self::Sends, "sends"),
        (Self::Reads, "reads"),
        (Self::LocalReads, "local_reads"),
        (Self::Registrations, "registrations"),
        (Self::CompletionQueues, "completion_queues"),
    ];
}

#[derive(Default)]
pub struct Counters([AtomicU64; Counter::ALL.len()]);

impl Counters {
    /// One thread at a time uses a transport, so this needs no locked instruction.
    pub(super) fn add(&self, counter: Counter) {
        self.0[counter as usize].store(self.get(counter) + 1, Ordering::Relaxed);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize].load(Ordering::Relaxed)
    }
}
