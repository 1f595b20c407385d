//! Everything about a call that does not depend on its buffers, computed once and cached.

use alloc::rc::Rc;
use alloc::vec::Vec;

use super::fast_path;
use super::program::{Instruction, Program};
use super::timing::Sampler;
use crate::planning::schedule::Layout;
use crate::reduce::Reducer;
use crate::transport::fast_path::FastPath;
use crate::types::{BufferSpec, Call, Meter, Side, Signature};

/// Outputs from this size on are written with non-temporal stores, as they would flush the cache.
const STREAMING_BYTES: usize = 8 << 20;
/// Bytes sent ahead to keep a network busy. In shared memory they would only evict cached data.
const NETWORK_BYTES_AHEAD: usize = 16 << 20;
/// Bounds the work of one poll.
const MAX_ROUNDS_AHEAD: usize = 16;

/// Where one block's chunk is in the caller's buffers.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub input: usize,
    pub output: usize,
    pub len: usize,
}

/// What an instruction handles in one round.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub round: usize,
    pub first: Piece,
    /// The bytes in all blocks of the span, and so in each message.
    pub len: usize,
}

pub(super) struct CachedPlan {
    pub call: Call,
    pub buffer_spec: BufferSpec,
    pub signature: Signature,
    pub reducer: Reducer,
    pub program: Rc<Program>,
    /// The index of the communicator's queue for this call.
    pub queue: usize,
    pub chunk_bytes: usize,
    pub rounds: usize,
    /// How many rounds a [head](super::program::Part) may run ahead of its tail.
    pub rounds_ahead: usize,
    /// Each instruction's chunk in round 0, the only round of a small call.
    pub first_chunks: Vec<Chunk>,
    pub fast_path: Option<FastPath>,
    pub sampler: Sampler,
}

impl CachedPlan {
    /// `call` has been checked, and `chunk_bytes` suits its [`Layout`].
    pub fn new(
        call: &Call,
        buffer_spec: BufferSpec,
        reducer: Reducer,
        program: Rc<Program>,
        queue: usize,
        chunk_bytes: usize,
        meter: &Meter,
    ) -> Self {
        let bytes = buffer_spec.bytes(Side::Input).max(buffer_spec.bytes(Side::Output));
        let ahead = if program.has_network { NETWORK_BYTES_AHEAD } else { 0 };
        let rounds_ahead = (ahead / (chunk_bytes * program.stripes)).clamp(1, MAX_ROUNDS_AHEAD);
        let mut plan = Self {
            call: call.clone(),
            buffer_spec,
            signature: Signature::new(call, 0),
            reducer,
            rounds: Layout::new(call, program.parts, chunk_bytes).rounds(),
            rounds_ahead,
            program,
            queue,
            chunk_bytes,
            first_chunks: Vec::new(),
            fast_path: None,
            sampler: Sampler::new(meter.counter(call.collective, bytes as u64)),
        };
        let instructions = plan.program.instructions.iter();
        plan.first_chunks = instructions.map(|it| plan.chunk(it, 0)).collect();
        plan.fast_path = fast_path::compile(&plan);
        plan
    }

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.program.scratch_slots * self.chunk_bytes
    }

    #[inline]
    pub fn has_long_output(&self) -> bool {
        self.buffer_spec.bytes(Side::Output) >= STREAMING_BYTES
    }

    pub fn chunk(&self, instruction: &Instruction, round: usize) -> Chunk {
        let first = self.piece(instruction, 0, round);
        let rest = (1..instruction.span).map(|index| self.piece(instruction, index, round).len);
        Chunk { round, first, len: first.len + rest.sum::<usize>() }
    }

    pub fn piece(&self, instruction: &Instruction, index: u32, round: usize) -> Piece {
        let Program { parts, blocks, .. } = *self.program;
        let layout = Layout::new(&self.call, parts, self.chunk_bytes);
        let block = instruction.block + index;
        let block = if block >= blocks { block - blocks } else { block };
        let input = layout.chunk(Side::Input, block, round);
        let output = layout.chunk(Side::Output, block, round);
        let len = if instruction.side == Side::Input { input.len() } else { output.len() };
        Piece { input: input.start, output: output.start, len }
    }
}
