//! A rank's private device memory: its state, statistics, queue counters, uploaded program and scratch.

use std::mem::offset_of;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Zeroable;
use ccl_core::Result;

use crate::driver::{Device, MallocMemory, Mapping, PhysicalMemory, Stream};
use crate::kernel::abi;

/// How often this rank's kernels have used a peer's buffer directly, and not staged its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectAccess {
    /// Collectives in which ranks read each other's inputs.
    pub reads: u32,
    /// Those of them in which they wrote each other's outputs too.
    pub writes: u32,
    /// Receives that read the sender's buffer.
    pub receives: u32,
}

enum Memory {
    Mapped(Mapping),
    /// Where the driver cannot map memory. A suspension keeps it.
    Allocated(MallocMemory),
}

pub struct Workspace {
    memory: Mutex<Memory>,
    address: u64,
    bytes: usize,
    device: Device,
    /// Where the waits are.
    waits: usize,
}

impl Workspace {
    /// Enough for the longest group, and for rings of thousands of ranks.
    pub const PROGRAM_BYTES: usize = 4 << 20;
    /// What the planner keeps within.
    pub const SCRATCH_BYTES: usize = 4 << 20;

    const COUNTERS: usize = abi::QUEUES_OFFSET;
    const GAP: usize = abi::TRACE_OFFSET + size_of::<abi::TraceRecord>() * abi::TRACE_RECORDS;
    const PROGRAM: usize = Self::COUNTERS + size_of::<abi::QueueState>() * abi::QUEUE_ENDS;
    const SCRATCH: usize = Self::PROGRAM + Self::PROGRAM_BYTES;
    pub const BYTES: usize = Self::SCRATCH + Self::SCRATCH_BYTES;

    /// Stores `state` and `local_peers`, for a communicator of `ranks` ranks.
    pub fn new(
        device: &Device,
        stream: &Stream,
        state: abi::State,
        ranks: usize,
        local_peers: &[abi::LocalPeer],
    ) -> Result<Self> {
        let waits_bytes = ranks * size_of::<u64>();
        // Room at the end would take another page of 2 MiB.
        let waits = if Self::GAP + waits_bytes <= Self::COUNTERS { Self::GAP } else { Self::BYTES };
        let bytes = Self::BYTES.max(waits + waits_bytes);
        let map = || {
            let bytes = bytes.next_multiple_of(PhysicalMemory::granularity(device)?);
            let mut mapping = Mapping::reserve(device, bytes)?;
            mapping.append(&PhysicalMemory::private(device, bytes)?, bytes).map(|()| mapping)
        };
        let allocate = |_| MallocMemory::new(device, bytes).map(Memory::Allocated);
        let memory = map().map(Memory::Mapped).or_else(allocate)?;
        let (address, bytes) = match &memory {
            Memory::Mapped(mapping) => (mapping.address(), mapping.bytes()),
            Memory::Allocated(memory) => (memory.address(), bytes),
        };
        let workspace =
            Self { memory: memory.into(), address, bytes, device: device.clone(), waits };
        let state = abi::State { waits: workspace.waits(), ..state };
        let bytes = [bytemuck::bytes_of(&state), bytemuck::cast_slice(local_peers)].concat();
        // SAFETY: the memory is new, and no P2P domain has so many ranks as to reach the tallies.
        unsafe {
            stream.clear(workspace.at(0), Self::PROGRAM)?;
            stream.clear(workspace.waits(), waits_bytes)?;
            stream.copy(workspace.state(), bytes.as_ptr() as u64, bytes.len())?;
        }
        Ok(workspace)
    }

    fn at(&self, offset: usize) -> u64 {
        self.address + offset as u64
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn can_release(&self) -> bool {
        matches!(*self.memory(), Memory::Mapped(_))
    }

    /// Its start and length, if [`Workspace::release`] frees it.
    pub fn releasable_range(&self) -> Option<(u64, usize)> {
        self.can_release().then_some((self.address, self.bytes))
    }

    /// Frees the memory, and keeps its addresses.
    pub fn release(&self) {
        if let Memory::Mapped(mapping) = &mut *self.memory() {
            mapping.unmap();
        }
    }

    /// Undoes [`Workspace::release`], except for the contents.
    pub fn allocate(&self) -> Result<()> {
        let Memory::Mapped(mapping) = &mut *self.memory() else { return Ok(()) };
        mapping.append(&PhysicalMemory::private(&self.device, self.bytes)?, self.bytes)
    }

    /// The slots that have passed each of the first `queues` queues.
    pub fn queue_positions(&self, stream: &Stream, queues: usize) -> Result<Vec<u32>> {
        let mut states = vec![abi::QueueState::zeroed(); queues.min(abi::QUEUE_ENDS)];
        let (target, bytes) = (states.as_mut_ptr() as u64, size_of_val(&states[..]));
        // SAFETY: both hold that many, and any bits are one.
        unsafe { stream.copy(target, self.at(Self::COUNTERS), bytes)? };
        Ok(states.iter().map(|state| state.counters.slots).collect())
    }

    pub fn state(&self) -> u64 {
        self.at(0)
    }

    /// See [`abi::State::waits`].
    pub fn waits(&self) -> u64 {
        self.at(self.waits)
    }

    pub fn blocks_ended(&self) -> u64 {
        self.at(offset_of!(abi::State, blocks_ended))
    }

    pub fn direct_access(&self, stream: &Stream) -> Result<DirectAccess> {
        let mut state = abi::State::zeroed();
        // SAFETY: both are a `State`, and any bits are one.
        unsafe { stream.copy(&raw mut state as u64, self.state(), size_of_val(&state))? };
        let abi::State { direct_reads, direct_writes, direct_receives, .. } = state;
        Ok(DirectAccess { reads: direct_reads, writes: direct_writes, receives: direct_receives })
    }

    pub fn program(&self) -> u64 {
        self.at(Self::PROGRAM)
    }

    pub fn scratch(&self) -> u64 {
        self.at(Self::SCRATCH)
    }
}
