//! The sending side of a ring.

use std::io;
use std::os::fd::OwnedFd;
use std::ptr;

use ccl_core::Signature;

use super::{
    BYTES_PER_VISIT, CELLS, DATA_ALIGN, Label, Loan, MAX_MESSAGE, PATCH_BYTES, POCKET_BYTES, Ring,
    Size, Sleeper, kind, passes,
};
use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::fence;
use crate::cache;

/// What the producer remembers of a message until it is released.
#[derive(Clone, Copy)]
struct Record {
    /// The value of `written` before it.
    start: u64,
    /// Its slot in the data area, which even a loan has, in case the consumer refuses it.
    offset: usize,
    len: usize,
    kind: u8,
    lent: *const u8,
}

pub struct Producer {
    ring: Ring,
    sent: u32,
    /// The consumer's count, when it was last read.
    released: u32,
    /// Bytes of the data area that were ever used or skipped.
    written: u64,
    /// The value of `written` at the start of the data area.
    lap: u64,
    /// The value of `sent` after the latest loan, while that is out.
    loans_end: Option<u32>,
    records: [Record; CELLS],
    /// In messages of at least [`MIN_STREAMED`](super::MIN_STREAMED) bytes.
    long_bytes: u64,
}

// SAFETY: `lent` points to memory that its owner has promised not to touch, on any thread.
unsafe impl Send for Producer {}

impl Producer {
    /// Makes a ring, and returns the descriptor for its consumer.
    pub fn create(size: Size) -> io::Result<(Self, OwnedFd)> {
        let (ring, descriptor) = Ring::create(size)?;
        let record = Record { start: 0, offset: 0, len: 0, kind: kind::COPIED, lent: ptr::null() };
        let records = [record; CELLS];
        Ok((
            Self {
                ring,
                sent: 0,
                released: 0,
                written: 0,
                lap: 0,
                loans_end: None,
                records,
                long_bytes: 0,
            },
            descriptor,
        ))
    }

