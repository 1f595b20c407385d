//! The benchmark's back end for host memory.

use std::ops::{DerefMut, Range};
use std::{fs, io};

use ccl::{Builder, Communicator, Error, ErrorKind, Result};

use super::args::Memory;
use super::backend::{Backend, Buffer, Group};

const PAGE_BYTES: usize = 4096;

struct Host {
    comm: Communicator,
    memory: Memory,
}

pub fn open(builder: Builder, memory: Memory) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Host { comm: builder.build()?, memory }))
}

impl Backend for Host {
    fn size(&self) -> usize {
        self.comm.size()
    }

    fn ranks(&self) -> Range<usize> {
        self.comm.rank()..self.comm.rank() + 1
    }

    fn transport_to(&self, peer: usize) -> Option<String> {
        self.comm.transport_to(peer).map(Into::into)
    }

    fn allocate(&self, _local: usize, bytes: usize) -> Result<Box<dyn Buffer>> {
        match self.memory {
            Memory::Plain => on_heap(bytes),
            Memory::Ccl => Ok(HostMemory::boxed(self.comm.allocate::<u8>(bytes)?, 0)),
        }
    }

    unsafe fn run(&self, groups: &[Group], repeats: u64) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        (0..repeats).try_for_each(|_| unsafe { self.comm.run_raw(&groups[0]) })
    }

    fn working_memory(&self, buffer_bytes: usize) -> Option<(u64, &'static str)> {
        // Peers' buffers from ccl's allocator are mapped here too, and would count as ours.
        let peak = (self.memory == Memory::Plain).then(|| kibibytes("self/status", "VmHWM"))??;
        let counted = "resident, with the program and the pages shared with peers";
        Some(((peak << 10).checked_sub(buffer_bytes as u64)?, counted))
    }
}

fn kibibytes(file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{file}")).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok()
}

/// Rejects buffers that would trigger the kernel's out-of-memory killer.
pub fn check_fits(ranks: usize, size: usize) -> Result<()> {
    let needed = 2 * ranks as u128 * size as u128;
    match kibibytes("meminfo", "MemAvailable") {
        Some(available) if needed >> 10 > available.into() => Err(Error::invalid(
            format_args!(
                "the buffers need {} MiB, and {} MiB are free",
                needed >> 20,
                available >> 10
            ),
            "lower -e",
        )),
        _ => Ok(()),
    }
}

/// Ordinary memory that starts on a page, with every page touched.
pub fn on_heap(bytes: usize) -> Result<Box<dyn Buffer>> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(bytes + PAGE_BYTES).map_err(|_| {
        let problem = format!("cannot allocate {bytes} bytes: {}", io::ErrorKind::OutOfMemory);
        Error::new(ErrorKind::System, problem, "lower -e")
    })?;
    // `resize` would write byte by byte in a build without optimisation.
    while memory.len() < bytes + PAGE_BYTES {
        memory.extend_from_slice(
            &[1; PAGE_BYTES][..PAGE_BYTES.min(bytes + PAGE_BYTES - memory.len())],
        );
    }
    let start = memory.as_ptr().align_offset(PAGE_BYTES);
    Ok(HostMemory::boxed(memory, start))
}

/// Calls keep the address, so all other access goes through it too.
struct HostMemory<M> {
    _owner: M,
    bytes: *mut [u8],
}

impl<M: DerefMut<Target = [u8]> + 'static> HostMemory<M> {
    /// `owner` must keep its bytes in place when it moves.
    fn boxed(mut owner: M, start: usize) -> Box<dyn Buffer> {
        Box::new(Self { bytes: &raw mut owner[start..], _owner: owner })
    }

    fn slice(&mut self) -> &mut [u8] {
        // SAFETY: `_owner` keeps the bytes alive, and no call is running, as calls block.
        unsafe { &mut *self.bytes }
    }
}

impl<M: DerefMut<Target = [u8]> + 'static> Buffer for HostMemory<M> {
    fn address(&self) -> *mut u8 {
        self.bytes.cast()
    }

    fn fill(&mut self, range: Range<usize>, period: &[u8]) -> Result<()> {
        for part in self.slice()[range].chunks_mut(period.len()) {
            part.copy_from_slice(&period[..part.len()]);
        }
        Ok(())
    }

    fn read(&mut self, range: Range<usize>) -> Result<&[u8]> {
        Ok(&self.slice()[range])
    }
}
