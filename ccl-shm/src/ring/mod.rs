//! A single-producer, single-consumer ring buffer in shared memory.
//!
//! Neither side trusts what it reads there: positions are kept privately, and every offset is
//! checked. Shared words are atomics, and payloads are reached only through raw pointers.

mod budget;
mod consumer;
mod data_area;
mod producer;

use std::io;
use std::mem::offset_of;
use std::os::fd::OwnedFd;

pub use budget::Budget;
pub use consumer::{Consumer, Corrupt, Message, Payload};
use memmap2::{Advice, MmapRaw, UncheckedAdvice};
pub use producer::Producer;

use crate::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use crate::{cache, memory};

/// The largest payload of any ring.
pub const MAX_MESSAGE: usize = RingSize::Large.max_message();
const ENTRIES: usize = 64;
/// The consumer batches releases up to these limits, as publishing one moves a cache line between
/// cores.
const MAX_UNPUBLISHED_BYTES: usize = 32 << 10;
const MAX_UNPUBLISHED_ENTRIES: u32 = ENTRIES as u32 / 4;
const PAGE: usize = 4096;
/// Payloads in the data area start on a pair of cache lines.
const DATA_ALIGN: usize = 128;
/// Shorter payloads are always written with ordinary stores.
pub const MIN_STREAMED: usize = 2 << 10;
/// Each entry has an eager slot of this size, so that short payloads stay on a few pages. In the
/// data area, the first lap would take thousands of calls, with a page fault every few calls.
const EAGER_SLOT_BYTES: usize = 1 << 10;
const INLINE_WORDS: usize = 13;
const INLINE_BYTES: usize = 8 * INLINE_WORDS;
const FIRST_LINE_BYTES: usize = cache::LINE - offset_of!(Entry, words);
/// The size of each of the two probe areas, which hold no messages. The producer times stores to
/// them, and the consumer reads them. See `store_mode`.
pub const PROBE_AREA_BYTES: usize = 4 << 10;
/// The producer probes once in this many bytes of messages. The consumer reads the probe areas
/// twice as often, since it lags by a varying amount.
const BYTES_PER_PROBE: u64 = 2 << 20;
const PROBE_AREAS_OFFSET: usize = size_of::<Shared>().next_multiple_of(PAGE);
const EAGER_SLOTS_OFFSET: usize = PROBE_AREAS_OFFSET + 2 * PROBE_AREA_BYTES;
const DATA_OFFSET: usize = EAGER_SLOTS_OFFSET + ENTRIES * EAGER_SLOT_BYTES;

/// The size of a ring's data area. A store is twice as fast once its line has left the consumer's
/// private cache, so one lap of all of a rank's rings should exceed that cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingSize {
    /// As long as `Small`, but uses only as much as its rank's [`Budget`] allows, and no eager slots.
    Elastic,
    Small,
    Large,
}

impl RingSize {
    /// For a job of so many ranks.
    pub fn for_ranks(ranks: usize) -> Self {
        match ranks {
            ..=3 => Self::Large,
            4..=8 => Self::Small,
            _ => Self::Elastic,
        }
    }

    #[inline(always)]
    pub fn is_elastic(self) -> bool {
        self == Self::Elastic
    }

    /// Whether a payload stays out of the data area.
    #[inline(always)]
    fn is_short(self, len: usize) -> bool {
        len <= INLINE_BYTES || len <= EAGER_SLOT_BYTES && !self.is_elastic()
    }

    /// The largest payload.
    pub const fn max_message(self) -> usize {
        if matches!(self, Self::Large) { 512 << 10 } else { 256 << 10 }
    }

    /// At least three payloads, since wrapping around can waste almost one and two must fit.
    const fn data_bytes(self) -> usize {
        self.max_message() * if matches!(self, Self::Large) { 4 } else { 3 } + MAX_UNPUBLISHED_BYTES
    }
}

/// Where the consumer reads a payload that was not copied into the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rendezvous {
    /// An address in the producer's process, to read by cross-memory attach.
    Cma { address: u64 },
    /// An offset in a buffer that the producer has shared.
    Mapped { region: u64, offset: u64 },
}

impl Rendezvous {
    #[inline(always)]
    fn kind(self) -> u8 {
        match self {
            Self::Cma { .. } => kind::CMA,
            Self::Mapped { .. } => kind::MAPPED,
        }
    }
}

/// The values of [`Header::kind`].
mod kind {
    /// Inline or in the entry's eager slot if it is short, else at offset `words[0]` of the data
    /// area.
    pub const EAGER: u8 = 0;
    /// At address `words[1]`.
    pub const CMA: u8 = 1;
    /// At offset `words[1]` of region `words[2]`.
    pub const MAPPED: u8 = 2;
}

/// The word that publishes an entry.
#[derive(Clone, Copy)]
struct Header {
    /// The message's number, from 1. The entry's previous message differs by [`ENTRIES`].
    number: u32,
    kind: u8,
    len: usize,
}

impl Header {
    fn pack(self) -> u64 {
        u64::from(self.number) | u64::from(self.kind) << 32 | (self.len as u64) << 40
    }

    fn unpack(word: u64) -> Self {
        Self { number: word as u32, kind: (word >> 32) as u8, len: (word >> 40) as usize }
    }
}

/// One message's entry. It is two cache lines, because processors fetch them in pairs. The first
/// has the header and 40 bytes of payload, so a tiny message is one transfer between cores.
#[repr(C, align(128))]
struct Entry {
    header: AtomicU64,
    signature: [AtomicU64; 2],
    words: [AtomicU64; INLINE_WORDS],
}

