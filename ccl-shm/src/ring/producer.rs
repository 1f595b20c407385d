//! The sending side of a ring.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr;

use ccl_core::Signature;

use super::data_area::{DataArea, InFlight};
use super::{
    BYTES_PER_PROBE, Budget, EAGER_SLOT_BYTES, ENTRIES, Header, MAX_MESSAGE, PROBE_AREA_BYTES,
    Rendezvous, Ring, RingSize, SleepFlag, crosses_multiple, kind,
};
use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::fence;
use crate::cache;

/// In a ring that uses less of its data area, the probe areas would add too much memory.
const MIN_PROBED_EXTENT: usize = 64 << 10;

/// What the producer remembers of a message until it is released.
#[derive(Clone, Copy)]
struct Record {
    /// Its slot in the data area, which a rendezvous has too, in case the consumer rejects it.
    offset: usize,
    len: usize,
    kind: u8,
    source: *const u8,
}

pub struct Producer {
    ring: Ring,
    sent: u32,
    /// The consumer's count, when it was last read.
    released: u32,
    area: DataArea,
    /// Whether the caller holds a slot in the data area.
    is_reserved: bool,
    /// The value of `sent` after the latest rendezvous, while that is outstanding.
    rendezvous_end: Option<u32>,
    records: [Record; ENTRIES],
    /// Bytes sent in messages of at least [`MIN_STREAMED`](super::MIN_STREAMED) bytes.
    long_bytes: u64,
}

// SAFETY: `source` points to memory that its owner has promised not to touch, on any thread.
unsafe impl Send for Producer {}

impl Producer {
    /// Makes a ring, and returns the descriptor for its consumer.
    pub fn create(size: RingSize) -> io::Result<(Self, OwnedFd)> {
        let (ring, descriptor) = Ring::create(size)?;
        let record = Record { offset: 0, len: 0, kind: kind::EAGER, source: ptr::null() };
        let records = [record; ENTRIES];
        Ok((
            Self {
                ring,
                sent: 0,
                released: 0,
                area: DataArea::new(size),
                is_reserved: false,
                rendezvous_end: None,
                records,
                long_bytes: 0,
            },
            descriptor,
        ))
    }