    /// The slot for the next message, if there is room. `len` is at most [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        assert!(len <= MAX_MESSAGE);
        let (offset, end) = self.place(len);
        // The consumer's count is on a line that it keeps writing, so read it only when needed.
        if !self.has_room(end) {
            self.refresh();
            if !self.has_room(end) {
                return None;
            }
        }
        Some(self.slot(offset, len))
    }

    #[inline(always)]
    fn slot(&self, offset: usize, len: usize) -> *mut u8 {
        if len <= POCKET_BYTES { self.ring.short(self.sent, len) } else { self.ring.data(offset) }
    }

    /// The next payload's offset in the data area, and `written` after it.
    #[inline(always)]
    fn place(&self, len: usize) -> (usize, u64) {
        if len <= POCKET_BYTES {
            return (0, self.written);
        }
        let len = len.next_multiple_of(DATA_ALIGN);
        let room = self.ring.data_bytes();
        match (self.written - self.lap) as usize {
            offset if offset + len <= room => (offset, self.written + len as u64),
            _ => (0, self.lap + (room + len) as u64),
        }
    }

    #[inline(always)]
    fn has_room(&self, end: u64) -> bool {
        match self.sent.wrapping_sub(self.released) as usize {
            0 => true,
            CELLS.. => false,
            _ => {
                end - self.records[self.released as usize % CELLS].start
                    <= self.ring.data_bytes() as u64
            }
        }
    }

    fn refresh(&mut self) {
        let released = self.ring.shared().released.count.load(Acquire);
        let newly = released.wrapping_sub(self.released);
        if newly <= self.sent.wrapping_sub(self.released) {
            self.loans_end.take_if(|end| end.wrapping_sub(self.released) <= newly);
            self.released = released;
        }
    }

    /// The slot that [`reserve`](Self::reserve) gave for `len` bytes.
    #[inline(always)]
    pub fn reserved(&self, len: usize) -> *mut u8 {
        self.slot(self.place(len).0, len)
    }

    /// Counts a long message, and returns whether it is time to visit the patches.
    pub fn are_patches_due(&mut self, len: usize) -> bool {
        passes(&mut self.long_bytes, len, BYTES_PER_VISIT)
    }

    /// The first or the second patch, of [`PATCH_BYTES`].
    pub fn patch(&self, is_second: bool) -> *mut u8 {
        self.ring.patches().wrapping_add(usize::from(is_second) * PATCH_BYTES)
    }

    /// How quickly the consumer says that it read the last remote loan that is back.
    pub fn remote_pace(&self) -> u32 {
        self.ring.shared().released.pace.load(Relaxed)
    }

    /// Takes the lines that another message of `len` bytes would use, if they are free. The
    /// consumer then gets that message in one transfer between cores, not two.
    #[inline(always)]
    pub fn prepare_next(&self, len: usize, is_one_way: bool) {
        if self.sent.wrapping_sub(self.released) as usize >= CELLS {
            return;
        }
        self.ring.for_lines(self.sent, len, |line| {
            if is_one_way {
                cache::expect_write(line);
            } else {
                // A store is surer than a prefetch, and this rank will wait for an answer anyway.
                // SAFETY: the line is in the payload of a slot that is free.
                unsafe { line.write_volatile(0) };
            }
        });
    }

    /// Publishes the reserved message, whose payload is in its slot.
    #[inline(always)]
    pub fn send(&mut self, signature: Signature, len: usize) {
        self.publish(signature, len, kind::COPIED, ptr::null());
    }

    /// Publishes the reserved message as a loan of `data`, which is too long for a pocket.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `data` stay readable until [`is_flushed`](Self::is_flushed) says so, or
    /// until [`revoke`](Self::revoke).
    pub unsafe fn lend(&mut self, signature: Signature, data: *const u8, len: usize, loan: Loan) {
        assert!(len > POCKET_BYTES);
        let (kind, words) = match loan {
            Loan::Remote { address } => (kind::REMOTE, [address, 0]),
            Loan::Mapped { region, offset } => (kind::MAPPED, [offset, region]),
        };
        let cell = self.ring.cell(self.sent);
        cell.words[1].store(words[0], Relaxed);
        cell.words[2].store(words[1], Relaxed);
        self.publish(signature, len, kind, data);
        self.loans_end = Some(self.sent);
    }

    #[inline(always)]
    fn publish(&mut self, signature: Signature, len: usize, kind: u8, lent: *const u8) {
        let (offset, end) = self.place(len);
        self.records[self.sent as usize % CELLS] =
            Record { start: self.written, offset, len, kind, lent };
        self.written = end;
        let cell = self.ring.cell(self.sent);
        self.sent = self.sent.wrapping_add(1);
        if len > POCKET_BYTES {
            self.lap = end - (offset + len.next_multiple_of(DATA_ALIGN)) as u64;
            cell.words[0].store(offset as u64, Relaxed);
        }
        let [low, high]: [u64; 2] = bytemuck::cast(signature);
        cell.signature[0].store(low, Relaxed);
        cell.signature[1].store(high, Relaxed);
        cell.label.store(Label { number: self.sent, kind, len }.pack(), Release);
    }

    /// Whether the consumer has not yet refused a loan like `loan`.
    #[inline(always)]
    pub fn may_lend(&self, loan: Loan) -> bool {
        !self.is_refused(if matches!(loan, Loan::Remote { .. }) {
            kind::REMOTE
        } else {
            kind::MAPPED
        })
    }

    #[inline(always)]
    fn is_refused(&self, kind: u8) -> bool {
        self.ring.shared().flags.refused.load(Relaxed) & 1 << kind != 0
    }

    /// Turns the loans that the consumer has refused into copies. Returns whether there were any.
    pub fn copy_refused_loans(&mut self) -> bool {
        if !self.has_loans() || self.ring.shared().flags.refused.load(Relaxed) == 0 {
            return false;
        }
        let mut copied = false;
        for age in 0..self.sent.wrapping_sub(self.released) {
            let index = self.released.wrapping_add(age);
            let Record { offset, len, kind, lent, .. } = self.records[index as usize % CELLS];
            if kind != kind::COPIED && self.is_refused(kind) {
                // SAFETY: the loan is still out, so `lent` is readable; the slot was reserved.
                unsafe { ptr::copy_nonoverlapping(lent, self.ring.data(offset), len) };
                self.records[index as usize % CELLS].kind = kind::COPIED;
                let label = Label { number: index.wrapping_add(1), kind: kind::COPIED, len };
                self.ring.cell(index).label.store(label.pack(), Release);
                copied = true;
            }
        }
        copied
    }

    /// Whether a loan was out when the consumer's count was last read.
    #[inline(always)]
    pub fn has_loans(&self) -> bool {
        self.loans_end.is_some()
    }

    /// Whether every loan is back.
    #[inline(always)]
    pub fn is_flushed(&mut self) -> bool {
        if self.has_loans() {
            self.refresh();
        }
        !self.has_loans()
    }

    /// Takes all loans back. The consumer finds out before it trusts what it has read.
    pub fn revoke(&mut self) {
        if self.loans_end.take().is_some() {
            self.ring.shared().flags.revoked.store(1, Relaxed);
            // Orders the flag before whatever the owner writes to its memory next.
            fence(SeqCst);
        }
    }

    pub fn own_sleeper(&self) -> &Sleeper {
        &self.ring.shared().flags.producer_sleeps
    }

    #[inline(always)]
    pub fn peer_sleeper(&self) -> &Sleeper {
        &self.ring.shared().flags.consumer_sleeps
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.revoke();
    }
}
