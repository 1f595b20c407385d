//! Anonymous memory that can be passed by descriptor, and cross-memory attach (CMA).

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

/// `len` zero bytes that cannot shrink. Pages cost nothing until they are touched.
pub fn sealed_file(len: usize) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create("ccl", flags)?);
    file.set_len(len as u64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

/// Gives `None` if a peer could still shrink its `memory`, which would turn our next access into
/// SIGBUS.
pub fn if_sealed(memory: OwnedFd) -> Option<File> {
    let seals = fcntl(&memory, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
    seals.ok()?.contains(SealFlag::F_SEAL_SHRINK).then(|| memory.into())
}

/// Makes and maps a [`sealed_file`].
pub fn create(len: usize) -> io::Result<(MmapRaw, OwnedFd)> {
    let file = sealed_file(len)?;
    Ok((MmapOptions::new().len(len).map_raw(&file)?, file.into()))
}

/// Maps all of a peer's memory, [`if_sealed`].
pub fn import(memory: OwnedFd) -> io::Result<Option<MmapRaw>> {
    if_sealed(memory).map(|file| MmapRaw::map_raw(&file)).transpose()
}

pub fn page_size() -> usize {
    // SAFETY: it takes no pointer, and Linux always knows this value.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A descriptor for the same memory through which it cannot be written.
pub fn read_only(memory: &OwnedFd) -> io::Result<OwnedFd> {
    File::open(format!("/proc/self/fd/{}", memory.as_raw_fd())).map(OwnedFd::from)
}

/// Copies `len` bytes at `address` in process `pid` to `target`. Returns whether all arrived.
///
/// # Safety
///
/// `target` is valid for `len` bytes of writes.
pub unsafe fn read_process(pid: i32, address: u64, target: *mut u8, len: usize) -> bool {
    let local = libc::iovec { iov_base: target.cast(), iov_len: len };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: len };
    // SAFETY: the kernel checks the remote range, and the caller vouches for the local one.
    unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) == len as isize }
}
