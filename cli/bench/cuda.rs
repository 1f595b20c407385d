//! The benchmark's back end for GPU memory.

use std::any::Any;
use std::ops::Range;
use std::{slice, thread};

use ccl::gpu::{self, AsStream, Device, GpuBuffer, GpuCommunicator, Stream};
use ccl::{Builder, Error, Result};
use ccl_cuda::{MallocMemory, PinnedMemory};

use super::args::Memory;
use super::backend::{Backend, Buffer, Group, MAX_READ_BYTES};

struct Rank {
    comm: GpuCommunicator,
    device: Device,
    stream: Stream,
}

struct Cuda {
    ranks: Vec<Rank>,
    memory: Memory,
}

/// The ranks of a host take its GPUs in turn.
pub fn open(builder: Builder, memory: Memory, count: usize) -> Result<Box<dyn Backend>> {
    let (devices, first) = (gpu::device_count()?, Builder::local_rank().unwrap_or(0) * count);
    let builders = if count == 1 { vec![builder] } else { builder.divide(count)? };
    let build = |index: usize, builder: Builder| {
        let device = Device::new((first + index) % devices)?;
        Ok(Rank { stream: Stream::new(&device)?, comm: builder.build_gpu(&device)?, device })
    };
    let ranks = thread::scope(|scope| {
        let start = |(index, builder)| scope.spawn(move || build(index, builder));
        let threads: Vec<_> = builders.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect::<Result<_>>()
    })?;
    Ok(Box::new(Cuda { ranks, memory }))
}

impl Backend for Cuda {
    fn size(&self) -> usize {
        self.ranks[0].comm.size()
    }

    fn ranks(&self) -> Range<usize> {
        let first = self.ranks[0].comm.rank();
        first..first + self.ranks.len()
    }

    fn transport_to(&self, peer: usize) -> Option<String> {
        self.ranks[0].comm.transport_to(peer).map(Into::into)
    }

    fn allocate(&self, local: usize, bytes: usize) -> Result<Box<dyn Buffer>> {
        let device = &self.ranks[local].device;
        let allocate = || {
            let (start, owner): (_, Box<dyn Any>) = match self.memory {
                Memory::Plain => {
                    let memory = MallocMemory::new(device, bytes.max(1))?;
                    (memory.address(), Box::new(memory))
                }
                Memory::Ccl => {
                    let buffer = GpuBuffer::<u8>::zeroed(device, bytes)?;
                    (buffer.as_ptr() as u64, Box::new(buffer))
                }
            };
            let read_back = PinnedMemory::new(device, bytes.clamp(1, MAX_READ_BYTES))?;
            Ok(GpuMemory { _owner: owner, start, bytes, read_back, stream: Stream::new(device)? })
        };
        let lower = |error: Error| Error::new(error.kind(), error.problem(), "lower -e");
        Ok(Box::new(allocate().map_err(lower)?))
    }

    unsafe fn run(&self, groups: &[Group], repeats: u64) -> Result<()> {
        let all = || self.ranks.iter().zip(groups);
        all().try_for_each(|(rank, group)| rank.comm.prepare_raw(group))?;
        for _ in 0..repeats {
            for (Rank { comm, stream, .. }, group) in all() {
                // SAFETY: the caller vouches for the buffers, and the work has ended on return.
                unsafe { comm.enqueue_raw(group, stream.as_raw()) }?;
            }
        }
        self.ranks.iter().try_for_each(|rank| rank.stream.synchronize().and(rank.comm.check()))
    }

    /// The driver gives only the whole GPU's figure, which other processes count towards.
    fn working_memory(&self, _buffer_bytes: usize) -> Option<(u64, &'static str)> {
        None
    }
}

struct GpuMemory {
    _owner: Box<dyn Any>,
    start: u64,
    bytes: usize,
    /// Pinned, as copies to it are several times faster.
    read_back: PinnedMemory,
    stream: Stream,
}

impl Buffer for GpuMemory {
    fn address(&self) -> *mut u8 {
        self.start as *mut u8
    }

    /// Copies one period from the host, and then doubles it on the device.
    fn fill(&mut self, range: Range<usize>, period: &[u8]) -> Result<()> {
        assert!(range.end <= self.bytes && period.len() <= range.len());
        let (start, mut filled) = (self.start + range.start as u64, period.len());
        // SAFETY: the range is in the buffer, which no call uses between runs.
        unsafe { ccl_cuda::copy(&self.stream, start, period.as_ptr() as u64, filled)? };
        while filled < range.len() {
            let bytes = filled.min(range.len() - filled);
            // SAFETY: likewise.
            unsafe { ccl_cuda::copy(&self.stream, start + filled as u64, start, bytes)? };
            filled += bytes;
        }
        Ok(())
    }

    fn read(&mut self, range: Range<usize>) -> Result<&[u8]> {
        assert!(range.end <= self.bytes && range.len() <= MAX_READ_BYTES);
        let (target, source) = (self.read_back.as_ptr(), self.start + range.start as u64);
        // SAFETY: both hold that many bytes, and the result borrows `self`.
        unsafe {
            ccl_cuda::copy(&self.stream, target as u64, source, range.len())?;
            Ok(slice::from_raw_parts(target, range.len()))
        }
    }
}
