//! Chooses between ordinary and streaming (non-temporal) stores for the payloads of one ring.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as streaming ones. Between
//! chiplets or sockets they are five times slower, and the scheduler may move a rank at any time.
//! Timing real payloads would mislead, as each kind of store leaves the cache lines in a state that
//! slows the other. So each kind is timed on its own probe area, which the receiver reads
//! periodically.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use crate::cache;
use crate::ring::{PROBE_AREA_BYTES, Producer};

/// After streaming stores the receiver has to read from memory, so they must win by this much.
const MARGIN: u32 = 2;

#[derive(Default)]
pub struct StoreModeProbe {
    /// One bit for each of the last three measurements, set if streaming won. The majority decides,
    /// since any measurement may have been preempted.
    votes: u8,
}

impl StoreModeProbe {
    #[inline]
    pub fn streams(&self) -> bool {
        self.votes & self.votes.wrapping_sub(1) != 0
    }

    #[cold]
    pub fn measure(&mut self, ring: &Producer) {
        let [ordinary, streaming] = [false, true].map(|streams| time_stores(ring, streams));
        self.votes = (self.votes << 1 | u8::from(ordinary > MARGIN * streaming)) & 0b111;
    }
}

fn time_stores(ring: &Producer, streams: bool) -> Duration {
    let zeros = std::hint::black_box([0; PROBE_AREA_BYTES]);
    fence(Ordering::SeqCst);
    let start = Instant::now();
    // SAFETY: both hold that many bytes, and the receiver makes no use of what it reads there.
    unsafe { cache::copy(zeros.as_ptr(), ring.probe_area(streams), PROBE_AREA_BYTES, streams) };
    // Include the time to drain the store buffer.
    fence(Ordering::SeqCst);
    start.elapsed()
}
