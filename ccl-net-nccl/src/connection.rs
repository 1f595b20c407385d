//! One direction of a link that copies: a plugin's connection, and the ring that it moves.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;

use ccl_core::Result;
use ccl_core::transport::Region;
use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

use crate::comm::{Comm, MemoryHandle, Request};

/// Slots in a ring. Message number `n` is in slot `n % DEPTH`.
pub const DEPTH: u64 = 4;
/// Whole pages, with room for a header and 256 KiB.
pub const SLOT_BYTES: usize = 260 << 10;

/// The slots of one direction. It must outlast the connection that was made with it.
pub struct Ring(MmapRaw);

impl Ring {
    pub fn new() -> std::io::Result<Self> {
        let memory = MmapRaw::from(MmapMut::map_anon(DEPTH as usize * SLOT_BYTES)?);
        // Before Linux 5.12, a fork could leave the device with the child's copy of a page.
        memory.advise(Advice::DontFork)?;
        Ok(Self(memory))
    }

    /// Frees its pages but keeps its addresses, where a late write then does no harm.
    pub fn abandon(self) {
        // SAFETY: nobody reads the contents again.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
        std::mem::forget(self);
    }

    pub fn slot(&self, number: u64) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add((number % DEPTH) as usize * SLOT_BYTES)
    }
}

/// One direction of a link. After an error, it is only dropped.
pub struct Connection {
    ring: MemoryHandle,
    /// Oldest first.
    requests: VecDeque<Request>,
}

impl Connection {
    pub fn new(comm: Comm, Ring(memory): &Ring) -> Result<Self> {
        let region = Region::host(memory.as_mut_ptr(), memory.len());
        // SAFETY: a ring outlasts its connection.
        let ring = unsafe { MemoryHandle::new(&Arc::new(comm), &region) }?;
        Ok(Self { ring, requests: VecDeque::new() })
    }

    pub fn in_flight(&self) -> u64 {
        self.requests.len() as u64
    }

    /// Calls `isend`. Returns whether the plugin accepted the request.
    ///
    /// # Safety
    ///
    /// The bytes are in this connection's ring, and are left alone until the request ends.
    pub unsafe fn send(&mut self, data: *mut u8, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.ring.send(data, len) }.map(|request| self.track(request))
    }

    /// Calls `irecv`. Returns whether the plugin accepted the request.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub unsafe fn receive(&mut self, data: *mut u8, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.ring.receive(data, len) }.map(|request| self.track(request))
    }

    fn track(&mut self, request: Option<Request>) -> bool {
        self.requests.extend(request);
        request.is_some()
    }

    /// Tests the oldest request, and returns its length if it has completed.
    pub fn finish_oldest(&mut self) -> Result<Option<c_int>> {
        let Some(&request) = self.requests.front() else { return Ok(None) };
        // SAFETY: a request leaves the queue when it completes.
        let len = unsafe { self.ring.test(request) }?;
        Ok(len.inspect(|_| _ = self.requests.pop_front()))
    }
}
