//! All that follows from a call alone, whatever its buffers. It is worked out once and kept.

use alloc::rc::Rc;
use alloc::vec::Vec;

use super::fast_path;
use super::program::{Instruction, Program};
use crate::planning::schedule::Layout;
use crate::reduce::Reducer;
use crate::transport::fast_path::FastPath;
use crate::types::{Call, Needs, Side, Signature};

/// An output of this many bytes would only push everything else out of the cache.
const STREAMING_BYTES: usize = 8 << 20;
/// Bytes in flight keep a network busy. In shared memory they only push others out of the cache.
const NETWORK_HEAD_START: usize = 16 << 20;
/// Bounds the work of one poll.
const MOST_ROUNDS_AHEAD: usize = 16;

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
    pub needs: Needs,
    pub signature: Signature,
    pub reducer: Reducer,
    pub program: Rc<Program>,
    /// The queue that the call waits in.
    pub queue: usize,
    pub chunk_bytes: usize,
    pub rounds: usize,
    /// How many rounds a [head](super::program::Part) may have run that its tail has not.
    pub head_start: usize,
    /// Each instruction's chunk in round 0, which is all that a small call has.
    pub first_chunks: Vec<Chunk>,
    pub fast_path: Option<FastPath>,
}

impl CachedPlan {
    /// `call` has been checked, and `chunk_bytes` suits its [`Layout`].
    pub fn new(
        call: &Call,
        needs: Needs,
        reducer: Reducer,
        program: Rc<Program>,
        queue: usize,
        chunk_bytes: usize,
    ) -> Self {
        let ahead = if program.has_network { NETWORK_HEAD_START } else { 0 };
        let head_start = (ahead / (chunk_bytes * program.stripes)).clamp(1, MOST_ROUNDS_AHEAD);
        let mut plan = Self {
            call: call.clone(),
            needs,
            signature: Signature::new(call, 0),
            reducer,
            rounds: Layout::new(call, program.parts, chunk_bytes).rounds(),
            head_start,
            program,
            queue,
            chunk_bytes,
            first_chunks: Vec::new(),
            fast_path: None,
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
        self.needs.bytes(Side::Output) >= STREAMING_BYTES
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
