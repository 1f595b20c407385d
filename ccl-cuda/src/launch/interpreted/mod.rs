//! Turns a plan into a launch of the interpreter.

mod tables;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::iter::repeat_n;
use std::sync::Arc;

use bytemuck::Zeroable;
use ccl_core::algorithm::Algorithm;
use ccl_core::plan::gpu::{SHARED_SLOTS, passes, piece_bytes};
use ccl_core::plan::{Plan, Planner, Protocol};
use ccl_core::schedule::{CHUNK_ALIGN, Layout};
use ccl_core::transport::MIN_LINK_DEPTH;
use ccl_core::{Call, Counts, Error, Result, Side};
use tables::{LinkUse, Tables};
pub use tables::{append, form, is_copy};

use crate::kernel::abi::link_flag::ON_DEMAND;
use crate::kernel::abi::{self, BUFFER_REF_BYTES, CURSOR_BYTES, HEADER_BYTES, MAX_THREADS, WARP};
use crate::kernel::{Grid, Purpose, Workspace};
use crate::launch::{Links, ll_schedule};

/// With more entries than this, the caches are emptied.
const MAX_CACHED: usize = 512;
/// What every GPU gives a block without being asked, less the kernel's own needs.
const MAX_SHARED_BYTES: usize = 41 << 10;
/// A block has 16 barriers, of which one is its own.
const MAX_TEAMS: usize = 15;

fn too_large(problem: std::fmt::Arguments<'_>) -> Error {
    let problem = format_args!("the call's schedule {problem}, which is beyond the GPU's kernel");
    Error::invalid(problem, "use fewer ranks, or allow other algorithms with CCL_ALGO")
}

/// A launch of the interpreter, without the call's buffers, signature, arithmetic and completion record.
pub struct Launch {
    pub plan: Plan,
    pub arguments: abi::Interpreted,
    pub program: Vec<u8>,
    pub grid: Grid,
}

pub struct ProgramCache {
    rank: usize,
    /// By the shape in the call's signature, which has its collective, type, operator and root.
    tables: HashMap<(u32, Algorithm), Tables>,
    /// For calls with even counts, by the shape and the count in their signatures.
    launches: HashMap<(u32, u64), Arc<Launch>>,
    ll_schedules: HashMap<(u32, u64), Arc<ll_schedule::Launch>>,
}

impl ProgramCache {
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            tables: HashMap::new(),
            launches: HashMap::new(),
            ll_schedules: HashMap::new(),
        }
    }

    /// For a call whose `plan` is a fused ring or tree.
    pub fn prepare_ll(
        &mut self,
        call: &Call,
        plan: Plan,
        planner: &Planner,
        links: &Links,
    ) -> Result<Arc<ll_schedule::Launch>> {
        if self.ll_schedules.len() > MAX_CACHED {
            self.ll_schedules.clear();
        }
        Ok(Arc::clone(match self.ll_schedules.entry(abi::shape_and_count(call)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(ll_schedule::Launch::new(call, plan, planner, links)?.into())
            }
        }))
    }

    /// Opens the links that the call needs.
    pub fn prepare(
        &mut self,
        call: &Call,
        planner: &Planner,
        links: &mut Links,
    ) -> Result<Arc<Launch>> {
        let key = matches!(call.counts, Counts::Even(_)).then(|| abi::shape_and_count(call));
        if let Some(known) = key.and_then(|key| self.launches.get(&key)) {
            return Ok(Arc::clone(known));
        }
        if self.tables.len() + self.launches.len() > MAX_CACHED {
            self.tables.clear();
            self.launches.clear();
        }
        let plan = planner.plan(call);
        if plan.blocks == 0 {
            return Err(too_large(format_args!("needs a link to every rank")));
        }
        let tables = match self.tables.entry((abi::shape_and_count(call).0, plan.algorithm)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                let topology = planner.topology();
                let schedule =
                    plan.algorithm.schedule(call.collective, call.root, topology, self.rank);
                let schedule = schedule.ok_or_else(|| too_large(format_args!("is missing")))?;
                let passes = passes(plan.algorithm, &schedule, self.rank);
                entry.insert(Tables::new(&schedule, &passes, call, topology.ranks())?)
            }
        };
        let input_bytes =
            call.len(Side::Input, self.rank, planner.topology().ranks()) * call.data_type.size();
        let launch = Arc::new(launch(tables, plan, call, input_bytes, links)?);
        self.launches.extend(key.map(|key| (key, Arc::clone(&launch))));
        Ok(launch)
    }
}

