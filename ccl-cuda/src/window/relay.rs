//! The GPU's end of one-sided calls with peers whose windows cannot be mapped.
//!
//! A kernel copies each put into a ring in pinned memory, and a thread sends it on. The target's
//! thread passes it to [`Inbound`], so that the target's program takes no part.

use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ccl_core::Result;
use ccl_core::one_sided::Piece;

use super::inbound::Inbound;
use crate::driver::{Device, HostMemory};
use crate::kernel::BufferLayout;
use crate::kernel::abi::{RELAY_DEPTH, RELAY_SLOT_BYTES, RelayPiece, RelayRing};

const SLOTS: usize = size_of::<RelayRing>();
/// For each rank, the signals that have arrived and then those that were consumed.
const COUNTERS: usize = SLOTS + RELAY_DEPTH * RELAY_SLOT_BYTES;

/// One thread takes the pieces, and passes on what arrives.
pub struct Relay {
    memory: HostMemory,
    pub(crate) inbound: Inbound,
    ranks: usize,
}

impl Relay {
    pub(crate) fn new(device: &Device, ranks: usize, inbound: Inbound) -> Result<Self> {
        let memory = HostMemory::zeroed(device, COUNTERS + ranks * 2 * BufferLayout::SIGNAL_BYTES)?;
        Ok(Self { memory, inbound, ranks })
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
    pub unsafe fn next_piece(&self) -> Option<Piece<'_>> {
        let taken = self.word(offset_of!(RelayRing, taken)).load(Relaxed);
        if self.word(offset_of!(RelayRing, posted)).load(Acquire) == taken {
            return None;
        }
        // SAFETY: the kernel has written the piece and its data, and leaves them until they are popped.
        unsafe {
            let pieces = self.memory.as_ptr().add(offset_of!(RelayRing, pieces));
            let piece = pieces.cast::<RelayPiece>().add(taken as usize % RELAY_DEPTH).read();
            let data = self.memory.as_ptr().add(SLOTS + piece.start as usize);
            Some(Piece {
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

    /// Queues a peer's data for a window of this rank. A wait for a later signal sees it there.
    pub fn write(&self, window: u32, offset: usize, data: &[u8]) -> Result<()> {
        self.inbound.write(window, offset, data)
    }

    /// Once this returns, nothing is written into the window.
    pub fn remove_window(&self, number: u32) {
        self.inbound.remove_window(number);
    }

    /// Adds one to a signal from `origin`.
    pub fn signal(&self, origin: usize, signal: u8) {
        self.word(self.arrived_offset(origin, signal)).fetch_add(1, Release);
    }
}
