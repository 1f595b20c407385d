//! Host memory that is ours, and that the driver has pinned for kernels.
//!
//! Unlike the driver's own, it can be shared, and the host can still read it after a reset of the
//! device.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use ccl_core::Result;
use ccl_socket::system_error;
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::driver::Device;
use crate::driver::bindings::cuda;
use crate::driver::memory::PORTABLE_AND_MAPPED;

pub struct HostMemory {
    memory: MmapRaw,
    address: u64,
    device: Device,
}

impl HostMemory {
    pub const LARGEST_PAGE: usize = 64 << 10;

    /// Zeroed memory that can be passed to other processes.
    pub fn file(bytes: usize) -> Result<OwnedFd> {
        let create = || {
            let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
            let file = File::from(memfd_create("ccl", flags)?);
            file.set_len(bytes as u64)?;
            fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
            Ok::<_, std::io::Error>(file.into())
        };
        create().map_err(|cause| system_error("allocate shared host memory", cause))
    }

    pub fn zeroed(device: &Device, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(Self::LARGEST_PAGE);
        Self::side_by_side(device, &[Self::file(bytes)?], bytes)
    }

    /// Maps `stride` bytes of each file, one after the other.
    pub fn side_by_side(device: &Device, files: &[OwnedFd], stride: usize) -> Result<Self> {
        let failed = |cause| system_error("map shared host memory", cause);
        let whole = MmapOptions::new().len(files.len() * stride).map_anon();
        let memory = MmapRaw::from(whole.map_err(failed)?);
        let (usage, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        for (index, file) in files.iter().enumerate() {
            let at = memory.as_mut_ptr().wrapping_add(index * stride).cast();
            // SAFETY: this replaces a part of the mapping above, which nothing uses yet.
            if unsafe { libc::mmap(at, stride, usage, kind, file.as_raw_fd(), 0) } != at {
                return Err(failed(std::io::Error::last_os_error()));
            }
        }
        let _entered = device.enter_relaxed()?;
        // SAFETY: the range stays mapped until it is unregistered, on drop.
        unsafe {
            (cuda().cuMemHostRegister)(memory.as_mut_ptr(), memory.len(), PORTABLE_AND_MAPPED)
        }
        .or("pin shared host memory")?;
        let mut mapping = Self { memory, address: 0, device: device.clone() };
        let start = mapping.memory.as_mut_ptr();
        // SAFETY: the driver only stores the address.
        unsafe { (cuda().cuMemHostGetDevicePointer)(&mut mapping.address, start, 0) }
            .or("reach shared host memory")?;
        Ok(mapping)
    }

    /// Where kernels see it.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        // SAFETY: the range was registered when it was mapped.
        unsafe { (cuda().cuMemHostUnregister)(self.memory.as_mut_ptr()) };
    }
}
