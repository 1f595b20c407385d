//! Compiles schedules into the interpreter's tables.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use bytemuck::Zeroable;
use ccl_core::algorithm::Algorithm;
use ccl_core::plan::{Plan, Planner};
use ccl_core::schedule::{Form, Lane, Layout, Operand, Schedule};
use ccl_core::{Call, Collective, Counts, Error, RawBuffers, Result, Side};

use crate::kernel::abi::{
    self, BUFFER_REF_BYTES, INTERPRETER_THREADS, MAX_SOURCES, WARP, location,
};
use crate::kernel::{Grid, Purpose, Workspace};
use crate::launch::Links;

/// With more programs than this, all are thrown away. Each root has its own.
const MAX_PROGRAMS: usize = 512;
/// What every GPU gives a block without being asked, less the kernel's own needs.
const MAX_SHARED_BYTES: usize = 44 << 10;
/// A block has 16 barriers, of which one is its own.
const MAX_LANES: usize = 15;

/// One rank's schedule, independent of the message size.
#[derive(Default)]
struct Tables {
    lanes: Vec<abi::Lane>,
    steps: Vec<abi::Step>,
    operands: Vec<abi::Operand>,
    links: Vec<abi::Link>,
    parts: u32,
    blocks: u32,
    scratch_slots: usize,
    widest_step: usize,
}

impl Tables {
    fn new(schedule: &Schedule, links: &mut Links) -> Result<Self> {
        let mut tables = Self { parts: schedule.parts, blocks: schedule.blocks, ..Self::default() };
        schedule.lanes.iter().try_for_each(|lane| tables.add_lane(lane, links))?;
        Ok(tables)
    }

    fn add_lane(&mut self, lane: &Lane, links: &mut Links) -> Result<()> {
        let (first_step, first_link) = (self.steps.len(), self.links.len());
        // The outgoing links come first, so that they lie together.
        let mut known = HashMap::new();
        for operand in lane.steps().flat_map(|step| step.destinations) {
            self.operand(operand, location::OUTGOING, &mut known, links)?;
        }
        let outgoing = self.links.len() - first_link;
        for step in lane.steps() {
            let first = self.operands.len();
            for source in &step.sources {
                let operand =
                    self.operand(source.operand, location::INCOMING, &mut known, links)?;
                self.operands.push(abi::Operand { form: form(source.form), ..operand });
            }
            for destination in &step.destinations {
                let operand = self.operand(*destination, location::OUTGOING, &mut known, links)?;
                self.operands.push(operand);
            }
            if step.sources.len() > MAX_SOURCES {
                return Err(too_large(format_args!(
                    "reduces {} sources at once",
                    step.sources.len()
                )));
            }
            let writes_output = step.destinations.contains(&Operand::Output);
            self.widest_step = self.widest_step.max(self.operands.len() - first);
            self.steps.push(abi::Step {
                operands: first as u32,
                block: step.block,
                span: step.span,
                sources: step.sources.len() as u16,
                destinations: step.destinations.len() as u16,
                result: form(step.result),
                side: if writes_output { location::OUTPUT } else { location::INPUT },
                unused: [0; 6],
            });
        }
        self.scratch_slots = self.scratch_slots.max(lane.scratch_slots() as usize);
        self.lanes.push(abi::Lane {
            first_step: first_step as u32,
            steps: (self.steps.len() - first_step) as u32,
            first_link: first_link as u32,
            links: outgoing as u32,
        });
        Ok(())
    }

    fn operand(
        &mut self,
        operand: Operand,
        direction: u8,
        known: &mut HashMap<(Operand, u8), u32>,
        links: &mut Links,
    ) -> Result<abi::Operand> {
        let (location, index) = match (operand, known.entry((operand, direction))) {
            (Operand::Input, _) => (location::INPUT, 0),
            (Operand::Output, _) => (location::OUTPUT, 0),
            (Operand::Scratch(slot), _) => (location::SCRATCH, slot),
            (_, Entry::Occupied(index)) => (direction, *index.get()),
            (Operand::Link { peer, channel }, Entry::Vacant(index)) => {
                let ends = links.to(peer as usize, Purpose::Channel(channel))?;
                let is_outgoing = direction == location::OUTGOING;
                self.links.push(if is_outgoing { ends.outgoing } else { ends.incoming });
                (direction, *index.insert(self.links.len() as u32 - 1))
            }
            _ => return Err(too_large(format_args!("uses {operand}"))),
        };
        Ok(abi::Operand { index, location, form: 0, unused: 0 })
    }
}

