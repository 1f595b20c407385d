//! Finds out whether payloads should go into a ring with streaming stores.
//!
//! Between cores that share a cache, ordinary stores are twice as quick as streaming ones, and
//! between chiplets or sockets five times slower. The system may move a rank at any time. Timing
//! payloads would not tell, as each kind of store leaves the lines in a state that slows the other.
//! So each is timed on a patch of its own, which the receiver reads now and then.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use crate::cache;
use crate::ring::{PATCH_BYTES, Producer};

/// After streaming stores the receiver has to read from memory, so they must win by this much.
const MARGIN: u32 = 2;

#[derive(Default)]
pub struct Gauge {
    /// A bit for each of the last three readings, since any may have been interrupted.
    votes: u8,
}

impl Gauge {
    #[inline]
    pub fn streams(&self) -> bool {
        self.votes & self.votes.wrapping_sub(1) != 0
    }

    #[cold]
    pub fn read(&mut self, ring: &Producer) {
        let [ordinary, streaming] = [false, true].map(|streams| time_stores(ring, streams));
        self.votes = (self.votes << 1 | u8::from(ordinary > MARGIN * streaming)) & 0b111;
    }
}

fn time_stores(ring: &Producer, streams: bool) -> Duration {
    let zeros = std::hint::black_box([0; PATCH_BYTES]);
    fence(Ordering::SeqCst);
    let start = Instant::now();
    // SAFETY: both hold that many bytes, and the receiver makes no use of what it reads there.
    unsafe { cache::copy(zeros.as_ptr(), ring.patch(streams), PATCH_BYTES, streams) };
    // Stores that are still on their way belong to the time.
    fence(Ordering::SeqCst);
    start.elapsed()
}
