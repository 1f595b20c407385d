//! A rank's private device memory: its state, statistics, queue counters, uploaded program and scratch.

use std::mem::offset_of;

use bytemuck::Zeroable;
use ccl_core::Result;

use crate::driver::{Device, MallocMemory, Stream};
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

pub struct Workspace {
    memory: MallocMemory,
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
        let memory = MallocMemory::new(device, Self::BYTES.max(waits + waits_bytes))?;
        let workspace = Self { memory, waits };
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
        self.memory.address() + offset as u64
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
