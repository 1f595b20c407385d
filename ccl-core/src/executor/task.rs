//! One call in flight: where each of its lanes has got to.

use smallvec::SmallVec;

use super::library::Recipe;
use super::program::Program;
use super::step::{Chunk, Frame, Workspace};
use crate::reduce::Reducer;
use crate::router::Router;
use crate::schedule::Layout;
use crate::{Call, Collective, RawBuffers, Result, Side, Signature};

/// An output of this many bytes would only push everything else out of the cache.
const STREAMING_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
struct Cursor {
    round: usize,
    instruction: usize,
    /// Kept while the instruction waits, to make each retry cheap.
    chunk: Option<Chunk>,
}

pub(super) struct Task {
    pub group: u64,
    pub recipe: Recipe,
    pub signature: Signature,
    /// Its number in the journal.
    pub record: u64,
    call: Call,
    buffers: RawBuffers,
    reducer: Reducer,
    input_is_stable: bool,
    streaming: bool,
    rounds: usize,
    cursors: SmallVec<[Cursor; 2]>,
    /// How many of the program's outgoing links are flushed.
    flushed: usize,
}

/// Who makes a call, and where it stands among that rank's calls.
pub(super) struct Origin {
    pub rank: usize,
    pub ranks: usize,
    pub group: u64,
    pub sequence: u32,
}

impl Task {
    #[inline]
    pub fn new(
        (call, buffers): &(Call, RawBuffers),
        origin: Origin,
        recipe: Recipe,
        program: &Program,
    ) -> Self {
        let Origin { rank, ranks, group, sequence } = origin;
        let in_place = buffers.overlap(call, rank, ranks);
        let overwrites_input = call.collective.reduces() || call.collective == Collective::AllToAll;
        let output_bytes = call.len(Side::Output, rank, ranks) * call.data_type.size();
        let start = |round| Cursor { round, instruction: 0, chunk: None };
        Self {
            group,
            recipe,
            signature: Signature::new(call, sequence),
            record: 0,
            call: call.clone(),
            buffers: *buffers,
            reducer: Reducer::new(call.data_type, call.op, ranks),
            input_is_stable: !(in_place && overwrites_input),
            streaming: output_bytes >= STREAMING_BYTES && !(in_place && overwrites_input),
            rounds: Layout::new(call, program.parts, recipe.chunk_bytes).rounds(),
            cursors: program.lanes.iter().map(|lane| start(lane.first_round)).collect(),
            flushed: 0,
        }
    }

    /// Runs each lane up to its next wait or the end of its round, so that lanes take turns.
    /// Sets `moved` if anything happened, and returns whether the call is complete.
    ///
    /// # Safety
    ///
    /// The call's buffers are valid, and `program` is the one that the task was made with.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        program: &Program,
        router: &mut Router,
        workspace: &mut Workspace,
        moved: &mut bool,
    ) -> Result<bool> {
        let chunk_bytes = self.recipe.chunk_bytes;
        let frame = Frame {
            call: &self.call,
            layout: Layout::new(&self.call, program.parts, chunk_bytes),
            parts: program.parts,
            blocks: program.blocks,
            chunk_bytes,
            buffers: self.buffers,
            scratch: workspace.scratch(program.scratch_slots * chunk_bytes),
            signature: self.signature,
            reducer: &self.reducer,
            input_is_stable: self.input_is_stable,
            streaming: self.streaming,
        };
        let mut running = false;
        for (cursor, lane) in self.cursors.iter_mut().zip(&program.lanes) {
            while cursor.round < self.rounds {
                let instruction = &lane.instructions[cursor.instruction];
                let chunk =
                    cursor.chunk.get_or_insert_with(|| frame.chunk(instruction, cursor.round));
                // SAFETY: the caller vouches for the buffers, and the scratch was sized above.
                if !unsafe { frame.run(instruction, chunk, router, workspace)? } {
                    break;
                }
                *moved = true;
                cursor.chunk = None;
                cursor.instruction += 1;
                if cursor.instruction == lane.instructions.len() {
                    cursor.instruction = 0;
                    cursor.round += program.stripes;
                    break;
                }
            }
            running |= cursor.round < self.rounds;
        }
        if running {
            return Ok(false);
        }
        for link in &program.outgoing[self.flushed..] {
            if !router.transport(*link).flush(link.id)? {
                return Ok(false);
            }
            self.flushed += 1;
        }
        *moved = true;
        Ok(true)
    }
}
