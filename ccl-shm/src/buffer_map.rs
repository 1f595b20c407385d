//! Mappings of shared buffers, on huge pages where the system has them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::errno::Errno;
use nix::libc;
use nix::sys::sysinfo::sysinfo;

use crate::memory;

const HUGE_PAGE: usize = 2 << 20;
/// Each `MADV_COLLAPSE` interrupts other cores, so one call should cover many pages.
const COLLAPSED_AT_ONCE: usize = 16 * HUGE_PAGE;
/// From Linux 6.1. The libc crate has it for glibc alone.
const MADV_COLLAPSE: libc::c_int = 25;

/// The mapping of one buffer. A large one is aligned to a huge page, or the kernel would map it
/// with small pages.
pub struct BufferMap {
    /// Reserves the address range. The padding outside the buffer is never accessed.
    whole: MmapRaw,
    offset: usize,
    len: usize,
}

impl BufferMap {
    /// Makes and maps `len` zero bytes.
    pub fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memory::sealed_file(len)?;
        let map = Self::map(&file, len, libc::PROT_READ | libc::PROT_WRITE)?;
        map.request_huge_pages();
        Ok((map, file.into()))
    }

    /// Maps a peer's buffer read-only. `None` if it is not sealed against shrinking, or `mmap`
    /// fails.
    pub fn import(memory: OwnedFd) -> Option<Self> {
        let file = memory::if_sealed(memory)?;
        let len = file.metadata().ok()?.len().try_into().ok()?;
        Self::map(&file, len, libc::PROT_READ).ok()
    }

    fn map(file: &File, len: usize, protection: libc::c_int) -> io::Result<Self> {
        let slack = if len < HUGE_PAGE { 0 } else { HUGE_PAGE };
        let whole = MmapOptions::new().len(len.saturating_add(slack)).map_raw_read_only(file)?;
        let offset = whole.as_ptr().addr().wrapping_neg() % slack.max(1);
        let map = Self { whole, offset, len };
        let (at, kind) = (map.start().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces a part of the mapping above, which nothing uses yet.
        if unsafe { libc::mmap(at, len, protection, kind, file.as_raw_fd(), 0) } != at {
            return Err(io::Error::last_os_error());
        }
        Ok(map)
    }

    /// Most systems ignore `MADV_HUGEPAGE` for shared memory, but honour `MADV_COLLAPSE`.
    fn request_huge_pages(&self) {
        let _ = self.whole.advise_range(Advice::HugePage, self.offset, self.len);
        // Collapsing commits the memory at once, and a mistaken length must not exhaust the
        // machine.
        if !sysinfo().is_ok_and(|machine| self.len as u64 <= machine.ram_total() / 2) {
            return;
        }
        let end = self.len / HUGE_PAGE * HUGE_PAGE;
        for done in (0..end).step_by(COLLAPSED_AT_ONCE) {
            let (at, len) = (self.start().wrapping_add(done), COLLAPSED_AT_ONCE.min(end - done));
            // SAFETY: the range is in the buffer, and neither step changes its bytes.
            let outcome = unsafe {
                // The kernel skips a huge page in which no small page has been faulted in.
                (0..len).step_by(HUGE_PAGE).for_each(|page| _ = at.add(page).read_volatile());
                libc::madvise(at.cast(), len, MADV_COLLAPSE)
            };
            if let Err(errno) = Errno::result(outcome) {
                log::debug!("a buffer lacks huge pages after {done} bytes: {errno}");
                if errno != Errno::EAGAIN {
                    return;
                }
            }
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.whole.as_mut_ptr().wrapping_add(self.offset)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Frees the pages, even while peers have them mapped.
    ///
    /// # Safety
    ///
    /// Nothing borrows the bytes, which become zeros.
    pub unsafe fn discard(&self) {
        // SAFETY: passed on from the caller.
        let _ = unsafe {
            self.whole.unchecked_advise_range(UncheckedAdvice::Remove, self.offset, self.len)
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::slice;

    use super::*;

    fn bytes_committed(file: &File) -> u64 {
        file.metadata().unwrap().blocks() * 512
    }

    #[test]
    fn a_peer_sees_every_byte_until_the_pages_are_freed() {
        for len in [1, HUGE_PAGE - 1, HUGE_PAGE, 2 * HUGE_PAGE + 4097] {
            let (ours, memory) = BufferMap::create(len).unwrap();
            let theirs = BufferMap::import(memory::read_only(&memory).unwrap()).unwrap();
            assert_eq!(theirs.len(), len);
            for map in [&ours, &theirs] {
                assert!(len < HUGE_PAGE || map.start().addr().is_multiple_of(HUGE_PAGE));
            }
            let pattern: Vec<_> = (0..len).map(|at| (at % 251) as u8 + 1).collect();
            // SAFETY: both hold `len` bytes, and no slice outlives a change to them.
            unsafe {
                assert!(slice::from_raw_parts(theirs.start(), len) == vec![0; len]);
                ours.start().copy_from_nonoverlapping(pattern.as_ptr(), len);
                assert!(slice::from_raw_parts(theirs.start(), len) == pattern);
                ours.discard();
                assert!(slice::from_raw_parts(theirs.start(), len) == vec![0; len]);
            }
        }
    }

    #[test]
    #[ignore = "needs Linux 6.1 and free huge pages of 2 MiB"]
    fn a_long_buffer_has_huge_pages_here_and_at_its_peer() {
        let len = COLLAPSED_AT_ONCE + HUGE_PAGE;
        let (ours, memory) = BufferMap::create(len).unwrap();
        let theirs = BufferMap::import(memory::read_only(&memory).unwrap()).unwrap();
        for map in [ours, theirs] {
            // SAFETY: the map holds `len` bytes.
            assert!(unsafe { slice::from_raw_parts(map.start(), len) } == vec![0; len]);
            let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
            let (_, entry) = maps.split_once(&format!("\n{:x}-", map.start().addr())).unwrap();
            let huge = entry.lines().find_map(|line| line.strip_prefix("ShmemPmdMapped:"));
            assert_eq!(huge.unwrap().trim(), format!("{} kB", len >> 10));
        }
    }

    #[test]
    fn a_buffer_as_large_as_the_machine_takes_no_memory_yet() {
        let (_map, memory) = BufferMap::create(sysinfo().unwrap().ram_total() as usize).unwrap();
        assert_eq!(bytes_committed(&memory.into()), 0);
    }

    #[test]
    fn a_peers_buffer_that_is_empty_or_too_long_is_not_mapped() {
        for len in [0, 1 << 62] {
            assert!(BufferMap::import(memory::sealed_file(len).unwrap().into()).is_none());
        }
    }
}
