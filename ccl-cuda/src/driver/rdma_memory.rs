//! Device memory that NICs may read and write.

use std::os::fd::{FromRawFd, OwnedFd};

use ccl_core::Result;

use crate::driver::bindings::cuda;
use crate::driver::{Device, Mapping, PhysicalMemory};

pub struct RdmaMemory {
    mapping: Mapping,
    device: Device,
}

impl RdmaMemory {
    /// Allocates at least `bytes`, with unspecified contents.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(PhysicalMemory::granularity(device)?);
        let mut memory = Self { mapping: Mapping::reserve(device, bytes)?, device: device.clone() };
        memory.allocate().map(|()| memory)
    }

    /// Frees the memory, and keeps its addresses.
    pub fn release(&mut self) {
        self.mapping.unmap();
    }

    /// Undoes [`RdmaMemory::release`].
    pub fn allocate(&mut self) -> Result<()> {
        self.mapping.append(&PhysicalMemory::for_rdma(&self.device, self.bytes())?, self.bytes())
    }

    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub fn bytes(&self) -> usize {
        self.mapping.bytes()
    }

    /// Drivers that cannot export one may still have a peer-memory module.
    pub fn dma_buf(&self) -> Option<OwnedFd> {
        const DMA_BUF: u32 = 1;
        let _entered = self.device.enter_relaxed().ok()?;
        let (mut raw, export) = (-1, cuda().cuMemGetHandleForAddressRange);
        // SAFETY: on success the driver stores a new descriptor, which nothing else owns.
        unsafe {
            let exported = export(&mut raw, self.address(), self.bytes(), DMA_BUF, 0);
            exported.is_ok().then(|| OwnedFd::from_raw_fd(raw))
        }
    }
}
