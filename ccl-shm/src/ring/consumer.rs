//! The receiving side of a ring.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use ccl_core::Signature;

use super::{DATA_BYTES, INLINE_BYTES, Label, Loan, MAX_MESSAGE, Ring, Sleeper, kind};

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
    /// A private copy of the shared word.
    refused: u32,
}

impl Consumer {
    /// Gives `None` if `descriptor` is not a ring.
    pub fn adopt(descriptor: OwnedFd) -> io::Result<Option<Self>> {
        Ok(Ring::adopt(descriptor)?.map(|ring| Self { ring, released: 0, refused: 0 }))
    }

    /// The oldest message. A loan of a kind that was refused counts only once it has been copied.
    #[inline]
    pub fn peek(&self) -> Result<Option<Message>, Corrupt> {
        let cell = self.ring.cell(self.released);
        let Label { number, kind, len } = Label::unpack(cell.label.load(Acquire));
        if number != self.released.wrapping_add(1) {
            return Ok(None);
        }
        let word = |index: usize| cell.words[index].load(Relaxed);
        let payload = match kind {
            _ if len > MAX_MESSAGE => return Err(Corrupt),
            kind::COPIED if len <= INLINE_BYTES => Payload::Copied(self.ring.inline(self.released)),
            kind::COPIED => match word(0) {
                offset if offset > (DATA_BYTES - len) as u64 => return Err(Corrupt),
                offset => Payload::Copied(self.ring.data(offset as usize)),
            },
            kind::REMOTE | kind::MAPPED if self.refused & 1 << kind != 0 => return Ok(None),
            kind::REMOTE => Payload::Lent(Loan::Remote { address: word(1) }),
            kind::MAPPED => Payload::Lent(Loan::Mapped { region: word(2), offset: word(1) }),
            _ => return Err(Corrupt),
        };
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

    /// Frees the oldest message.
    #[inline]
    pub fn release(&mut self) {
        self.released = self.released.wrapping_add(1);
        self.ring.shared().released.0.store(self.released, Release);
    }

    pub fn own_sleeper(&self) -> &Sleeper {
        &self.ring.shared().flags.consumer_sleeps
    }

    #[inline]
    pub fn peer_sleeper(&self) -> &Sleeper {
        &self.ring.shared().flags.producer_sleeps
    }
}
