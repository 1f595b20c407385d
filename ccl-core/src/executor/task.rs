//! One call in flight: where each of its lanes has got to.

use alloc::rc::Rc;
use core::ptr;

use smallvec::SmallVec;

use super::program::Part;
use super::recipe::{Chunk, Recipe};
use super::script::Performance;
use super::step::{Frame, Workspace};
use crate::router::Router;
use crate::{RawBuffers, Result, Signature};

#[derive(Clone, Copy)]
struct Cursor {
    round: usize,
    /// Among all of the program's.
    instruction: usize,
}

pub(super) struct Task {
    pub group: u64,
    /// Its number in the journal.
    pub record: u64,
    /// How much of its script is done, if it has one.
    pub acted: usize,
    frame: Frame,
    cursors: SmallVec<[Cursor; 2]>,
    /// How many of the program's outgoing links are flushed.
    flushed: usize,
}

impl Task {
    /// `buffers` have been checked.
    #[inline]
    pub fn new(recipe: Rc<Recipe>, buffers: RawBuffers, group: u64, signature: Signature) -> Self {
        let overwrites_input = recipe.overwrites_input(buffers);
        let mut cursors = SmallVec::new();
        for lane in &recipe.program.lanes {
            cursors.push(Cursor { round: lane.first_round, instruction: lane.instructions.start });
        }
        let frame = Frame {
            buffers,
            scratch: ptr::null_mut(),
            signature,
            input_is_stable: !overwrites_input,
            streaming: recipe.has_long_output() && !overwrites_input,
            recipe,
        };
        Self { group, record: 0, acted: 0, frame, cursors, flushed: 0 }
    }

    #[inline]
    pub fn signature(&self) -> Signature {
        self.frame.signature
    }

    /// Runs each lane up to its next wait or the end of its round, so that lanes take turns. A head
    /// goes on until it is far enough ahead.
    /// Sets `moved` if anything happened, and returns whether the call is complete.
    ///
    /// # Safety
    ///
    /// The call's buffers are valid, and no other collective has started and not ended.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        router: &mut Router,
        workspace: &mut Workspace,
        moved: &mut bool,
    ) -> Result<bool> {
        self.frame.scratch = workspace.scratch(self.frame.recipe.scratch_bytes());
        let (frame, recipe) = (&self.frame, &*self.frame.recipe);
        if let Some(script) = &recipe.script {
            let (&Frame { buffers, scratch, signature, .. }, acted) = (frame, self.acted);
            let mut performance =
                Performance { recipe, script, buffers, scratch, signature, acted };
            // SAFETY: the caller vouches for the buffers, and the scratch was sized above.
            let is_complete = unsafe { performance.resume(router, 0)? };
            self.acted = performance.acted;
            *moved |= is_complete || self.acted > acted;
            return Ok(is_complete);
        }
        let program = &*recipe.program;
        let mut running = false;
        for (index, lane) in program.lanes.iter().enumerate() {
            let end = match lane.part {
                Part::Whole => self.cursors[index].round + 1,
                Part::Head => self.cursors[index + 1].round + recipe.head_start * program.stripes,
                Part::Tail => self.cursors[index - 1].round.min(self.cursors[index].round + 1),
            };
            let cursor = &mut self.cursors[index];
            while cursor.round < end.min(recipe.rounds) {
                let instruction = &program.instructions[cursor.instruction];
                let chunk: &Chunk = match cursor.round {
                    0 => &recipe.first_chunks[cursor.instruction],
                    round => &recipe.chunk(instruction, round),
                };
                // SAFETY: the caller vouches for the buffers, and the scratch was sized above.
                if !unsafe { frame.run(instruction, chunk, router, workspace)? } {
                    break;
                }
                *moved = true;
                cursor.instruction += 1;
                if cursor.instruction == lane.instructions.end {
                    cursor.instruction = lane.instructions.start;
                    cursor.round += program.stripes;
                }
            }
            running |= cursor.round < recipe.rounds;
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
