//! Buffers that peers on this host map, and read without a copy.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::process;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ccl_core::Result;

use crate::buffer_map::BufferMap;
use crate::error::shm_error;
use crate::memory;

/// What is shared with peers for one buffer.
pub(crate) struct Region {
    pub id: u64,
    pub start: usize,
    len: usize,
    /// Read-only, so that no peer can write. Without `/proc` there is none, and no sharing.
    pub descriptor: Option<Arc<OwnedFd>>,
}

#[derive(Default)]
struct Registry {
    next_id: AtomicU64,
    /// Lets sends skip the lock until the first allocation.
    is_used: AtomicBool,
    by_start: Mutex<BTreeMap<usize, Arc<Region>>>,
}

impl Registry {
    fn regions(&self) -> MutexGuard<'_, BTreeMap<usize, Arc<Region>>> {
        self.by_start.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Allocates buffers that are sent without a copy by every [`ShmTransport`](crate::ShmTransport)
/// that was given this heap.
#[derive(Clone, Default)]
pub struct SharedHeap(Arc<Registry>);

impl SharedHeap {
    /// Allocates `len` zero bytes, aligned to a page. Each buffer holds one file descriptor.
    /// Each whole 2 MiB is a huge page where the system has one, and is committed at once.
    pub fn allocate(&self, len: usize) -> Result<SharedBuffer> {
        let (map, descriptor) =
            BufferMap::create(len.max(1)).map_err(|cause| shm_error("allocate a buffer", cause))?;
        let start = map.start().addr();
        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        let descriptor = memory::read_only(&descriptor).ok().map(Arc::new);
        self.0.regions().insert(start, Arc::new(Region { id, start, len, descriptor }));
        self.0.is_used.store(true, Ordering::Relaxed);
        Ok(SharedBuffer { map, len, heap: self.clone(), process: process::id() })
    }

    /// The buffer that holds all `len` bytes at `data`, if peers can map it.
    #[inline]
    pub(crate) fn find(&self, data: *const u8, len: usize) -> Option<Arc<Region>> {
        if !self.0.is_used.load(Ordering::Relaxed) {
            return None;
        }
        let regions = self.0.regions();
        let (_, region) = regions.range(..=data.addr()).next_back()?;
        let holds = data.addr() - region.start + len <= region.len;
        (holds && region.descriptor.is_some()).then(|| region.clone())
    }
}

/// Bytes from a [`SharedHeap`]. Dropping them frees the memory, even while peers have it mapped.
/// Like any shared mapping, they are not copied for a forked child.
pub struct SharedBuffer {
    map: BufferMap,
    len: usize,
    heap: SharedHeap,
    process: u32,
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping holds `len` initialised bytes, and peers can only read them.
        unsafe { std::slice::from_raw_parts(self.map.start(), self.len) }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.map.start(), self.len) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // A forked child shares the pages, and must leave them to its parent.
        if self.process != process::id() {
            return;
        }
        self.heap.0.regions().remove(&self.map.start().addr());
        // SAFETY: nothing borrows the bytes any more.
        unsafe { self.map.discard() };
    }
}
