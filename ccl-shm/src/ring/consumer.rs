//! The receiving side of a ring.

use std::io;
use std::os::fd::OwnedFd;

use ccl_core::Signature;

use super::{
    BYTES_PER_VISIT, DATA_ALIGN, FIRST_LINE_BYTES, INLINE_BYTES, Label, Loan, MAX_MESSAGE,
    MIN_STREAMED, PATCH_BYTES, POCKET_BYTES, Ring, Sleeper, UNTOLD_BYTES, UNTOLD_CELLS, kind,
    passes,
};
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::atomic::fence;
use crate::cache;

/// The producer wrote something that no producer of ours writes.
#[derive(Debug)]
pub struct Corrupt;

#[derive(Clone, Copy, Debug)]
pub enum Payload {
    Copied(*const u8),
    Lent(Loan),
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
    /// The value of `released` that the producer can see, and the room that was freed since.
    told: u32,
    untold_bytes: usize,
    /// The last message's length, which the next is likely to have.
    last_len: usize,
    /// A private copy of the shared word.
    refused: u32,
    /// In messages of at least [`MIN_STREAMED`] bytes.
    long_bytes: u64,
}

impl Consumer {
    /// Gives `None` if `descriptor` is not a ring.
    pub fn adopt(descriptor: OwnedFd) -> io::Result<Option<Self>> {
        Ok(Ring::adopt(descriptor)?.map(|ring| Self {
            ring,
            released: 0,
            told: 0,
            untold_bytes: 0,
            last_len: 0,
            refused: 0,
            long_bytes: 0,
        }))
    }

    /// The oldest message. A loan of a kind that was refused counts only once it has been copied.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Message>, Corrupt> {
        if (FIRST_LINE_BYTES + 1..=INLINE_BYTES).contains(&self.last_len) {
            self.read_ahead(0);
        }
        let cell = self.ring.cell(self.released);
        let Label { number, kind, len } = Label::unpack(cell.label.load(Acquire));
        if number != self.released.wrapping_add(1) {
            return Ok(None);
        }
        let word = |index: usize| cell.words[index].load(Relaxed);
        let payload = match kind {
            _ if len > MAX_MESSAGE => return Err(Corrupt),
            kind::COPIED if len <= POCKET_BYTES => {
                Payload::Copied(self.ring.short(self.released, len))
            }
            kind::COPIED => match word(0) {
                offset if offset > (self.ring.data_bytes() - len) as u64 => return Err(Corrupt),
                offset => Payload::Copied(self.ring.data(offset as usize)),
            },
            kind::REMOTE | kind::MAPPED if self.refused & 1 << kind != 0 => return Ok(None),
            kind::REMOTE => Payload::Lent(Loan::Remote { address: word(1) }),
            kind::MAPPED => Payload::Lent(Loan::Mapped { region: word(2), offset: word(1) }),
            _ => return Err(Corrupt),
        };
        if len > INLINE_BYTES
            && let Payload::Copied(data) = payload
        {
            cache::lines(data.cast_mut(), len.min(POCKET_BYTES)).for_each(cache::expect_read);
        }
        self.last_len = len;
        let signature = bytemuck::cast([0, 1].map(|half| cell.signature[half].load(Relaxed)));
        Ok(Some(Message { signature, len, payload }))
    }

    /// Asks the producer to copy this loan, and all others of its kind from now on.
    pub fn refuse(&mut self, loan: Loan) {
        self.refused |=
            1 << if matches!(loan, Loan::Remote { .. }) { kind::REMOTE } else { kind::MAPPED };
        self.ring.shared().flags.refused.store(self.refused, Relaxed);
    }

    /// Whether what has been read from loans so far may have been changed by their owner.
    pub fn is_revoked(&self) -> bool {
        // Orders those reads before this one, as in a sequence lock.
        fence(Acquire);
        self.ring.shared().flags.revoked.load(Relaxed) != 0
    }

    /// Frees the message that was peeked at. Returns whether the producer can see that, which it
    /// always can if `is_awaited`.
    #[inline]
    pub fn release(&mut self, is_awaited: bool) -> bool {
        if self.last_len >= MIN_STREAMED
            && passes(&mut self.long_bytes, self.last_len, BYTES_PER_VISIT / 2)
        {
            self.read_patches();
        }
        self.released = self.released.wrapping_add(1);
        self.untold_bytes += self.last_len.next_multiple_of(DATA_ALIGN);
        // A refused loan comes as a copy, but its lender waits all the same.
        let tells = is_awaited
            || self.refused != 0
            || self.untold_bytes >= UNTOLD_BYTES
            || self.released.wrapping_sub(self.told) >= UNTOLD_CELLS;
        if tells {
            self.ring.shared().released.count.store(self.released, Release);
            (self.told, self.untold_bytes) = (self.released, 0);
        }
        tells
    }

    #[cold]
    fn read_patches(&self) {
        cache::lines(self.ring.patches(), 2 * PATCH_BYTES).for_each(|line| {
            // SAFETY: the line is in the mapping, and its value is not used.
            unsafe { line.read_volatile() };
        });
    }

    /// Tells the producer, with the next release, how quickly its memory was read.
    pub fn report_pace(&self, pace: u32) {
        self.ring.shared().released.pace.store(pace, Relaxed);
    }

    /// Starts to fetch the message that comes `later` after the oldest, if it is like the last.
    /// This slows the producer down if it has not yet written there.
    #[inline]
    pub fn read_ahead(&self, later: u32) {
        let index = self.released.wrapping_add(later);
        self.ring.for_lines(index, self.last_len, cache::expect_read);
    }

    pub fn own_sleeper(&self) -> &Sleeper {
        &self.ring.shared().flags.consumer_sleeps
    }

    #[inline]
    pub fn peer_sleeper(&self) -> &Sleeper {
        &self.ring.shared().flags.producer_sleeps
    }
}