/// Set by a side that is about to sleep, so that the other side rings its doorbell.
#[repr(transparent)]
pub struct SleepFlag(AtomicU32);

impl SleepFlag {
    /// Requests a wake-up. Poll the ring once more afterwards: with the fence here and the one in
    /// [`SleepFlag::fence`], either that poll sees the change or the other side sees the flag.
    pub fn set(&self) {
        if self.0.load(Ordering::Relaxed) == 0 {
            self.0.store(1, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
    }

    /// Call this after changing any number of rings, and before [`SleepFlag::take`] on them.
    #[inline]
    pub fn fence() {
        fence(Ordering::SeqCst);
    }

    /// Clears the flag. Returns whether it was set, in which case the caller rings the doorbell.
    #[inline]
    pub fn take(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0 && self.0.swap(0, Ordering::Relaxed) != 0
    }
}

/// Words that rarely change, so both sides keep them in cache.
#[repr(C, align(128))]
struct Flags {
    consumer_sleeps: SleepFlag,
    producer_sleeps: SleepFlag,
    /// The consumer has rejected these kinds of rendezvous, one bit each.
    rejected: AtomicU32,
    /// The producer has cancelled its outstanding rendezvous, and may reuse their memory.
    revoked: AtomicU32,
    /// The producer uses the probe areas. Until then, reading them would commit their pages.
    probes: AtomicU32,
}

#[repr(C, align(128))]
struct Released {
    /// How many messages the consumer is done with.
    count: AtomicU32,
    /// The cost of its last CMA read, in nanoseconds per MiB.
    cost: AtomicU32,
}

#[repr(C)]
struct Shared {
    flags: Flags,
    released: Released,
    entries: [Entry; ENTRIES],
}

/// Consecutive entries would make the consumer's hardware prefetcher take the lines that the
/// producer is about to write. This polynomial permutes the indices modulo any power of two.
#[inline]
fn permute(index: u32) -> usize {
    index.wrapping_mul(index.wrapping_mul(74).wrapping_add(37)) as usize % ENTRIES
}

/// Adds `len` to `bytes`, and returns whether that crossed a multiple of `period`.
#[inline]
fn crosses_multiple(bytes: &mut u64, len: usize, period: u64) -> bool {
    let before = std::mem::replace(bytes, *bytes + len as u64);
    before / period != *bytes / period
}

/// One side's mapping of a ring.
struct Ring {
    map: MmapRaw,
    size: RingSize,
}

impl Ring {
    fn create(size: RingSize) -> io::Result<(Self, OwnedFd)> {
        let (map, memory) = memory::create(DATA_OFFSET + size.data_bytes())?;
        Ok((Self::new(map, size), memory))
    }

    fn import(descriptor: OwnedFd, size: RingSize) -> io::Result<Option<Self>> {
        let map = memory::import(descriptor)?;
        let map = map.filter(|map| map.len() == DATA_OFFSET + size.data_bytes());
        Ok(map.map(|map| Self::new(map, size)))
    }

    fn new(map: MmapRaw, size: RingSize) -> Self {
        if size.is_elastic() {
            // Where shared memory gets huge pages, the first touch would commit the whole ring.
            _ = map.advise(Advice::NoHugePage);
        }
        Self { map, size }
    }

    /// Frees the pages of the probe areas and the data area, which become zeros.
    fn discard_data(&self) {
        // The entries must stay, and the system's pages may be longer than `PAGE`.
        let start = PROBE_AREAS_OFFSET.next_multiple_of(memory::page_size());
        let len = self.map.len().saturating_sub(start);
        // SAFETY: those areas are reached only through raw pointers.
        _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::Remove, start, len) };
    }

    /// More than [`MAX_MESSAGE`].
    #[inline]
    fn data_bytes(&self) -> usize {
        const { assert!(RingSize::Small.data_bytes() > MAX_MESSAGE) };
        self.map.len() - DATA_OFFSET
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, longer than `Shared`, and cannot shrink. `Shared` is
        // made of atomics alone, so any bytes are valid and the peer may change them.
        unsafe { &*self.map.as_ptr().cast() }
    }

    #[inline]
    fn entry(&self, index: u32) -> &Entry {
        &self.shared().entries[permute(index)]
    }

    /// Visits the cache lines that the `index`th message uses if it has `len` bytes, except those
    /// in the data area.
    #[inline(always)]
    fn for_lines(&self, index: u32, len: usize, visit: impl Fn(*mut u8)) {
        let inline = self.short_payload(index, 0);
        visit(inline);
        match len {
            _ if len <= FIRST_LINE_BYTES || !self.size.is_short(len) => {}
            ..=INLINE_BYTES => visit(inline.wrapping_add(FIRST_LINE_BYTES)),
            _ => cache::lines(self.short_payload(index, len), len).for_each(visit),
        }
    }

    /// The address of the `index`th payload, if it is [short](RingSize::is_short).
    #[inline]
    fn short_payload(&self, index: u32, len: usize) -> *mut u8 {
        if len <= INLINE_BYTES {
            return self.entry(index).words.as_ptr().cast_mut().cast();
        }
        self.map.as_mut_ptr().wrapping_add(EAGER_SLOTS_OFFSET + permute(index) * EAGER_SLOT_BYTES)
    }

    fn probe_areas(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(PROBE_AREAS_OFFSET)
    }

    #[inline]
    fn data(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(DATA_OFFSET + offset)
    }
}
