//! Owners of the kinds of memory that the driver hands out.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ccl_core::Result;

use crate::driver::Device;
use crate::driver::bindings::{
    AllocationProperties, FABRIC, FabricHandle, IpcHandle, ON_DEVICE, POSIX_DESCRIPTOR, cuda,
};

/// Makes pinned memory reachable from every context's kernels.
pub(super) const PORTABLE_AND_MAPPED: u32 = 3;

/// Held while memory is released or unmapped. Driver 580 corrupts its heap if two threads do that
/// to one allocation at once.
pub(super) fn lock_releases() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A reference to physical device memory, which lives until no process has a reference or mapping.
pub struct PhysicalMemory {
    handle: u64,
    device: Device,
}

impl PhysicalMemory {
    fn properties(device: &Device) -> AllocationProperties {
        const PINNED: u32 = 1;
        let location = [ON_DEVICE, device.ordinal() as u32];
        AllocationProperties {
            kind: PINNED,
            handle_types: POSIX_DESCRIPTOR,
            location,
            reserved: [0; 2],
        }
    }

    /// What sizes must be a multiple of.
    pub fn granularity(device: &Device) -> Result<usize> {
        let _entered = device.enter_relaxed()?;
        let mut bytes = 0;
        // SAFETY: the driver only stores the size.
        unsafe { (cuda().cuMemGetAllocationGranularity)(&mut bytes, &Self::properties(device), 0) }
            .or("allocate memory that can be shared")?;
        Ok(bytes)
    }

    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Self::create(device, bytes, &Self::properties(device))
    }

    /// Memory that is never exported, which a driver without descriptors can make too.
    pub fn private(device: &Device, bytes: usize) -> Result<Self> {
        let properties = AllocationProperties { handle_types: 0, ..Self::properties(device) };
        Self::create(device, bytes, &properties)
    }

    /// Memory that NICs can register, where the GPU has that.
    pub fn for_rdma(device: &Device, bytes: usize) -> Result<Self> {
        // The second byte of the allocation flags.
        let flags = u64::from(device.has_rdma_allocations()) << 8;
        Self::create(
            device,
            bytes,
            &AllocationProperties { reserved: [0, flags], ..Self::properties(device) },
        )
    }

    /// Memory that other hosts can map over NVLink.
    pub fn for_fabric(device: &Device, bytes: usize) -> Result<Self> {
        let properties = AllocationProperties { handle_types: FABRIC, ..Self::properties(device) };
        Self::create(device, bytes, &properties)
    }

    fn create(device: &Device, bytes: usize, properties: &AllocationProperties) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let mut handle = 0;
        // SAFETY: the driver only stores the handle.
        unsafe { (cuda().cuMemCreate)(&mut handle, bytes, properties, 0) }
            .or(&format!("allocate {bytes} bytes on the GPU"))?;
        Ok(Self { handle, device: device.clone() })
    }

    pub(super) fn handle(&self) -> u64 {
        self.handle
    }

    /// The memory behind `address`, if it was mapped through the virtual-memory API.
    pub fn behind(device: &Device, address: u64) -> Option<Self> {
        let _entered = device.enter_relaxed().ok()?;
        let mut handle = 0;
        // SAFETY: the driver only looks the address up.
        let found = unsafe { (cuda().cuMemRetainAllocationHandle)(&mut handle, address) };
        found.is_ok().then(|| Self { handle, device: device.clone() })
    }

    pub fn import(device: &Device, descriptor: &OwnedFd) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (mut handle, raw) = (0, descriptor.as_raw_fd() as usize);
        // SAFETY: the driver checks the descriptor, and does not take it over.
        unsafe { (cuda().cuMemImportFromShareableHandle)(&mut handle, raw, POSIX_DESCRIPTOR) }
            .or("open a peer's memory")?;
        Ok(Self { handle, device: device.clone() })
    }

    pub fn export(&self) -> Result<OwnedFd> {
        let _entered = self.device.enter_relaxed()?;
        let mut raw: RawFd = -1;
        // SAFETY: on success the driver stores a new descriptor, which nothing else owns.
        unsafe {
            (cuda().cuMemExportToShareableHandle)(
                (&raw mut raw).cast(),
                self.handle,
                POSIX_DESCRIPTOR,
                0,
            )
            .or("share memory")?;
            Ok(OwnedFd::from_raw_fd(raw))
        }
    }

    pub fn import_from_fabric(device: &Device, shared: &FabricHandle) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (mut handle, shared) = (0, ptr::from_ref(shared) as usize);
        // SAFETY: the driver reads a whole fabric handle, and checks it.
        unsafe { (cuda().cuMemImportFromShareableHandle)(&mut handle, shared, FABRIC) }
            .or("open a peer's fabric handle")?;
        Ok(Self { handle, device: device.clone() })
    }

    pub fn export_to_fabric(&self) -> Result<FabricHandle> {
        let _entered = self.device.enter_relaxed()?;
        let (mut shared, export) = (FabricHandle([0; 64]), cuda().cuMemExportToShareableHandle);
        // SAFETY: the driver only stores the fabric handle.
        unsafe { export((&raw mut shared).cast(), self.handle, FABRIC, 0) }
            .or("make a fabric handle")?;
        Ok(shared)
    }
}

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        let (_entered, _alone) = (self.device.enter_relaxed(), lock_releases());
        // SAFETY: the reference is ours.
        unsafe { (cuda().cuMemRelease)(self.handle) };
    }
}

/// Device memory as from `cudaMalloc`: ours, or another process's.
pub struct MallocMemory {
    address: u64,
    is_ours: bool,
    device: Device,
}

impl MallocMemory {
    /// Allocates `bytes`, with unspecified contents.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let mut address = 0;
        // SAFETY: the driver only stores the address.
        unsafe { (cuda().cuMemAlloc)(&mut address, bytes) }.or("allocate memory on the GPU")?;
        Ok(Self { address, is_ours: true, device: device.clone() })
    }

    pub(crate) fn open(device: &Device, handle: IpcHandle) -> Result<Self> {
        const ENABLE_PEER_ACCESS: u32 = 1;
        let _entered = device.enter_relaxed()?;
        let mut address = 0;
        // SAFETY: the driver checks the handle.
        unsafe { (cuda().cuIpcOpenMemHandle)(&mut address, handle, ENABLE_PEER_ACCESS) }
            .or("open a peer's memory")?;
        Ok(Self { address, is_ours: false, device: device.clone() })
    }

    /// Its device address.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for MallocMemory {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        let free = if self.is_ours { cuda().cuMemFree } else { cuda().cuIpcCloseMemHandle };
        // SAFETY: the address came from the matching call.
        unsafe { free(self.address) };
    }
}

/// Zeroed host memory that kernels reach at the same address.
pub struct PinnedMemory {
    address: usize,
    device: Device,
}

impl PinnedMemory {
    /// Allocates `bytes`.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let mut data = ptr::null_mut();
        // SAFETY: on success the driver stores the start of that many bytes.
        unsafe {
            (cuda().cuMemHostAlloc)(&mut data, bytes, PORTABLE_AND_MAPPED)
                .or("allocate pinned host memory")?;
            data.write_bytes(0, bytes);
        }
        Ok(Self { address: data as usize, device: device.clone() })
    }

    /// Its address, for the host and for kernels.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        // SAFETY: the memory is ours.
        unsafe { (cuda().cuMemFreeHost)(self.as_ptr()) };
    }
}
