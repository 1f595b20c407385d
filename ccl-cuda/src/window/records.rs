//! What kernels that were compiled against NCCL's device API read of a window, in device memory.

use std::collections::hash_map::Entry as Known;
use std::collections::{HashMap, VecDeque};
use std::mem::offset_of;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ccl_core::Result;

use super::FlatLayout;
use crate::driver::{Device, MallocMemory, Stream};

/// What an `ncclWindow_t` points to. Each release from 2.28 on has a prefix of it, as far as the
/// fields for direct access go.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    on_host: u64,
    base: u64,
    team_rank: u32,
    rank: u32,
    stride: u32,
    multimem_and_gin_offsets: [u32; 2],
    flags: u32,
    gin: [u64; 5],
    segments: u32,
    fabric_rank: u32,
    endpoint: u32,
    unused: u32,
    /// For each rank of the job, how far its part is from `base`, in units of 4 GiB.
    distances: u64,
    /// Later releases may read more.
    padding: [u64; 3],
}

const NO_ENDPOINT: u32 = u32::MAX;
const NO_DISTANCE: i32 = i32::MIN;
const WINDOWS_IN_A_PAGE: usize = 32;

/// It starts with a node of the list in which `ncclFindWindow` looks a pointer up.
#[repr(C)]
struct Page {
    /// Each window's start, length and record.
    entries: [[u64; 3]; WINDOWS_IN_A_PAGE],
    next: u64,
    records: [Record; WINDOWS_IN_A_PAGE],
}

/// Nothing is freed before the communicator is, since a free waits for all of the GPU's kernels.
pub struct Records {
    device: Device,
    pages: Vec<MallocMemory>,
    /// The oldest is used first, so that a stale handle stays invalid for long.
    free: VecDeque<usize>,
    /// By stride.
    distances: HashMap<u32, MallocMemory>,
    rank: usize,
    ranks: usize,
    team: Range<usize>,
}

impl Records {
    pub fn new(device: &Device, rank: usize, ranks: usize, team: Range<usize>) -> Self {
        let (pages, free, distances) = Default::default();
        Self { device: device.clone(), pages, free, distances, rank, ranks, team }
    }

    pub fn bytes(&self) -> usize {
        self.pages.len() * size_of::<Page>() + self.distances.len() * self.ranks * size_of::<i32>()
    }

    /// The head of the list of windows.
    pub fn table(&self) -> u64 {
        self.pages.first().map_or(0, MallocMemory::address)
    }

    fn at<T>(&self, index: usize, array: usize) -> u64 {
        let within = array + index % WINDOWS_IN_A_PAGE * size_of::<T>();
        self.pages[index / WINDOWS_IN_A_PAGE].address() + within as u64
    }

    pub fn address(&self, index: usize) -> u64 {
        self.at::<Record>(index, offset_of!(Page, records))
    }

    /// The index of an unused record.
    pub fn take(&mut self) -> Result<usize> {
        if let Some(index) = self.free.pop_front() {
            return Ok(index);
        }
        let page = MallocMemory::new(&self.device, size_of::<Page>())?;
        store(&self.device, page.address(), &[0_u8; size_of::<Page>()])?;
        if let Some(last) = self.pages.last() {
            store(&self.device, last.address() + offset_of!(Page, next) as u64, &[page.address()])?;
        }
        let first = self.pages.len() * WINDOWS_IN_A_PAGE;
        self.pages.push(page);
        self.free.extend(first + 1..first + WINDOWS_IN_A_PAGE);
        Ok(first)
    }

    pub fn fill(
        &mut self,
        index: usize,
        own: &Range<u64>,
        flags: u32,
        at: FlatLayout,
    ) -> Result<()> {
        let record = Record {
            base: at.base,
            team_rank: (self.rank - self.team.start) as u32,
            rank: self.rank as u32,
            stride: at.stride,
            flags,
            segments: 1,
            endpoint: NO_ENDPOINT,
            distances: self.distances(at.stride)?,
            ..Zeroable::zeroed()
        };
        store(&self.device, self.address(index), &[record])?;
        self.set_entry(index, [own.start, own.end - own.start, self.address(index)])
    }

    pub fn give_back(&mut self, index: usize) -> Result<()> {
        self.free.push_back(index);
        self.set_entry(index, [0; 3])
    }

    fn set_entry(&self, index: usize, entry: [u64; 3]) -> Result<()> {
        store(&self.device, self.at::<[u64; 3]>(index, offset_of!(Page, entries)), &entry)
    }

    fn distances(&mut self, stride: u32) -> Result<u64> {
        let unknown = match self.distances.entry(stride) {
            Known::Occupied(known) => return Ok(known.get().address()),
            Known::Vacant(unknown) => unknown,
        };
        let mut distances = vec![NO_DISTANCE; self.ranks];
        for (index, distance) in distances[self.team.clone()].iter_mut().enumerate() {
            *distance = index as i32 * stride as i32;
        }
        let memory = MallocMemory::new(&self.device, size_of_val(&distances[..]))?;
        store(&self.device, memory.address(), &distances)?;
        Ok(unknown.insert(memory).address())
    }
}

/// `target` is in memory of [`Records`], with room for `values`.
fn store<T: Pod>(device: &Device, target: u64, values: &[T]) -> Result<()> {
    // SAFETY: the target is ours, and only kernels that are launched later need the new values.
    unsafe { Stream::new(device)?.copy(target, values.as_ptr() as u64, size_of_val(values)) }
}

const _: () = assert!(offset_of!(Record, segments) == 80 && offset_of!(Record, distances) == 96);
