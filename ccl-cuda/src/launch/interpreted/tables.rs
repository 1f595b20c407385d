//! Compiles a schedule into the interpreter's tables, which do not depend on the message size.

use std::collections::HashMap;

use bytemuck::Pod;
use ccl_core::plan::gpu::{Pass, Stage};
use ccl_core::schedule::{Form, Operand, Schedule, Step};
use ccl_core::{Call, Op, Result};

use super::too_large;
use crate::kernel::abi::{self, MAX_SOURCES, location};

/// One direction of a lane's link to a peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkEnd {
    pub peer: usize,
    pub channel: usize,
    pub sends: bool,
}

/// A link's messages in one round, and the most blocks in any of them.
pub struct LinkUse {
    pub end: LinkEnd,
    pub messages: u16,
    pub span: u16,
}

/// One lane in one pass.
pub struct Lane {
    pub first_stage: u32,
    pub stages: u32,
    pub ends_with_send: bool,
    pub links: Vec<LinkUse>,
}

#[derive(Default)]
pub struct Tables {
    pub passes: Vec<Vec<Lane>>,
    pub stages: Vec<abi::Stage>,
    pub transfers: Vec<abi::Transfer>,
    pub steps: Vec<abi::Step>,
    pub operands: Vec<abi::Operand>,
    pub parts: u32,
    pub blocks: u32,
    pub channels: usize,
    pub scratch_slots: usize,
    pub widest_step: usize,
}

impl Tables {
    pub fn new(schedule: &Schedule, passes: &[Pass], call: &Call, ranks: usize) -> Result<Self> {
        let is_copy = |step: &Step| is_copy(step, call, ranks);
        let mut tables = Self {
            parts: schedule.parts,
            blocks: schedule.blocks,
            channels: schedule.channels().into(),
            scratch_slots: schedule.lanes.iter().map(|it| it.scratch_slots()).max().unwrap_or(0)
                as _,
            ..Self::default()
        };
        for pass in passes {
            let lanes = pass
                .iter()
                .map(|stages| tables.add_lane(stages, &is_copy))
                .collect::<Result<_>>()?;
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

    /// The tiles in one of `lane`'s rounds with the Simple protocol, and the most that one costs.
    pub fn tiles_and_cost(&self, lane: &Lane, piece_bytes: usize) -> (usize, usize) {
        let (mut tiles, mut cost) = (0, 0);
        for stage in &self.stages[lane.first_stage as usize..][..lane.stages as usize] {
            for step in &self.steps[stage.first_step as usize..][..stage.steps.into()] {
                tiles += usize::from(stage.span) * piece_bytes.div_ceil(1 << stage.tile_shift);
                // The wait for the loads takes about as long as three stores of 4 KiB.
                cost = cost.max((3 << 12) + (usize::from(step.destinations) << stage.tile_shift));
            }
        }
        (tiles, cost)
    }

    fn add_lane(&mut self, stages: &[Stage], is_copy: &impl Fn(&Step) -> bool) -> Result<Lane> {
        let mut last_writes = stages.last().into_iter().flatten().flat_map(|it| &it.destinations);
        let mut lane = Lane {
            first_stage: self.stages.len() as u32,
            stages: stages.len() as u32,
            ends_with_send: last_writes.any(|it| matches!(it, Operand::Link { .. })),
            links: Vec::new(),
        };
        let mut known = HashMap::new();
        for stage in stages {
            let (first_step, first_transfer) = (self.steps.len(), self.transfers.len());
            for step in stage {
                self.add_step(step, is_copy(step), &mut lane.links, &mut known)?;
            }
            // This mirrors `tile_bytes` in kernels/rows.cuh.
            let tile_shift = match stage.iter().map(|step| step.sources.len()).max() {
                Some(..=2) | None => 12,
                Some(3..=4) => 11,
                Some(5..=8) => 10,
                Some(_) => 9,
            };
            self.stages.push(abi::Stage {
                first_step: first_step as u32,
                span: narrow(stage[0].span as usize)?,
                transfers: narrow(self.transfers.len() - first_transfer)?,
                first_transfer: first_transfer as u32,
                unused: 0,
                steps: stage.len() as u8,
                tile_shift,
            });
        }
        Ok(lane)
    }

    /// `known` has the index of each of the lane's `links`.
    fn add_step(
        &mut self,
        step: &Step,
        copies: bool,
        links: &mut Vec<LinkUse>,
        known: &mut HashMap<LinkEnd, usize>,
    ) -> Result<()> {
        if step.sources.len() > MAX_SOURCES {
            return Err(too_large(format_args!("reduces {} sources at once", step.sources.len())));
        }
        let first = self.operands.len();
        let writes_output = step.destinations.contains(&Operand::Output);
        let side = if writes_output { location::OUTPUT } else { location::INPUT };
        let sources = step.sources.iter().map(|source| (source.operand, form(source.form), false));
        for (operand, form, sends) in
            sources.chain(step.destinations.iter().map(|it| (*it, 0, true)))
        {
            let (location, index, message) = match operand {
                Operand::Input => (location::INPUT, 0, 0),
                Operand::Output => (location::OUTPUT, 0, 0),
                Operand::Scratch(slot) => (location::SCRATCH, slot, 0),
                Operand::Link { peer, channel } => {
                    let end = LinkEnd { peer: peer as usize, channel: channel.into(), sends };
                    let index = *known.entry(end).or_insert_with(|| {
                        links.push(LinkUse { end, messages: 0, span: 0 });
                        links.len() - 1
                    });
                    let LinkUse { messages, span, .. } = &mut links[index];
                    *messages = narrow(usize::from(*messages) + 1)?;
                    *span = narrow(step.span as usize)?.max(*span);
                    let (block, link) = (step.block, narrow(index)?);
                    self.transfers.push(abi::Transfer { block, link, side, unused: 0 });
                    (location::LINK, index as u32, *messages - 1)
                }
                _ => return Err(too_large(format_args!("uses {operand}"))),
            };
            self.operands.push(abi::Operand { index, location, form, message });
        }
        self.widest_step = self.widest_step.max(self.operands.len() - first);
        self.steps.push(abi::Step {
            operands: first as u32,
            block: step.block,
            sources: step.sources.len() as u16,
            destinations: narrow(step.destinations.len())?,
            result: form(step.result),
            side,
            copies: copies.into(),
            unused: 0,
        });
        Ok(())
    }
}

fn narrow(count: usize) -> Result<u16> {
    count
        .try_into()
        .map_err(|_| too_large(format_args!("has {count} links, messages or blocks at once")))
}

/// Whether `step` changes no value.
pub fn is_copy(step: &Step, call: &Call, ranks: usize) -> bool {
    match (&step.sources[..], call.op) {
        ([source], _) if source.form == Form::Final || !call.collective.reduces() => true,
        ([source], Op::Avg) => source.form == step.result || ranks == 1,
        ([source], Op::PreMulSum(_)) => source.operand != Operand::Input,
        (sources, _) => sources.len() == 1,
    }
}

/// Adds a table to `program`, and gives its offset.
pub fn append<T: Pod>(program: &mut Vec<u8>, table: &[T]) -> u32 {
    let start = program.len();
    program.extend(bytemuck::cast_slice(table));
    program.resize(program.len().next_multiple_of(16), 0);
    start as u32
}

pub fn form(form: Form) -> u8 {
    match form {
        Form::Raw => abi::form::RAW,
        Form::Partial => abi::form::PARTIAL,
        Form::Final => abi::form::FINAL,
    }
}
