//! Memory regions.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ccl_core::transport::Region;
use memmap2::{Advice, MmapMut, MmapRaw};

use super::sys::{self, ibv_access_flags as Flags};
use super::{Counter, Device, check_object};

/// An address range with its local or remote key, as a work request takes it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub address: u64,
    pub len: usize,
    pub key: u32,
}

/// A memory region's keys. They are useless once it is dropped.
#[derive(Clone, Copy)]
pub struct Keys {
    local: u32,
    remote: u32,
}

impl Keys {
    /// Bytes inside the region, for work requests on its device.
    pub fn local(self, data: *const u8, len: usize) -> Span {
        Span { address: data as u64, len, key: self.local }
    }

    /// The same, for the other end of a queue pair.
    pub fn remote(self, data: *const u8, len: usize) -> Span {
        Span { address: data as u64, len, key: self.remote }
    }
}

/// The access that a region grants.
#[derive(Clone, Copy)]
pub enum Access {
    /// Peers read it.
    Source,
    /// Our own RDMA reads and receives write to it.
    Target,
    /// Both of those, and peers write to it. This is only for rings and long-lived registrations.
    Shared,
}

impl Access {
    fn flags(self, device: &Device) -> u32 {
        let (read, write) = (Flags::IBV_ACCESS_REMOTE_READ, Flags::IBV_ACCESS_LOCAL_WRITE);
        let flags = match self {
            Self::Source => read,
            Self::Target => write,
            Self::Shared => read | write | Flags::IBV_ACCESS_REMOTE_WRITE,
        };
        // Nothing relies on the order in which a payload's words land.
        flags.0 | if device.relaxed_ordering { Flags::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 }
    }
}

/// A memory region. It holds the pages that were mapped when it was made, so it must not outlast
/// the allocation.
pub struct MemoryRegion {
    region: NonNull<sys::ibv_mr>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and a region's keys never change.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    ///
    /// The memory may be used as `access` says until this is dropped.
    pub unsafe fn new(device: &Arc<Device>, memory: Region, access: Access) -> io::Result<Self> {
        let (domain, flags) = (device.domain.as_ptr(), access.flags(device));
        let (address, len) = (memory.data as u64, memory.len);
        // SAFETY: the caller's promise.
        let region = unsafe {
            let by_descriptor = memory.dma_buf.and_then(|(fd, offset)| {
                NonNull::new(sys::ibv_reg_dmabuf_mr(domain, offset, len, address, fd, flags as i32))
            });
            // GPU memory can also be named by its address, where a peer-memory module is loaded.
            let by_address =
                || sys::ibv_reg_mr_iova2(domain, memory.data.cast(), len, address, flags);
            by_descriptor.map_or_else(|| check_object(by_address()), Ok)?
        };
        device.counters.add(Counter::Registrations);
        Ok(Self { region, _device: device.clone() })
    }

    pub fn keys(&self) -> Keys {
        // SAFETY: the region is registered.
        let region = unsafe { self.region.as_ref() };
        Keys { local: region.lkey, remote: region.rkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is registered, and is not used again.
        unsafe { sys::ibv_dereg_mr(self.region.as_ptr()) };
    }
}

/// Pinned memory of our own. The device writes to it at any time, so it gives out no references.
pub struct Buffer {
    // Declared first, so that it is unpinned before it is unmapped.
    _region: MemoryRegion,
    memory: MmapRaw,
    pub keys: Keys,
}

impl Buffer {
    pub fn new(device: &Arc<Device>, len: usize, access: Access) -> io::Result<Self> {
        let memory = MmapRaw::from(MmapMut::map_anon(len)?);
        // Before Linux 5.12, a fork could leave the device with the child's copy of a page.
        memory.advise(Advice::DontFork)?;
        let region = Region::host(memory.as_mut_ptr(), len);
        // SAFETY: the mapping outlasts the region.
        let region = unsafe { MemoryRegion::new(device, region, access) }?;
        Ok(Self { keys: region.keys(), _region: region, memory })
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(offset)
    }
}

/// One link's share of a buffer.
pub struct BufferPart {
    pub buffer: Arc<Buffer>,
    pub start: usize,
}

impl BufferPart {
    pub fn local(&self, offset: usize, len: usize) -> Span {
        self.buffer.keys.local(self.buffer.at(self.start + offset), len)
    }
}
