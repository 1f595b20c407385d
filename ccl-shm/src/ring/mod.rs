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

/// The largest payload of any ring.
pub const MAX_MESSAGE: usize = Size::Large.max_message();
const CELLS: usize = 64;
/// The consumer keeps less than this much free room to itself, as telling moves a cache line.
const UNTOLD_BYTES: usize = 32 << 10;
const UNTOLD_CELLS: u32 = CELLS as u32 / 4;
/// Payloads in the data area start on a pair of cache lines.
const DATA_ALIGN: usize = 128;
/// Shorter payloads are always written with ordinary stores.
pub const MIN_STREAMED: usize = 2 << 10;
/// Each cell has a pocket of this size, so short payloads keep to a few pages. The first lap of
/// the data area, with a page fault for every few of them, would take thousands of calls.
const POCKET_BYTES: usize = 1 << 10;
const INLINE_WORDS: usize = 13;
const INLINE_BYTES: usize = 8 * INLINE_WORDS;
const FIRST_LINE_BYTES: usize = cache::LINE - offset_of!(Cell, words);
/// Two patches hold no message. The producer times stores there, and the consumer reads them.
pub const PATCH_BYTES: usize = 4 << 10;
/// The producer visits the patches once in this many bytes of messages. The consumer does so twice
/// as often, since it lags by a varying amount.
const BYTES_PER_VISIT: u64 = 2 << 20;
const PATCHES_OFFSET: usize = size_of::<Shared>().next_multiple_of(4096);
const POCKETS_OFFSET: usize = PATCHES_OFFSET + 2 * PATCH_BYTES;
const DATA_OFFSET: usize = POCKETS_OFFSET + CELLS * POCKET_BYTES;

/// A store is twice as quick once its line has left the consumer's private cache, so the data that
/// a rank writes in one lap of all its rings should be more than that cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Small,
    Large,
}

impl Size {
    /// For a job of so many ranks.
    pub fn among(ranks: usize) -> Self {
        if ranks <= 3 { Self::Large } else { Self::Small }
    }

    /// The largest payload.
    pub const fn max_message(self) -> usize {
        if matches!(self, Self::Large) { 512 << 10 } else { 256 << 10 }
    }

    /// At least three payloads, since wrapping around can waste almost one and two must fit.
    const fn data_bytes(self) -> usize {
        self.max_message() * if matches!(self, Self::Large) { 4 } else { 3 } + UNTOLD_BYTES
    }
}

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
    /// In the cell or its pocket if it fits, else at offset `words[0]` of the data area.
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

/// Cells in a row would tempt the consumer's processor to fetch those that the producer is about to
/// write. This polynomial permutes the numbers modulo any power of two.
#[inline]
fn scatter(index: u32) -> usize {
    index.wrapping_mul(index.wrapping_mul(74).wrapping_add(37)) as usize % CELLS
}

/// Adds a message to a count of `bytes`, and returns whether that has passed a multiple of `period`.
#[inline]
fn passes(bytes: &mut u64, len: usize, period: u64) -> bool {
    let before = std::mem::replace(bytes, *bytes + len as u64);
    before / period != *bytes / period
}

/// One side's mapping of a ring.
struct Ring(MmapRaw);

impl Ring {
    fn create(size: Size) -> io::Result<(Self, OwnedFd)> {
        memory::create(DATA_OFFSET + size.data_bytes()).map(|(map, memory)| (Self(map), memory))
    }

    fn adopt(descriptor: OwnedFd) -> io::Result<Option<Self>> {
        let lengths = [Size::Small, Size::Large].map(|size| DATA_OFFSET + size.data_bytes());
        Ok(memory::adopt(descriptor)?.filter(|map| lengths.contains(&map.len())).map(Self))
    }

    /// More than [`MAX_MESSAGE`].
    #[inline]
    fn data_bytes(&self) -> usize {
        const { assert!(Size::Small.data_bytes() > MAX_MESSAGE) };
        self.0.len() - DATA_OFFSET
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, longer than `Shared`, and cannot shrink. `Shared` is
        // made of atomics alone, so any bytes are valid and the peer may change them.
        unsafe { &*self.0.as_ptr().cast() }
    }

    #[inline]
    fn cell(&self, index: u32) -> &Cell {
        &self.shared().cells[scatter(index)]
    }

    /// Visits the cache lines that the `index`th message takes if it has `len` bytes, but for
    /// those in the data area.
    #[inline(always)]
    fn for_lines(&self, index: u32, len: usize, visit: impl Fn(*mut u8)) {
        let inline = self.short(index, 0);
        visit(inline);
        match len {
            _ if len <= FIRST_LINE_BYTES || len > POCKET_BYTES => {}
            ..=INLINE_BYTES => visit(inline.wrapping_add(FIRST_LINE_BYTES)),
            _ => cache::lines(self.short(index, len), len).for_each(visit),
        }
    }

    /// Where the `index`th payload is, if it has at most [`POCKET_BYTES`].
    #[inline]
    fn short(&self, index: u32, len: usize) -> *mut u8 {
        if len <= INLINE_BYTES {
            return self.cell(index).words.as_ptr().cast_mut().cast();
        }
        self.0.as_mut_ptr().wrapping_add(POCKETS_OFFSET + scatter(index) * POCKET_BYTES)
    }

    fn patches(&self) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(PATCHES_OFFSET)
    }

    #[inline]
    fn data(&self, offset: usize) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(DATA_OFFSET + offset)
    }
}
