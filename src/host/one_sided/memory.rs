//! The host's end of one-sided calls: its windows' memory, its signals, and the puts that wait.
//!
//! The driver's lock guards all of it. Windows are only ever copied to and from under that lock, so
//! no put can race with a safe read, whatever a peer sends.

use std::collections::{BTreeMap, VecDeque};
use std::{ptr, slice};

use ccl_core::{Error, OneSidedCall, Result};

use crate::one_sided::{Endpoint, Piece};

/// The memory of a window.
pub(super) struct Region {
    start: *mut u8,
    len: usize,
    _owner: Vec<u8>,
}

impl Region {
    pub fn owning(mut bytes: Vec<u8>) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), _owner: bytes }
    }

    /// # Safety
    ///
    /// The bytes stay valid for reads and writes for as long as the region is used.
    pub unsafe fn borrowing(start: *mut u8, len: usize) -> Self {
        Self { start, len, _owner: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The start of these bytes, if they are in the region.
    fn find(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.len).then(|| self.start.wrapping_add(offset))
    }
}

#[derive(Default)]
pub(super) struct HostEndpoint {
    pub windows: BTreeMap<u32, Region>,
    queue: VecDeque<OneSidedCall>,
    /// How many calls have left the queue.
    sent: u64,
    /// By origin and index, those that have arrived and have not been consumed.
    signals: BTreeMap<(usize, u8), u64>,
    gone: BTreeMap<usize, Error>,
}

// SAFETY: its pointers are to plain memory, which belongs to no thread.
unsafe impl Send for HostEndpoint {}

impl HostEndpoint {
    /// Queues a put or a signal for another rank, and returns its number.
    ///
    /// # Safety
    ///
    /// A put's source stays valid and unchanged until it [has been sent](Self::has_sent), or the
    /// driver has failed.
    pub unsafe fn push(&mut self, call: OneSidedCall) -> u64 {
        self.queue.push_back(call);
        self.sent + self.queue.len() as u64
    }

    pub fn has_sent(&self, number: u64) -> bool {
        self.sent >= number
    }

    /// Consumes `count` signals if there are that many. It fails if there never will be.
    pub fn consume(&mut self, origin: usize, index: u8, count: u64) -> Result<bool> {
        let arrived = self.signals.entry((origin, index)).or_default();
        match arrived.checked_sub(count) {
            Some(rest) => *arrived = rest,
            None => return self.gone.get(&origin).cloned().map_or(Ok(false), Err),
        }
        Ok(true)
    }

    pub fn count_signal(&mut self, origin: usize, index: u8) {
        let arrived = self.signals.entry((origin, index)).or_default();
        *arrived = arrived.saturating_add(1);
    }

    /// Copies into a window. It returns `None` if the bytes are not within one.
    ///
    /// # Safety
    ///
    /// `source` is readable for `len` bytes. It may lie in the window.
    pub unsafe fn copy_in(
        &mut self,
        (window, offset): (u32, usize),
        source: *const u8,
        len: usize,
    ) -> Option<()> {
        let target = self.windows.get(&window)?.find(offset, len)?;
        // SAFETY: the target is within a region, and the caller vouches for the source.
        unsafe { ptr::copy(source, target, len) };
        Some(())
    }

    pub fn store(&mut self, window: u32, offset: usize, data: &[u8]) -> Option<()> {
        // SAFETY: the source is a slice.
        unsafe { self.copy_in((window, offset), data.as_ptr(), data.len()) }
    }

    pub fn load(&self, window: u32, offset: usize, data: &mut [u8]) -> Option<()> {
        let source = self.windows.get(&window)?.find(offset, data.len())?;
        // SAFETY: the source is within a region, and the target is a slice.
        unsafe { ptr::copy(source, data.as_mut_ptr(), data.len()) };
        Some(())
    }
}

impl Endpoint for HostEndpoint {
    fn next_piece(&mut self) -> Option<Piece<'_>> {
        let call = self.queue.front()?;
        let nothing = Piece { peer: call.peer(), window: 0, offset: 0, data: &[], signal: None };
        Some(match *call {
            OneSidedCall::Put { source, len: len @ 1.., peer, window, offset, signal } => {
                // SAFETY: the caller of `push` keeps the source while it is queued.
                let data = unsafe { slice::from_raw_parts(source, len) };
                Piece { peer, window, offset, data, signal }
            }
            OneSidedCall::Put { signal, .. } => Piece { signal, ..nothing },
            OneSidedCall::Signal { signal, .. } => Piece { signal: Some(signal), ..nothing },
            _ => nothing,
        })
    }

    fn pop_piece(&mut self) {
        self.queue.pop_front();
        self.sent += 1;
    }

    fn write(&mut self, window: u32, offset: usize, data: &[u8]) -> Result<()> {
        // The engine has checked the bounds too.
        self.store(window, offset, data);
        Ok(())
    }

    fn signal(&mut self, origin: usize, index: u8) -> Result<()> {
        self.count_signal(origin, index);
        Ok(())
    }

    fn peer_left(&mut self, peer: usize, error: Error) -> Result<()> {
        self.gone.insert(peer, error);
        Ok(())
    }
}
