//! A queue of messages with one producer and one consumer, in memory that both have mapped.
//!
//! Neither side trusts what it reads there: positions are kept privately, and every offset is
//! checked. Shared words are atomics, and payloads are reached only through raw pointers.

mod consumer;
mod producer;

use std::io;
use std::mem::offset_of;
use std::os::fd::OwnedFd;

pub use consumer::{Consumer, Corrupt, Message, Payload};
use memmap2::MmapRaw;
pub use producer::Producer;

use crate::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use crate::{cache, memory};

/// The largest payload.
pub const MAX_MESSAGE: usize = 256 << 10;
/// Three payloads, since wrapping around can waste almost one and two must fit.
const DATA_BYTES: usize = 3 * MAX_MESSAGE + UNTOLD_BYTES;
const CELLS: usize = 64;
/// The consumer keeps less than this much free room to itself, as telling moves a cache line.
const UNTOLD_BYTES: usize = 32 << 10;
const UNTOLD_CELLS: u32 = CELLS as u32 / 4;
/// Payloads in the data area start on a pair of cache lines.
const DATA_ALIGN: usize = 128;
/// The most of a payload that is prefetched.
const PREFETCHED_BYTES: usize = 1 << 10;
const INLINE_WORDS: usize = 13;
const INLINE_BYTES: usize = 8 * INLINE_WORDS;
const FIRST_LINE_BYTES: usize = cache::LINE - offset_of!(Cell, words);
const DATA_OFFSET: usize = size_of::<Shared>().next_multiple_of(4096);
const RING_BYTES: usize = DATA_OFFSET + DATA_BYTES;

/// Memory of the producer's that a message points to, in place of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loan {
    /// An address in the producer's process.
    Remote { address: u64 },
    /// A place in a buffer that the producer has shared.
    Mapped { region: u64, offset: u64 },
}

/// The values of [`Label::kind`].
mod kind {
    /// In the cell if it fits, else at offset `words[0]` of the data area.
    pub const COPIED: u8 = 0;
    /// At address `words[1]`.
    pub const REMOTE: u8 = 1;
    /// At offset `words[1]` of region `words[2]`.
    pub const MAPPED: u8 = 2;
}

/// The word that publishes a cell.
#[derive(Clone, Copy)]
struct Label {
    /// The message's number, from 1. The cell's previous message differs by [`CELLS`].
    number: u32,
    kind: u8,
    len: usize,
}

impl Label {
    fn pack(self) -> u64 {
        u64::from(self.number) | u64::from(self.kind) << 32 | (self.len as u64) << 40
    }

    fn unpack(word: u64) -> Self {
        Self { number: word as u32, kind: (word >> 32) as u8, len: (word >> 40) as usize }
    }
}

/// Two cache lines, because processors fetch them in pairs. The first has the label and 40 bytes
/// of payload, so a tiny message is one transfer between cores.
#[repr(C, align(128))]
struct Cell {
    label: AtomicU64,
    signature: [AtomicU64; 2],
    words: [AtomicU64; INLINE_WORDS],
}

/// Says that one side sleeps until the other rings its doorbell.
#[repr(transparent)]
pub struct Sleeper(AtomicU32);

impl Sleeper {
    /// Asks to be woken. Look at the ring once more afterwards: with the fence here and the one
    /// in [`Sleeper::settle`], either that look sees the change or the other side sees this.
    pub fn announce(&self) {
        if self.0.load(Ordering::Relaxed) == 0 {
            self.0.store(1, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
    }

    /// Goes between changes to any number of rings and [`Sleeper::take`] on them.
    #[inline]
    pub fn settle() {
        fence(Ordering::SeqCst);
    }

    /// Whether to ring.
    #[inline]
    pub fn take(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0 && self.0.swap(0, Ordering::Relaxed) != 0
    }
}

/// Words that rarely change, so both sides keep them in cache.
#[repr(C, align(128))]
struct Flags {
    consumer_sleeps: Sleeper,
    producer_sleeps: Sleeper,
    /// The consumer cannot use loans of these kinds, one bit each.
    refused: AtomicU32,
    /// The producer has taken its loans back.
    revoked: AtomicU32,
}

#[repr(C, align(128))]
struct Released {
    /// How many messages the consumer is done with.
    count: AtomicU32,
    /// How quickly it read the last remote loan.
    pace: AtomicU32,
}

#[repr(C)]
struct Shared {
    flags: Flags,
    released: Released,
    cells: [Cell; CELLS],
}

/// One side's mapping of a ring.
struct Ring(MmapRaw);

impl Ring {
    fn create() -> io::Result<(Self, OwnedFd)> {
        memory::create(RING_BYTES).map(|(map, descriptor)| (Self(map), descriptor))
    }

    fn adopt(descriptor: OwnedFd) -> io::Result<Option<Self>> {
        Ok(memory::adopt(descriptor, true)?.filter(|map| map.len() == RING_BYTES).map(Self))
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, longer than `Shared`, and cannot shrink. `Shared` is
        // made of atomics alone, so any bytes are valid and the peer may change them.
        unsafe { &*self.0.as_ptr().cast() }
    }

    #[inline]
    fn cell(&self, index: u32) -> &Cell {
        // Cells in a row would tempt the consumer's processor to fetch those that the producer is
        // about to write. This polynomial permutes the numbers modulo any power of two.
        let scattered = index.wrapping_mul(index.wrapping_mul(74).wrapping_add(37));
        &self.shared().cells[scattered as usize % CELLS]
    }

    /// Visits the cache lines that the `index`th message takes, if it has `len` bytes. A payload
    /// that is not inline starts at `offset`, and counts only if it is short.
    #[inline(always)]
    fn for_lines(&self, index: u32, offset: usize, len: usize, visit: impl Fn(*mut u8)) {
        let inline = self.inline(index);
        visit(inline);
        match len {
            _ if len <= FIRST_LINE_BYTES || len > PREFETCHED_BYTES => {}
            ..=INLINE_BYTES => visit(inline.wrapping_add(FIRST_LINE_BYTES)),
            _ => cache::lines(self.data(offset), len).for_each(visit),
        }
    }

    #[inline]
    fn inline(&self, index: u32) -> *mut u8 {
        self.cell(index).words.as_ptr().cast_mut().cast()
    }

    #[inline]
    fn data(&self, offset: usize) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(DATA_OFFSET + offset)
    }
}