    /// The slot for the next message, if there is known to be room. `len` is at most
    /// [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        assert!(len <= MAX_MESSAGE);
        if !self.has_free_entry() || !self.is_short(len) && !self.area.has_room(len) {
            return None;
        }
        if !self.is_short(len) {
            self.is_reserved = true;
        }
        Some(self.reserved(len))
    }

    /// Follows a failed [`reserve`](Self::reserve). The consumer's count is on a line that it keeps
    /// writing, so it is read only then.
    pub fn make_room(&mut self, len: usize, budget: &mut Budget) {
        self.refresh();
        if self.has_free_entry() && !self.is_short(len) && !self.area.has_room(len) {
            self.area.make_room(len, self.in_flight(), budget);
        }
    }

    /// Frees the pages of an elastic ring's data area, unless they are in use.
    pub fn trim(&mut self, budget: &mut Budget) {
        if !self.can_shrink() {
            return;
        }
        self.refresh();
        if self.in_flight().is_none() {
            self.ring.shared().flags.probes.store(0, Relaxed);
            self.ring.discard_data();
            budget.give_back(self.area.extent());
            self.area = DataArea::new(self.ring.size);
        }
    }

    /// Whether [`trim`](Self::trim) might free anything.
    pub fn can_shrink(&self) -> bool {
        self.ring.size.is_elastic() && self.area.extent() > 0 && !self.is_reserved
    }

    #[inline(always)]
    fn is_short(&self, len: usize) -> bool {
        self.ring.size.is_short(len)
    }

    #[inline(always)]
    fn has_free_entry(&self) -> bool {
        (self.sent.wrapping_sub(self.released) as usize) < ENTRIES
    }

    fn in_flight(&self) -> Option<InFlight> {
        let record = |age| &self.records[self.released.wrapping_add(age) as usize % ENTRIES];
        let unreleased = (0..self.sent.wrapping_sub(self.released)).map(record);
        let mut in_area = unreleased.filter(|record| !self.is_short(record.len));
        let oldest = in_area.next()?;
        let newest = in_area.next_back().unwrap_or(oldest);
        Some(InFlight { oldest: oldest.offset, newest: newest.offset, newest_len: newest.len })
    }

    fn refresh(&mut self) {
        let released = self.ring.shared().released.count.load(Acquire);
        let newly = released.wrapping_sub(self.released);
        if newly <= self.sent.wrapping_sub(self.released) {
            self.rendezvous_end.take_if(|end| end.wrapping_sub(self.released) <= newly);
            self.released = released;
        }
    }

    /// The slot that [`reserve`](Self::reserve) gave for `len` bytes.
    #[inline(always)]
    pub fn reserved(&self, len: usize) -> *mut u8 {
        if self.is_short(len) {
            self.ring.short_payload(self.sent, len)
        } else {
            self.ring.data(self.area.head())
        }
    }

    /// Counts a long message, and returns whether it is time to probe the store mode.
    pub fn is_probe_due(&mut self, len: usize) -> bool {
        let is_due = crosses_multiple(&mut self.long_bytes, len, BYTES_PER_PROBE)
            && self.area.extent() >= MIN_PROBED_EXTENT;
        if is_due && self.ring.shared().flags.probes.load(Relaxed) == 0 {
            self.ring.shared().flags.probes.store(1, Relaxed);
        }
        is_due
    }

    /// The first or the second probe area, of [`PROBE_AREA_BYTES`].
    pub fn probe_area(&self, is_second: bool) -> *mut u8 {
        self.ring.probe_areas().wrapping_add(usize::from(is_second) * PROBE_AREA_BYTES)
    }

    /// The cost that the consumer reported for the last completed CMA read.
    pub fn cma_cost(&self) -> u32 {
        self.ring.shared().released.cost.load(Relaxed)
    }

    /// Prefetches for writing the lines that the next message of `len` bytes would use, if they are
    /// free. The consumer then gets that message in one transfer between cores, not two.
    #[inline(always)]
    pub fn prepare_next(&self, len: usize, is_one_way: bool) {
        if !self.has_free_entry() {
            return;
        }
        if !self.is_short(len) && len <= EAGER_SLOT_BYTES && self.area.has_room(len) {
            cache::lines(self.reserved(len), len).for_each(cache::prefetch_write);
        }
        self.ring.for_lines(self.sent, len, |line| {
            if is_one_way {
                cache::prefetch_write(line);
            } else {
                // A prefetch may be dropped, and a store may not. This rank waits for a reply
                // anyway.
                // SAFETY: the line is in the payload of a slot that is free.
                unsafe { line.write_volatile(0) };
            }
        });
    }

    /// Publishes the reserved message, whose payload is in its slot.
    #[inline(always)]
    pub fn send(&mut self, signature: Signature, len: usize) {
        self.publish(signature, len, kind::EAGER, ptr::null());
    }

    /// Publishes the reserved message as a rendezvous on `data`, which is too long for an eager
    /// slot.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `data` stay readable until [`is_flushed`](Self::is_flushed) says so, or
    /// until [`revoke`](Self::revoke).
    pub unsafe fn send_rendezvous(
        &mut self,
        signature: Signature,
        data: *const u8,
        len: usize,
        rendezvous: Rendezvous,
    ) {
        assert!(len > EAGER_SLOT_BYTES);
        let (kind, words) = match rendezvous {
            Rendezvous::Cma { address } => (kind::CMA, [address, 0]),
            Rendezvous::Mapped { region, offset } => (kind::MAPPED, [offset, region]),
        };
        let entry = self.ring.entry(self.sent);
        entry.words[1].store(words[0], Relaxed);
        entry.words[2].store(words[1], Relaxed);
        self.publish(signature, len, kind, data);
        self.rendezvous_end = Some(self.sent);
    }

    #[inline(always)]
    fn publish(&mut self, signature: Signature, len: usize, kind: u8, source: *const u8) {
        let offset = self.area.head();
        self.records[self.sent as usize % ENTRIES] = Record { offset, len, kind, source };
        let entry = self.ring.entry(self.sent);
        self.sent = self.sent.wrapping_add(1);
        if !self.is_short(len) {
            self.area.advance(len);
            entry.words[0].store(offset as u64, Relaxed);
        }
        let [low, high]: [u64; 2] = bytemuck::cast(signature);
        entry.signature[0].store(low, Relaxed);
        entry.signature[1].store(high, Relaxed);
        entry.header.store(Header { number: self.sent, kind, len }.pack(), Release);
        self.is_reserved = false;
    }

    /// Whether the consumer has not rejected this kind of rendezvous.
    #[inline(always)]
    pub fn allows_rendezvous(&self, rendezvous: Rendezvous) -> bool {
        !self.is_rejected(rendezvous.kind())
    }

    #[inline(always)]
    fn is_rejected(&self, kind: u8) -> bool {
        self.ring.shared().flags.rejected.load(Relaxed) & 1 << kind != 0
    }

    /// Copies the payloads of rejected rendezvous into the ring. Returns whether there were any.
    pub fn resend_rejected(&mut self) -> bool {
        if !self.has_rendezvous() || self.ring.shared().flags.rejected.load(Relaxed) == 0 {
            return false;
        }
        let mut copied = false;
        for age in 0..self.sent.wrapping_sub(self.released) {
            let index = self.released.wrapping_add(age);
            let Record { offset, len, kind, source } = self.records[index as usize % ENTRIES];
            if kind != kind::EAGER && self.is_rejected(kind) {
                // SAFETY: the rendezvous is outstanding, so `source` is readable; the slot was
                // reserved.
                unsafe { ptr::copy_nonoverlapping(source, self.ring.data(offset), len) };
                self.records[index as usize % ENTRIES].kind = kind::EAGER;
                let header = Header { number: index.wrapping_add(1), kind: kind::EAGER, len };
                self.ring.entry(index).header.store(header.pack(), Release);
                copied = true;
            }
        }
        copied
    }

    /// Whether a rendezvous was outstanding when the consumer's count was last read.
    #[inline(always)]
    pub fn has_rendezvous(&self) -> bool {
        self.rendezvous_end.is_some()
    }

    /// Whether every rendezvous has completed.
    #[inline(always)]
    pub fn is_flushed(&mut self) -> bool {
        if self.has_rendezvous() {
            self.refresh();
        }
        !self.has_rendezvous()
    }

    /// Cancels all outstanding rendezvous. The consumer finds out before it trusts what it has
    /// read.
    pub fn revoke(&mut self) {
        if self.rendezvous_end.take().is_some() {
            self.ring.shared().flags.revoked.store(1, Relaxed);
            // Orders the flag before whatever the owner writes to its memory next.
            fence(SeqCst);
        }
    }

    pub fn own_sleep_flag(&self) -> &SleepFlag {
        &self.ring.shared().flags.producer_sleeps
    }

    #[inline(always)]
    pub fn peer_sleep_flag(&self) -> &SleepFlag {
        &self.ring.shared().flags.consumer_sleeps
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.revoke();
    }
}
