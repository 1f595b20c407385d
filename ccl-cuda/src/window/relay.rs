//! The GPU's end of one-sided calls with peers whose windows cannot be mapped.
//!
//! A kernel copies each put into a ring in pinned memory, and a thread sends it on. The target's
//! thread copies it into the window, so that the target's program takes no part.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ccl_core::{Error, Result};

use crate::driver::{Device, HostMemory, Stream};
use crate::kernel::BufferLayout;
use crate::kernel::abi::{RELAY_DEPTH, RELAY_PIECE_BYTES, RELAY_SLOT_BYTES, RelayPiece, RelayRing};

const SLOTS: usize = size_of::<RelayRing>();
/// Copies start from pinned memory. The driver may queue others behind a kernel that waits for them.
const STAGING: usize = SLOTS + RELAY_DEPTH * RELAY_SLOT_BYTES;
/// For each rank, the signals that have arrived and then those that were consumed.
const COUNTERS: usize = STAGING + RELAY_PIECE_BYTES;

/// A part of a put, or a signal alone.
pub struct RelayedPiece<'a> {
    /// The target.
    pub peer: usize,
    /// The window's number.
    pub window: u32,
    /// Where in the window the data lands.
    pub offset: usize,
    /// It is empty for a signal alone.
    pub data: &'a [u8],
    /// The signal that follows the data.
    pub signal: Option<u8>,
}

/// One thread takes the pieces, and passes on what arrives.
pub struct Relay {
    memory: HostMemory,
    stream: Stream,
    ranks: usize,
    /// This rank's windows. The lock is held while one is written.
    targets: Mutex<BTreeMap<u32, Range<u64>>>,
}

impl Relay {
    pub(crate) fn new(device: &Device, ranks: usize) -> Result<Self> {
        let memory = HostMemory::zeroed(device, COUNTERS + ranks * 2 * BufferLayout::SIGNAL_BYTES)?;
        Ok(Self { memory, stream: Stream::new(device)?, ranks, targets: Mutex::default() })
    }

    pub(crate) fn targets(&self) -> MutexGuard<'_, BTreeMap<u32, Range<u64>>> {
        self.targets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn ring(&self) -> u64 {
        self.memory.address()
    }

    fn arrived_offset(&self, origin: usize, signal: u8) -> usize {
        assert!(origin < self.ranks);
        COUNTERS + origin * 2 * BufferLayout::SIGNAL_BYTES + usize::from(signal) * size_of::<u32>()
    }

    /// The addresses of the counts of signals that have arrived, and that were consumed.
    pub(crate) fn counters(&self, origin: usize, signal: u8) -> [u64; 2] {
        let arrived = self.memory.address() + self.arrived_offset(origin, signal) as u64;
        [arrived, arrived + BufferLayout::SIGNAL_BYTES as u64]
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers name an aligned word of the memory, which is only used atomically.
        unsafe { AtomicU32::from_ptr(self.memory.as_ptr().add(offset).cast()) }
    }

    /// The oldest piece that kernels have posted.
    ///
    /// # Safety
    ///
    /// Its data is not used after [`Relay::pop_piece`].
    pub unsafe fn next_piece(&self) -> Option<RelayedPiece<'_>> {
        let taken = self.word(offset_of!(RelayRing, taken)).load(Relaxed);
        if self.word(offset_of!(RelayRing, posted)).load(Acquire) == taken {
            return None;
        }
        // SAFETY: the kernel has written the piece and its data, and leaves them until they are popped.
        unsafe {
            let pieces = self.memory.as_ptr().add(offset_of!(RelayRing, pieces));
            let piece = pieces.cast::<RelayPiece>().add(taken as usize % RELAY_DEPTH).read();
            let data = self.memory.as_ptr().add(SLOTS + piece.start as usize);
            Some(RelayedPiece {
                peer: piece.peer as usize,
                window: piece.window,
                offset: piece.offset as usize,
                data: std::slice::from_raw_parts(data, piece.bytes as usize),
                signal: (piece.has_signal != 0).then_some(piece.signal as u8),
            })
        }
    }

    /// Gives the slot of the oldest piece back to the kernels.
    pub fn pop_piece(&self) {
        self.word(offset_of!(RelayRing, taken)).fetch_add(1, Release);
    }

    /// Copies a peer's data into a window of this rank, and waits for that. Data for a window that
    /// has just been deregistered is dropped.
    pub fn write(&self, window: u32, offset: usize, data: &[u8]) -> Result<()> {
        let targets = self.targets();
        let Some(target) = targets.get(&window) else { return Ok(()) };
        if offset.saturating_add(data.len()) as u64 > target.end - target.start {
            return Err(Error::invalid("a put is outside its window", "report this"));
        }
        let starts = (target.start + offset as u64..).step_by(RELAY_PIECE_BYTES);
        data.chunks(RELAY_PIECE_BYTES).zip(starts).try_for_each(|(part, start)| {
            // SAFETY: the lock guards the staging area, and keeps the window registered.
            unsafe {
                self.memory
                    .as_ptr()
                    .add(STAGING)
                    .copy_from_nonoverlapping(part.as_ptr(), part.len());
                self.stream.copy(start, self.memory.address() + STAGING as u64, part.len())
            }
        })
    }

    /// Adds one to a signal from `origin`.
    pub fn signal(&self, origin: usize, signal: u8) {
        self.word(self.arrived_offset(origin, signal)).fetch_add(1, Release);
    }
}
