//! The benchmark's back end for GPU memory.

use std::ops::Range;
use std::thread;

use ccl::gpu::cust::context::CurrentContext;
use ccl::gpu::cust::error::CudaError;
use ccl::gpu::cust::memory::{
    CopyDestination, DeviceBuffer, DevicePointer, DeviceSlice, LockedBuffer,
};
use ccl::gpu::{self, AsStream, Device, DeviceMemory, GpuBuffer, GpuCommunicator, Stream};
use ccl::{Builder, Error, ErrorKind, Result};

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
        let device = self.ranks[local].device.clone();
        let _current = device.enter()?;
        let owner: Box<dyn DeviceMemory<u8>> = match self.memory {
            Memory::Plain => {
                // SAFETY: the benchmark fills what it reads, and any byte is a valid `u8`.
                Box::new(unsafe { DeviceBuffer::uninitialized(bytes) }.map_err(failed)?)
            }
            Memory::Ccl => Box::new(GpuBuffer::<u8>::zeroed(&device, bytes)?),
        };
        let read_back = LockedBuffer::new(&0, bytes.min(MAX_READ_BYTES)).map_err(failed)?;
        Ok(Box::new(GpuMemory { owner, read_back, device: device.clone() }))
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

    /// The driver gives only the whole card's figure, which other processes count towards.
    fn working_memory(&self, _buffer_bytes: usize) -> Option<(u64, &'static str)> {
        None
    }
}

struct GpuMemory {
    owner: Box<dyn DeviceMemory<u8>>,
    /// Pinned, as copies to it are several times faster.
    read_back: LockedBuffer<u8>,
    device: Device,
}

impl GpuMemory {
    fn slice(&self, range: Range<usize>) -> DeviceSlice<u8> {
        let (start, len) = self.owner.as_raw();
        assert!(range.end <= len);
        let start = DevicePointer::from_raw((start.addr() + range.start) as u64);
        // SAFETY: the range lies within memory that `self` keeps alive.
        unsafe { DeviceSlice::from_raw_parts(start, range.len()) }
    }
}

impl Buffer for GpuMemory {
    fn address(&self) -> *mut u8 {
        self.owner.as_raw().0
    }

    /// Copies one period from the host, and then doubles it on the device.
    fn fill(&mut self, Range { start, end }: Range<usize>, period: &[u8]) -> Result<()> {
        let _current = self.device.enter()?;
        let mut filled = start + period.len();
        self.slice(start..filled).copy_from(period).map_err(failed)?;
        while filled < end {
            let bytes = (filled - start).min(end - filled);
            let source = self.slice(start..start + bytes);
            self.slice(filled..filled + bytes).copy_from(&source).map_err(failed)?;
            filled += bytes;
        }
        CurrentContext::synchronize().map_err(failed)
    }

    fn read(&mut self, range: Range<usize>) -> Result<&[u8]> {
        let _current = self.device.enter()?;
        let (source, len) = (self.slice(range.clone()), range.len());
        source.copy_to(&mut self.read_back[..len]).map_err(failed)?;
        Ok(&self.read_back[..len])
    }
}

fn failed(error: CudaError) -> Error {
    let remedy = if error == CudaError::OutOfMemory { "lower -e" } else { "run `ccl doctor`" };
    Error::new(ErrorKind::Device, format_args!("the GPU driver reports: {error}"), remedy)
}
