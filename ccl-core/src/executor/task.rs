//! One call in flight, and the progress of each of its lanes.

use alloc::rc::Rc;
use core::ptr;

use smallvec::SmallVec;

use super::cached_plan::{CachedPlan, Chunk};
use super::program::Part;
use super::step::{Frame, Workspace};
use super::timing::Started;
use crate::transport::fast_path::FastPathCursor;
use crate::transport::router::Router;
use crate::types::{Meter, RawBuffers, Result, Signature};

#[derive(Clone, Copy)]
struct Cursor {
    round: usize,
    /// An index into the program's instructions.
    instruction: usize,
}

/// It is kept within 128 bytes, which move without a call of `memcpy`.
pub(super) struct Task {
    pub group: u64,
    /// Its number in the journal.
    pub record: u64,
    /// Its progress on the fast path, if it has one.
    pub actions_done: u32,
    pub started: Started,
    frame: Frame,
    cursors: SmallVec<[Cursor; 2]>,
    /// How many of the program's outgoing links are flushed.
    flushed: u32,
}

impl Task {
    /// `buffers` have been checked.
    #[inline]
    pub fn new(
        plan: Rc<CachedPlan>,
        buffers: RawBuffers,
        group: u64,
        signature: Signature,
    ) -> Self {
        let overwrites_input = plan.buffer_spec.overwrites_input(buffers);
        let mut cursors = SmallVec::new();
        for lane in &plan.program.lanes {
            cursors.push(Cursor { round: lane.first_round, instruction: lane.instructions.start });
        }
        let frame = Frame {
            buffers,
            scratch: ptr::null_mut(),
            signature,
            input_is_stable: !overwrites_input,
            streaming: plan.has_long_output() && !overwrites_input,
            is_probed: false,
            plan,
        };
        Self { group, record: 0, actions_done: 0, started: 0, frame, cursors, flushed: 0 }
    }

    /// Marks a receive whose first message a probe has asked for.
    pub fn follow_probe(&mut self) {
        self.frame.is_probed = true;
    }

    #[inline]
    pub fn start_timing(&mut self, meter: &Meter) {
        self.started = self.frame.plan.sampler.start(meter);
    }

    #[inline]
    pub fn end_timing(&self, meter: &Meter) {
        if self.started != 0 {
            let CachedPlan { sampler, call, .. } = &*self.frame.plan;
            sampler.end(meter, self.started, call, self.signature());
        }
    }

    #[inline]
    pub fn signature(&self) -> Signature {
        self.frame.signature
    }

    /// Runs each lane until it must wait or its round ends, so that lanes take turns. A head runs
    /// up to `rounds_ahead` rounds past its tail. Sets `moved` on any progress, and returns whether
    /// the call is complete.
    ///
    /// # Safety
    ///
    /// The call's buffers are valid, and no other collective is in progress.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        router: &mut Router,
        workspace: &mut Workspace,
        moved: &mut bool,
    ) -> Result<bool> {
        self.frame.scratch = workspace.scratch(self.frame.plan.scratch_bytes());
        let (frame, plan) = (&self.frame, &*self.frame.plan);
        if let Some(path) = plan.fast_path.as_ref().filter(|_| !frame.is_probed) {
            let (&Frame { buffers, scratch, signature, .. }, actions_done) =
                (frame, self.actions_done);
            let mut cursor =
                FastPathCursor { path, buffers, scratch, signature, actions_done, awaited: 0 };
            // SAFETY: the caller vouches for the buffers, and the scratch was sized above.
            let is_complete = unsafe { router.run_fast_path(&mut cursor, 0)? };
            self.actions_done = cursor.actions_done;
            *moved |= is_complete || cursor.actions_done > actions_done;
            if !is_complete {
                workspace.awaited.get_or_insert(cursor.awaited);
            }
            return Ok(is_complete);
        }
        let program = &*plan.program;
        let mut running = false;
        for (index, lane) in program.lanes.iter().enumerate() {
            let end = match lane.part {
                Part::Whole => self.cursors[index].round + 1,
                Part::Head => self.cursors[index + 1].round + plan.rounds_ahead * program.stripes,
                Part::Tail => self.cursors[index - 1].round.min(self.cursors[index].round + 1),
            };
            let cursor = &mut self.cursors[index];
            while cursor.round < end.min(plan.rounds) {
                let instruction = &program.instructions[cursor.instruction];
                let chunk: &Chunk = match cursor.round {
                    0 => &plan.first_chunks[cursor.instruction],
                    round => &plan.chunk(instruction, round),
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
            running |= cursor.round < plan.rounds;
        }
        if running {
            return Ok(false);
        }
        for link in &program.outgoing[self.flushed as usize..] {
            if !router.transport(*link).flush(link.id)? {
                workspace.awaited.get_or_insert(link.peer);
                return Ok(false);
            }
            self.flushed += 1;
        }
        *moved = true;
        Ok(true)
    }
}
