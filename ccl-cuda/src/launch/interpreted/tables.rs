//! Compiles a schedule into the interpreter's tables, which do not depend on the message size.

use std::collections::HashMap;

use ccl_core::Result;
use ccl_core::plan::gpu::{Pass, Stage};
use ccl_core::schedule::{Form, Operand, Schedule, Step};

use super::too_large;
use crate::kernel::abi::{self, MAX_SOURCES, location};

/// One direction of a lane's link to a peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkEnd {
    pub peer: usize,
    pub channel: usize,
    pub sends: bool,
}

/// One lane in one pass.
pub struct Lane {
    pub first_stage: u32,
    pub stages: u32,
    pub ends_with_send: bool,
    /// Each with the most blocks in one of its messages.
    pub links: Vec<(LinkEnd, usize)>,
}

#[derive(Default)]
pub struct Tables {
    pub passes: Vec<Vec<Lane>>,
    pub stages: Vec<abi::Stage>,
    pub steps: Vec<abi::Step>,
    pub operands: Vec<abi::Operand>,
    pub parts: u32,
    pub blocks: u32,
    pub channels: usize,
    pub scratch_slots: usize,
    pub widest_step: usize,
}

impl Tables {
    pub fn new(schedule: &Schedule, passes: &[Pass]) -> Result<Self> {
        let mut tables = Self {
            parts: schedule.parts,
            blocks: schedule.blocks,
            channels: schedule.channels().into(),
            scratch_slots: schedule.lanes.iter().map(|it| it.scratch_slots()).max().unwrap_or(0)
                as _,
            ..Self::default()
        };
        for pass in passes {
            let lanes = pass.iter().map(|stages| tables.add_lane(stages)).collect::<Result<_>>()?;
            tables.passes.push(lanes);
        }
        Ok(tables)
    }

    /// The tiles of the largest stage, if each block has `piece_bytes` of a chunk.
    pub fn most_tiles(&self, piece_bytes: usize, is_ll: bool) -> usize {
        let tiles = |stage: &abi::Stage| {
            let tile = if is_ll { 8 * abi::WARP as usize } else { 1 << stage.tile_shift };
            usize::from(stage.steps) * stage.span as usize * piece_bytes.div_ceil(tile)
        };
        self.stages.iter().map(tiles).max().unwrap_or(1)
    }

    fn add_lane(&mut self, stages: &[Stage]) -> Result<Lane> {
        let first_stage = self.stages.len() as u32;
        let mut last_writes = stages.last().into_iter().flatten().flat_map(|it| &it.destinations);
        let ends_with_send = last_writes.any(|it| matches!(it, Operand::Link { .. }));
        let mut lane =
            Lane { first_stage, stages: stages.len() as u32, ends_with_send, links: Vec::new() };
        let mut known = HashMap::new();
        for stage in stages {
            let (first_step, first_operand) = (self.steps.len(), self.operands.len());
            for (index, step) in stage.iter().enumerate() {
                self.add_step(step, index, |end| {
                    let index = *known.entry(end).or_insert_with(|| {
                        lane.links.push((end, 0));
                        lane.links.len() - 1
                    });
                    lane.links[index].1 = lane.links[index].1.max(step.span as usize);
                    index as u32
                })?;
            }
            let operands = self.operands.len() - first_operand;
            // This mirrors `tile_bytes` in kernels/move.cuh.
            let tile_shift = match stage.iter().map(|step| step.sources.len()).max() {
                Some(..=2) | None => 12,
                Some(3..=4) => 11,
                Some(_) => 10,
            };
            self.stages.push(abi::Stage {
                first_step: first_step as u32,
                first_operand: first_operand as u32,
                span: stage[0].span,
                operands: operands
                    .try_into()
                    .map_err(|_| too_large(format_args!("has {operands} operands at once")))?,
                steps: stage.len() as u8,
                tile_shift,
            });
        }
        Ok(lane)
    }

    /// `link` gives the lane's number for a link.
    fn add_step(
        &mut self,
        step: &Step,
        index: usize,
        mut link: impl FnMut(LinkEnd) -> u32,
    ) -> Result<()> {
        if step.sources.len() > MAX_SOURCES {
            return Err(too_large(format_args!("reduces {} sources at once", step.sources.len())));
        }
        let first = self.operands.len();
        let sources = step.sources.iter().map(|source| (source.operand, form(source.form), false));
        for (operand, form, sends) in
            sources.chain(step.destinations.iter().map(|it| (*it, 0, true)))
        {
            let (location, number) = match operand {
                Operand::Input => (location::INPUT, 0),
                Operand::Output => (location::OUTPUT, 0),
                Operand::Scratch(slot) => (location::SCRATCH, slot),
                Operand::Link { peer, channel } => (
                    location::LINK,
                    link(LinkEnd { peer: peer as usize, channel: channel.into(), sends }),
                ),
                _ => return Err(too_large(format_args!("uses {operand}"))),
            };
            self.operands.push(abi::Operand { index: number, location, form, step: index as u16 });
        }
        self.widest_step = self.widest_step.max(self.operands.len() - first);
        let writes_output = step.destinations.contains(&Operand::Output);
        self.steps.push(abi::Step {
            operands: first as u32,
            block: step.block,
            sources: step.sources.len() as u16,
            destinations: step.destinations.len() as u16,
            result: form(step.result),
            side: if writes_output { location::OUTPUT } else { location::INPUT },
            unused: 0,
        });
        Ok(())
    }
}

fn form(form: Form) -> u8 {
    match form {
        Form::Raw => abi::form::RAW,
        Form::Partial => abi::form::PARTIAL,
        Form::Final => abi::form::FINAL,
    }
}
