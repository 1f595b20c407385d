//! The receiving side of a ring.

use std::io;
use std::os::fd::OwnedFd;

use ccl_core::Signature;

use super::{
    BYTES_PER_PROBE, DATA_ALIGN, EAGER_SLOT_BYTES, FIRST_LINE_BYTES, Header, INLINE_BYTES,
    MAX_MESSAGE, MAX_UNPUBLISHED_BYTES, MAX_UNPUBLISHED_ENTRIES, MIN_STREAMED, PROBE_AREA_BYTES,
    Rendezvous, Ring, RingSize, SleepFlag, crosses_multiple, kind,
};
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::atomic::fence;
use crate::cache;

/// The ring holds values that a correct producer never writes.
#[derive(Debug)]
pub struct Corrupt;

#[derive(Clone, Copy, Debug)]
pub enum Payload {
    Eager(*const u8),
    Rendezvous(Rendezvous),
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub signature: Signature,
    pub len: usize,
    pub payload: Payload,
}

pub struct Consumer {
    ring: Ring,
    released: u32,
    /// The value of `released` that was last published to the producer, and the bytes freed since.
    published: u32,
    unpublished_bytes: usize,
    /// The last message's length, which the next is likely to have.
    last_len: usize,
    /// A private copy of `Flags::rejected`.
    rejected: u32,
    /// Bytes received in messages of at least [`MIN_STREAMED`] bytes.
    long_bytes: u64,
}

impl Consumer {
    /// Gives `None` if `descriptor` is not a ring of that size.
    pub fn import(descriptor: OwnedFd, size: RingSize) -> io::Result<Option<Self>> {
        Ok(Ring::import(descriptor, size)?.map(|ring| Self {
            ring,
            released: 0,
            published: 0,
            unpublished_bytes: 0,
            last_len: 0,
            rejected: 0,
            long_bytes: 0,
        }))
    }

    /// The oldest message. A rendezvous of a rejected kind is hidden until the producer has made it
    /// eager.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message>, Corrupt> {
        if (FIRST_LINE_BYTES + 1..=INLINE_BYTES).contains(&self.last_len) {
            self.read_ahead(0);
        }
        let entry = self.ring.entry(self.released);
        let Header { number, kind, len } = Header::unpack(entry.header.load(Acquire));
        if number != self.released.wrapping_add(1) {
            return Ok(None);
        }
        let word = |index: usize| entry.words[index].load(Relaxed);
        let payload = match kind {
            _ if len > MAX_MESSAGE => return Err(Corrupt),
            kind::EAGER if self.ring.size.is_short(len) => {
                Payload::Eager(self.ring.short_payload(self.released, len))
            }
            kind::EAGER => match word(0) {
                offset if offset > (self.ring.data_bytes() - len) as u64 => return Err(Corrupt),
                offset => Payload::Eager(self.ring.data(offset as usize)),
            },
            kind::CMA | kind::MAPPED if self.rejected & 1 << kind != 0 => return Ok(None),
            kind::CMA => Payload::Rendezvous(Rendezvous::Cma { address: word(1) }),
            kind::MAPPED => {
                Payload::Rendezvous(Rendezvous::Mapped { region: word(2), offset: word(1) })
            }
            _ => return Err(Corrupt),
        };
        if len > INLINE_BYTES
            && let Payload::Eager(data) = payload
        {
            cache::lines(data.cast_mut(), len.min(EAGER_SLOT_BYTES)).for_each(cache::prefetch_read);
        }
        self.last_len = len;
        let signature = bytemuck::cast([0, 1].map(|half| entry.signature[half].load(Relaxed)));
        Ok(Some(Message { signature, len, payload }))
    }

    /// Asks the producer to send this payload eagerly, and all later ones of its kind too.
    pub fn reject(&mut self, rendezvous: Rendezvous) {
        self.rejected |= 1 << rendezvous.kind();
        self.ring.shared().flags.rejected.store(self.rejected, Relaxed);
    }

    /// Whether the producer has cancelled its rendezvous, so that payloads read so far may be
    /// stale.
    pub fn is_revoked(&self) -> bool {
        // Orders those reads before this one, as in a sequence lock.
        fence(Acquire);
        self.ring.shared().flags.revoked.load(Relaxed) != 0
    }

    /// Frees the message that was peeked at. Returns whether that was published to the producer.
    /// Releases are batched, unless `is_awaited`.
    #[inline]
    pub fn release(&mut self, is_awaited: bool) -> bool {
        if self.last_len >= MIN_STREAMED
            && crosses_multiple(&mut self.long_bytes, self.last_len, BYTES_PER_PROBE / 2)
        {
            self.read_probe_areas();
        }
        self.released = self.released.wrapping_add(1);
        self.unpublished_bytes += self.last_len.next_multiple_of(DATA_ALIGN);
        // A rejected rendezvous arrives as an eager message, but its sender still waits for the
        // release. An elastic ring grows or shrinks by what is in flight, so it must know that.
        let publishes = is_awaited
            || self.rejected != 0
            || self.ring.size.is_elastic() && self.last_len > INLINE_BYTES
            || self.unpublished_bytes >= MAX_UNPUBLISHED_BYTES
            || self.released.wrapping_sub(self.published) >= MAX_UNPUBLISHED_ENTRIES;
        if publishes {
            self.ring.shared().released.count.store(self.released, Release);
            (self.published, self.unpublished_bytes) = (self.released, 0);
        }
        publishes
    }

    #[cold]
    fn read_probe_areas(&self) {
        if self.ring.size.is_elastic() && self.ring.shared().flags.probes.load(Relaxed) == 0 {
            return;
        }
        cache::lines(self.ring.probe_areas(), 2 * PROBE_AREA_BYTES).for_each(|line| {
            // SAFETY: the line is in the mapping, and its value is not used.
            unsafe { line.read_volatile() };
        });
    }

    /// Reports the cost of a CMA read, which the producer sees with the next release.
    pub fn report_cma_cost(&self, cost: u32) {
        self.ring.shared().released.cost.store(cost, Relaxed);
    }

    /// Prefetches the message `later` entries after the oldest, assuming the last message's length.
    /// This slows the producer down if it has not yet written there.
    #[inline]
    pub fn read_ahead(&self, later: u32) {
        let index = self.released.wrapping_add(later);
        self.ring.for_lines(index, self.last_len, cache::prefetch_read);
    }

    pub fn own_sleep_flag(&self) -> &SleepFlag {
        &self.ring.shared().flags.consumer_sleeps
    }

    #[inline]
    pub fn peer_sleep_flag(&self) -> &SleepFlag {
        &self.ring.shared().flags.producer_sleeps
    }
}