/// Each team's lane in every pass, and their links.
fn connect(
    tables: &Tables,
    plan: Plan,
    links: &mut Links,
) -> Result<(Vec<abi::Lane>, Vec<abi::Link>)> {
    let (mut lanes, mut ends) = (Vec::new(), Vec::new());
    let stripes = usize::from(plan.stripes);
    let expansion = if plan.protocol == Protocol::Ll { 2 } else { 1 };
    for pass in &tables.passes {
        // Stripes may be in different passes, so each has its own part of the shared slots. There
        // sends take from the start and receives from the end, so that no slot changes direction.
        let mut lent = vec![[0; 2]; stripes];
        for lane in pass {
            let count = lane.links.len() as u16;
            for (stripe, [by_sends, by_receives]) in lent.iter_mut().enumerate() {
                lanes.push(abi::Lane {
                    first_stage: lane.first_stage,
                    stages: lane.stages,
                    first_link: ends.len() as u32,
                    links: count,
                    stripe: stripe as u8,
                    ends_with_send: lane.ends_with_send.into(),
                });
                for &LinkUse { end, messages, span } in &lane.links {
                    let purpose = Purpose::Schedules(stripe * tables.channels + end.channel);
                    let mut link =
                        abi::Link { messages, span, ..links.link(end.peer, purpose, end.sends)? };
                    if let Some(network) =
                        links.network.as_ref().filter(|_| link.flags & ON_DEMAND != 0)
                    {
                        let part = SHARED_SLOTS / stripes * (HEADER_BYTES + network.slot_bytes());
                        let payload = (expansion * usize::from(span) * plan.chunk_bytes)
                            .next_multiple_of(HEADER_BYTES);
                        let depth = if end.sends { MIN_LINK_DEPTH } else { 1 };
                        let bytes = depth * (HEADER_BYTES + payload);
                        *(if end.sends { &mut *by_sends } else { &mut *by_receives }) += bytes;
                        if *by_sends + *by_receives > part {
                            return Err(too_large(format_args!("has {count} links at once")));
                        }
                        let offset =
                            if end.sends { *by_sends - bytes } else { part - *by_receives };
                        network.lend(&mut link, stripe * part + offset, depth, payload);
                    }
                    ends.push(link);
                }
            }
        }
    }
    Ok((lanes, ends))
}

fn launch(
    tables: &Tables,
    plan: Plan,
    call: &Call,
    input_bytes: usize,
    links: &mut Links,
) -> Result<Launch> {
    let (size, lanes, stripes) =
        (call.data_type.size(), tables.passes[0].len(), usize::from(plan.stripes));
    let most_links = tables.passes.iter().flatten().map(|lane| lane.links.len()).max().unwrap_or(0);
    let (teams, piece) = (lanes * stripes, piece_bytes(plan.chunk_bytes, plan.blocks.into()));
    let (grid, team_bounds) = grid(tables, plan, teams, most_links, links)?;
    let (lane_table, link_table) = connect(tables, plan, links)?;

    let mut program = Vec::new();
    append(&mut program, &lane_table);
    let segment_bytes = call.counts.longest() * size;
    let (block_bytes, end) = match tables.parts as usize {
        1 => (segment_bytes, usize::MAX),
        parts => (segment_bytes.div_ceil(parts).next_multiple_of(CHUNK_ALIGN), segment_bytes),
    };
    let has_all_blocks = |side| u32::from(tables.parts > 1 || call.collective.is_per_rank(side));
    let mut arguments = abi::Interpreted {
        block_bytes: block_bytes as u64,
        end: end as u64,
        rounds: Layout::new(call, tables.parts, plan.chunk_bytes).rounds() as u64,
        whole_sides: has_all_blocks(Side::Input) | has_all_blocks(Side::Output) << 1,
        lane_scratch_bytes: (tables.scratch_slots * plan.chunk_bytes) as u32,
        chunk_bytes: plan.chunk_bytes as u32,
        piece_bytes: piece as u32,
        // Each thread fetches one line, which pays only if that covers most of the input.
        prefetch_bytes: if input_bytes <= 256 * (grid.blocks * grid.threads) as usize {
            input_bytes as u32
        } else {
            0
        },
        blocks: tables.blocks,
        teams: teams as u32,
        stripes: stripes as u32,
        passes: tables.passes.len() as u32,
        team_bounds,
        widest_step: tables.widest_step as u32,
        most_links: most_links as u32,
        refs_at: (teams * most_links * CURSOR_BYTES) as u32,
        stages_at: append(&mut program, &tables.stages),
        transfers_at: append(&mut program, &tables.transfers),
        steps_at: append(&mut program, &tables.steps),
        operands_at: append(&mut program, &tables.operands),
        links_at: append(&mut program, &link_table),
        ..Zeroable::zeroed()
    };
    let mut append_ends = |ends: &[usize]| {
        let in_bytes: Vec<_> = ends.iter().map(|end| (end * size) as u64).collect();
        append(&mut program, &in_bytes)
    };
    match &call.counts {
        Counts::PerRank(ends) => arguments.ends = [append_ends(ends); 2],
        Counts::PerPair { send, receive } => {
            arguments.ends = [append_ends(send), append_ends(receive)];
            arguments.pair_element_bytes = size as u32;
        }
        _ => {}
    }
    if teams * tables.scratch_slots * plan.chunk_bytes > Workspace::SCRATCH_BYTES
        || program.len() > Workspace::PROGRAM_BYTES
    {
        return Err(too_large(format_args!("has {} steps", tables.steps.len())));
    }
    Ok(Launch { plan, arguments, program, grid })
}

