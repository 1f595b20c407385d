//! Flow control: where in the receiver's ring a message goes, and when its room is free again.

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ccl_core::Signature;

pub const MAX_MESSAGE: usize = 256 << 10;
/// Messages that may be in a ring at once.
pub const DEPTH: usize = 16;
const ALIGNMENT: usize = 64;
/// A receiver piggybacks credit on its own messages, and sends a credit update only once it holds
/// this much.
const HELD_BYTES: usize = 64 << 10;
const HELD_MESSAGES: usize = DEPTH / 2;
/// Wherever one unreleased message and the held credit lie, any second message fits in one piece.
pub const RING_BYTES: usize = 3 * footprint(MAX_MESSAGE) + HELD_BYTES;

/// What precedes a payload in the ring.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub signature: Signature,
    pub len: u32,
    /// The key and address of a rendezvous payload. The address is 0 if the payload follows the
    /// header.
    pub key: u32,
    pub address: u64,
}

pub const HEADER_BYTES: usize = size_of::<Header>();

const fn footprint(len: usize) -> usize {
    (HEADER_BYTES + len).next_multiple_of(ALIGNMENT)
}

/// The immediate word of every write. Counts are totals, modulo 256.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Immediate {
    position: u16,
    pub released: u8,
    /// Rendezvous payloads that have been read.
    pub fetched: u8,
}

impl Immediate {
    /// With the ring offset of the message that the write carries, if it carries one.
    pub fn new(offset: Option<usize>, released: u8, fetched: u8) -> Self {
        let position = offset.map_or(u16::MAX, |offset| (offset / ALIGNMENT) as u16);
        Self { position, released, fetched }
    }

    pub fn offset(self) -> Option<usize> {
        (self.position != u16::MAX).then_some(usize::from(self.position) * ALIGNMENT)
    }
}

/// Whether a message that a peer describes lies inside the ring.
pub fn fits(offset: usize, len: usize) -> bool {
    len <= MAX_MESSAGE && offset + footprint(len) <= RING_BYTES
}

/// The sender's view of which parts of the receiver's ring are in use. Its own ring has the same
/// layout.
#[derive(Debug, Default)]
pub struct Window {
    /// Oldest first. Each stays until it is both written and released.
    taken: VecDeque<Range<usize>>,
    written: usize,
    released: usize,
    released_total: u8,
}

impl Window {
    /// The offset for a message of `len` bytes, if there is room.
    pub fn place(&self, len: usize) -> Option<usize> {
        let (Some(oldest), Some(newest)) = (self.taken.front(), self.taken.back()) else {
            return Some(0);
        };
        let size = footprint(len);
        let offset = if newest.start < oldest.start {
            (newest.end + size <= oldest.start).then_some(newest.end)
        } else if newest.end + size <= RING_BYTES {
            Some(newest.end)
        } else {
            (size <= oldest.start).then_some(0)
        };
        offset.filter(|_| self.taken.len() < DEPTH)
    }

    pub fn take(&mut self, offset: usize, len: usize) {
        self.taken.push_back(offset..offset + footprint(len));
    }

    /// Messages that the peer's NIC has yet to acknowledge.
    pub fn unwritten(&self) -> usize {
        self.taken.len() - self.written
    }

    pub fn on_written(&mut self) {
        self.written += 1;
        self.free();
    }

    /// Takes the peer's count of released messages, and returns whether it is plausible.
    pub fn on_released(&mut self, total: u8) -> bool {
        let released = self.released + usize::from(total.wrapping_sub(self.released_total));
        let possible = released <= self.taken.len();
        if possible {
            (self.released, self.released_total) = (released, total);
            self.free();
        }
        possible
    }

    fn free(&mut self) {
        let done = self.written.min(self.released);
        self.taken.drain(..done);
        self.written -= done;
        self.released -= done;
    }
}

/// The credit that the receiver owes the sender.
#[derive(Debug, Default)]
pub struct Credit {
    total: u8,
    held_messages: usize,
    held_bytes: usize,
}

impl Credit {
    pub fn release(&mut self, len: usize) {
        self.total = self.total.wrapping_add(1);
        self.held_messages += 1;
        self.held_bytes += footprint(len);
    }

    /// Whether the sender could be waiting for it.
    pub fn is_due(&self) -> bool {
        self.held_messages >= HELD_MESSAGES || self.held_bytes >= HELD_BYTES
    }

    /// The count to tell the sender.
    pub fn grant(&mut self) -> u8 {
        (self.held_messages, self.held_bytes) = (0, 0);
        self.total
    }
}

#[cfg(test)]
mod tests;