fn form(form: Form) -> u8 {
    match form {
        Form::Raw => abi::form::RAW,
        Form::Partial => abi::form::PARTIAL,
        Form::Final => abi::form::FINAL,
    }
}

fn too_large(problem: std::fmt::Arguments<'_>) -> Error {
    let problem = format_args!("the call's schedule {problem}, which is beyond the GPU's kernel");
    Error::invalid(problem, "use fewer ranks, or allow other algorithms with CCL_ALGO")
}

/// A launch of the interpreter, without the call's signature, arithmetic and completion record.
pub struct Launch {
    pub arguments: abi::Interpreted,
    pub program: Vec<u8>,
    pub grid: Grid,
}

pub struct ProgramCache {
    rank: usize,
    programs: HashMap<(Collective, usize, Algorithm), Tables>,
}

impl ProgramCache {
    pub fn new(rank: usize) -> Self {
        Self { rank, programs: HashMap::new() }
    }

    /// Opens the links that the call needs.
    pub fn prepare(
        &mut self,
        (call, buffers): &(Call, RawBuffers),
        planner: &Planner,
        links: &mut Links,
    ) -> Result<Launch> {
        let plan = planner.plan(call);
        if self.programs.len() > MAX_PROGRAMS {
            self.programs.clear();
        }
        let tables = match self.programs.entry((call.collective, call.root, plan.algorithm)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                let topology = planner.topology();
                let schedule =
                    plan.algorithm.schedule(call.collective, call.root, topology, self.rank);
                let schedule = schedule.ok_or_else(|| too_large(format_args!("is missing")))?;
                entry.insert(Tables::new(&schedule, links)?)
            }
        };
        launch(tables, plan, call, *buffers)
    }
}

fn launch(tables: &Tables, plan: Plan, call: &Call, buffers: RawBuffers) -> Result<Launch> {
    let (size, lanes) = (call.data_type.size(), tables.lanes.len());
    let mut program = Vec::with_capacity(abi::INLINE_PROGRAM_BYTES);
    let mut append = |bytes: &[u8]| {
        program.extend(bytes);
        (program.len() - bytes.len()) as u32
    };
    append(bytemuck::cast_slice(&tables.lanes));
    let mut arguments = abi::Interpreted {
        buffers: [buffers.input as u64, buffers.output as u64],
        segment_bytes: (call.counts.longest() * size) as u64,
        rounds: Layout::new(call, tables.parts, plan.chunk_bytes).rounds() as u64,
        per_rank: [Side::Input, Side::Output].map(|it| call.collective.is_per_rank(it).into()),
        lane_scratch_bytes: (tables.scratch_slots * plan.chunk_bytes) as u32,
        chunk_bytes: plan.chunk_bytes as u32,
        parts: tables.parts,
        blocks: tables.blocks,
        lanes: lanes as u32,
        team_threads: (INTERPRETER_THREADS / lanes.max(1) as u32 / WARP).max(1) * WARP,
        widest_step: tables.widest_step as u32,
        steps_at: append(bytemuck::cast_slice(&tables.steps)),
        operands_at: append(bytemuck::cast_slice(&tables.operands)),
        links_at: append(bytemuck::cast_slice(&tables.links)),
        ..Zeroable::zeroed()
    };
    let mut append_ends = |ends: &[usize]| {
        let in_bytes: Vec<_> = ends.iter().map(|end| (end * size) as u64).collect();
        append(bytemuck::cast_slice(&in_bytes))
    };
    match &call.counts {
        Counts::PerRank(ends) => arguments.ends = [append_ends(ends); 2],
        Counts::PerPair { send, receive } => {
            arguments.ends = [append_ends(send), append_ends(receive)];
            arguments.pair_element_bytes = size as u64;
        }
        _ => {}
    }

    let shared_bytes = lanes * tables.widest_step * BUFFER_REF_BYTES;
    let scratch_bytes = usize::from(plan.stripes) * lanes * tables.scratch_slots * plan.chunk_bytes;
    if lanes > MAX_LANES
        || shared_bytes > MAX_SHARED_BYTES
        || scratch_bytes > Workspace::SCRATCH_BYTES
        || program.len() > Workspace::PROGRAM_BYTES
    {
        let (steps, widest) = (tables.steps.len(), tables.widest_step);
        return Err(too_large(format_args!("has {steps} steps of up to {widest} operands")));
    }
    let threads = arguments.lanes * arguments.team_threads + WARP;
    let grid = Grid { blocks: plan.stripes.into(), threads, shared_bytes: shared_bytes as u32 };
    Ok(Launch { arguments, program, grid })
}