/// The launch's size, and a bit for each team's first warp and for the warp after the last.
fn grid(
    tables: &Tables,
    plan: Plan,
    teams: usize,
    most_links: usize,
    links: &Links,
) -> Result<(Grid, u32)> {
    const WARPS: usize = (MAX_THREADS / WARP) as usize;
    let has_handshake = links.domain.len() > 1;
    let piece = piece_bytes(plan.chunk_bytes, plan.blocks.into());
    // One more warp than tiles leaves the last to the links.
    let useful = tables.most_tiles(piece, plan.protocol == Protocol::Ll) + 1;
    let (cursors, per_warp) =
        (teams * most_links * CURSOR_BYTES, tables.widest_step * BUFFER_REF_BYTES);
    let room = MAX_SHARED_BYTES.saturating_sub(cursors) / per_warp.max(1);
    // Of several teams, the last can do the handshake while the others start.
    let warps = (WARPS - usize::from(has_handshake && teams == 1)).min(room) / teams.max(1);
    if warps <= usize::from(plan.protocol == Protocol::Ll) || teams > MAX_TEAMS {
        let widest = tables.widest_step;
        return Err(too_large(format_args!(
            "has {most_links} links, and steps of up to {widest} operands"
        )));
    }
    let warps = warps.min(useful);
    let all = (teams * warps + usize::from(has_handshake)).clamp(1, WARPS);
    let shared_bytes = (cursors + teams * warps * per_warp) as u32;
    let mut sizes = vec![warps; teams];
    if let ([lanes], None, Protocol::Simple) = (&tables.passes[..], &links.network, plan.protocol) {
        let work = lanes.iter().map(|lane| tables.tiles_and_cost(lane, piece));
        let work: Vec<_> = work.flat_map(|it| repeat_n(it, plan.stripes.into())).collect();
        sizes = divide_warps(teams * warps, &work);
    }
    let bounds = sizes.iter().rev().fold(1, |bounds, size| bounds << size | 1);
    Ok((Grid { blocks: plan.blocks.into(), threads: all as u32 * WARP, shared_bytes }, bounds))
}

/// Gives each warp to the team that would otherwise take longest, since a tree's inner nodes have
/// more to do than its leaves. `work` has each team's tiles and the cost of one.
fn divide_warps(warps: usize, work: &[(usize, usize)]) -> Vec<usize> {
    let mut sizes = vec![1; work.len()];
    for _ in work.len()..warps {
        let time = |team: &usize| {
            let ((tiles, cost), size) = (work[*team], sizes[*team]);
            (tiles.div_ceil(size) * cost, Reverse(size))
        };
        let slowest = (0..work.len()).max_by_key(time).expect("there is a team");
        sizes[slowest] += 1;
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::divide_warps;

    #[test]
    fn warps_follow_the_work() {
        assert_eq!(divide_warps(16, &[(8, 1); 4]), [4; 4]);
        assert_eq!(divide_warps(9, &[(16, 1), (8, 1), (8, 1), (0, 0)]), [4, 2, 2, 1]);
    }
}
