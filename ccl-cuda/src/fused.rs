//! Prepares collectives for the two fused kernels, which see a call as spans to and from each rank.

use bytemuck::Zeroable;
use ccl_core::algorithm::Algorithm;
use ccl_core::plan::Planner;
use ccl_core::{Call, Collective, Counts, DataType, Op, RawBuffers, Side};

use crate::abi::{self, FLAGGED_THREADS, MAX_THREADS, STAGE_TEAMS, Span, WARP, access, pattern};
use crate::geometry::Geometry;
use crate::kernels::Grid;
use crate::links::Links;
use crate::sharing::{Sharing, Usage};

/// The flagged bytes that one block moves in the time of a second shot.
const SHOT_BYTES: usize = 8 << 10;
/// The flagged bytes that one block moves before staging, with its meetings, becomes faster.
const STAGING_BYTES: usize = 64 << 10;
/// The bytes that one block stages in the time that a meeting takes.
const MEETING_BYTES: usize = 32 << 10;
/// Direct access needs rounds only so that ranks read the same bytes at about the same time.
const DIRECT_CHUNK_BYTES: usize = 256 << 10;
/// What a warp moves with one instruction. Chunks are multiples of it.
const ROW_BYTES: usize = 512;
/// Parts of a segment start on cache lines.
const PART_ALIGN: usize = 128;

/// How a fused kernel runs a call. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub is_flagged: bool,
    pattern: u32,
    /// The bytes in the longest span.
    longest: usize,
}

/// What the settings allow for one collective.
#[derive(Clone, Copy, Debug, Default)]
struct Allowed {
    one_shot: bool,
    two_shots: bool,
    flags: bool,
}

pub struct Chooser {
    geometry: Geometry,
    allowed: Vec<Allowed>,
}

impl Chooser {
    pub fn new(geometry: Geometry, planner: &Planner, flags: impl Fn(Collective) -> bool) -> Self {
        let allowed = |&collective: &Collective| {
            if geometry.flagged_slot_bytes == 0 || collective.is_point_to_point() {
                return Allowed::default();
            }
            let candidates =
                planner.candidates(&Call::new(collective, DataType::U8, Counts::Even(0)));
            let has = |algorithm| candidates.iter().any(|it| it.plan.algorithm == algorithm);
            let (one_shot, two_shots) = (has(Algorithm::OneShot), has(Algorithm::TwoShot));
            Allowed { one_shot, two_shots, flags: flags(collective) }
        };
        Self { geometry, allowed: Collective::ALL.iter().map(allowed).collect() }
    }

    /// `None` leaves the call to the interpreter.
    #[inline]
    pub fn choose(&self, call: &Call) -> Option<Choice> {
        let Allowed { one_shot, two_shots, flags } = self.allowed[call.collective as usize];
        // Teams would not agree on how often to meet, since no rank knows all counts.
        if !(one_shot || two_shots) || matches!(call.counts, Counts::PerPair { .. }) {
            return None;
        }
        let (ranks, blocks) = (self.geometry.demand.ranks, self.geometry.demand.blocks);
        let whole = call.counts.longest() * call.data_type.size();
        let part = part_bytes(whole, ranks);
        let single = match call.collective {
            Collective::AllGather => pattern::SPREAD,
            collective if collective.reduces() => pattern::ONE_SHOT,
            _ => pattern::EXCHANGE,
        };

        // In flagged bytes per block.
        let cost = |longest: usize, shots: usize| {
            let fits = flags && longest <= self.geometry.flagged_slot_bytes / 2;
            fits.then(|| shots * (ranks - 1) * longest / blocks + (shots - 1) * SHOT_BYTES)
        };
        let options = [
            (cost(whole, 1).filter(|_| one_shot), single, whole),
            (cost(part, 2).filter(|_| two_shots), pattern::TWO_SHOTS, part),
        ];
        let can_stage = self.geometry.staged_slot_bytes > 0;
        let best =
            options.into_iter().filter_map(|(cost, it, longest)| Some((cost?, it, longest))).min();
        if let Some((_, pattern, longest)) = best.filter(|it| it.0 <= STAGING_BYTES || !can_stage) {
            return Some(Choice { is_flagged: true, pattern, longest });
        }
        // With two ranks a second shot moves no less between them. It only saves each a pass over
        // half of what it reduces, at the price of one more meeting.
        let saves = ranks > 2 || call.collective.reduces() && whole / blocks > MEETING_BYTES;
        let splits = two_shots && (saves || !one_shot);
        let (pattern, longest) = if splits { (pattern::TWO_SHOTS, part) } else { (single, whole) };
        can_stage.then_some(Choice { is_flagged: false, pattern, longest })
    }
}

#[inline]
fn part_bytes(bytes: usize, ranks: usize) -> usize {
    bytes.div_ceil(ranks).next_multiple_of(PART_ALIGN)
}

/// The arguments that both kernels have, but for the launch's shape and its receipt.
#[inline]
fn spans(call: &Call, buffers: RawBuffers, choice: Choice, links: &Links) -> abi::Fused {
    use Collective::*;
    let (rank, ranks, size) = (links.seat, links.island.len(), call.data_type.size());
    let span = |side, index: usize| {
        let base = if side == Side::Input { buffers.input as u64 } else { buffers.output as u64 };
        let (start, bytes) = if call.collective.is_per_rank(side) {
            let segment = call.counts.segment(side, index);
            (segment.start * size, segment.len() * size)
        } else if choice.pattern == pattern::TWO_SHOTS {
            let whole = call.len(side, rank, ranks) * size;
            let start = whole.min(index * choice.longest);
            (start, choice.longest.min(whole - start))
        } else {
            (0, call.len(side, rank, ranks) * size)
        };
        let is_used = bytes > 0 && call.uses(side, rank);
        if is_used {
            Span { data: base + start as u64, bytes: bytes as u64 }
        } else {
            Span::zeroed()
        }
    };

    let mut fused = abi::Fused::zeroed();
    let splits = choice.pattern == pattern::TWO_SHOTS;
    for peer in 0..ranks {
        let (sends, receives) = match call.collective {
            _ if splits => (true, true),
            AllReduce | ReduceScatter => (true, peer == rank),
            Reduce => (peer == call.root, peer == rank),
            Gather => (peer == call.root, true),
            Broadcast | Scatter => (true, peer == call.root),
            _ => (true, true),
        };
        if sends {
            fused.send[peer] = span(Side::Input, peer);
        }
        if receives {
            fused.receive[peer] = span(Side::Output, peer);
        }
    }
    if splits || choice.pattern == pattern::SPREAD {
        let everyone = if call.collective == Reduce { 1 << call.root } else { (1 << ranks) - 1 };
        fused.listeners = everyone & !(1 << rank);
    }
    fused.contributors = match call.collective {
        Broadcast if splits => 1 << call.root,
        collective if collective.reduces() => (1 << ranks) - 1,
        _ => 1 << rank,
    };
    fused.arena_stride = links.arenas.stride as u64;
    fused.longest = choice.longest as u64;
    (fused.rank, fused.pattern) = (rank as u32, choice.pattern);
    fused
}

#[inline]
pub fn flagged(
    call: &Call,
    buffers: RawBuffers,
    choice: Choice,
    links: &Links,
) -> (abi::Fused, Grid) {
    /// A block more costs less than a longer queue at one block's memory port.
    const FEW_THREADS: usize = 128;
    let geometry = &links.geometry;
    let mut fused = spans(call, buffers, choice, links);
    let words = choice.longest.div_ceil(8).max(1);
    let blocks = words.div_ceil(FEW_THREADS).min(geometry.demand.blocks);
    let threads = words.div_ceil(blocks).min(FLAGGED_THREADS as usize) as u32;
    fused.region = links.arenas.at(0, geometry.flagged());
    fused.slot_bytes = geometry.flagged_slot_bytes as u32;
    fused.team_threads = threads.next_multiple_of(WARP);
    (fused, Grid::new(blocks as u32, fused.team_threads + WARP))
}

pub fn staged(
    call: &Call,
    buffers: RawBuffers,
    choice: Choice,
    links: &Links,
) -> (abi::Staged, Grid) {
    let geometry = &links.geometry;
    let mut fused = spans(call, buffers, choice, links);
    fused.region = links.arenas.at(0, geometry.staging());
    fused.slot_bytes = geometry.staged_slot_bytes as u32;

    // A second team works while the first meets, which pays only if there are several rounds.
    let per_block = choice.longest.div_ceil(geometry.demand.blocks).max(1);
    let teams = if per_block > geometry.staged_slot_bytes { STAGE_TEAMS } else { 1 };
    // All teams get the same number of rounds.
    let chunk =
        |bytes: usize, most| bytes.div_ceil(bytes.div_ceil(most)).next_multiple_of(ROW_BYTES);
    let chunk_bytes = chunk(per_block.div_ceil(teams), geometry.staged_slot_bytes);
    let blocks = choice.longest.div_ceil(chunk_bytes * teams).clamp(1, geometry.demand.blocks);
    let staged = abi::Staged {
        fused,
        turns: links.arenas.at(0, Geometry::TURNS),
        stage_blocks: geometry.demand.blocks as u32,
        chunk_bytes: chunk_bytes as u32,
        direct_chunk_bytes: chunk(choice.longest.div_ceil(blocks).max(1), DIRECT_CHUNK_BYTES)
            as u32,
        access: access::PRIVATE,
        teams: teams as u64,
        offers: Zeroable::zeroed(),
    };
    (staged, Grid::new(blocks as u32, MAX_THREADS))
}

/// Offers the peers as much of the buffers as they have mapped.
pub fn offer(
    staged: &mut abi::Staged,
    (call, buffers): &(Call, RawBuffers),
    sharing: &Sharing,
    is_captured: bool,
) {
    let abi::Staged { fused, offers, access, .. } = staged;
    let (rank, ranks) = (fused.rank as usize, sharing.shares_context.len() + 1);
    // Peers know neither this rank's scalar, nor when it overwrites what they are to read.
    let is_overwritten = buffers.input == buffers.output
        && (call.collective == Collective::AllToAll
            || call.collective == Collective::AllReduce && fused.pattern == pattern::ONE_SHOT);
    if is_overwritten || matches!(call.op, Op::PreMulSum(_)) {
        return;
    }
    let translate = |side, start: u64, spans: &[Span]| {
        let mut addresses = [0; abi::MESH_RANKS];
        let bytes = call.len(side, rank, ranks) * call.data_type.size();
        let peers = (0..ranks).filter(|peer| *peer != rank).enumerate();
        let mut needed = peers.filter(|(_, peer)| spans[*peer].bytes > 0).peekable();
        if needed.peek().is_some() {
            let share =
                sharing.find(start, bytes, Usage { writes: side == Side::Output, is_captured })?;
            for (index, peer) in needed {
                addresses[peer] = share.translate(index, spans[peer].data)?;
            }
        }
        Some(addresses)
    };
    let sources = translate(Side::Input, buffers.input as u64, &fused.send);
    let pushes = fused.pattern == pattern::TWO_SHOTS || fused.pattern == pattern::SPREAD;
    let targets = pushes.then(|| translate(Side::Output, buffers.output as u64, &fused.receive));
    let (Some(sources), targets) = (sources, targets.flatten()) else { return };
    *access = if targets.is_some() { access::WRITABLE } else { access::READABLE };
    for (peer, offer) in offers.iter_mut().enumerate() {
        *offer = abi::Offer { source: sources[peer], target: targets.map_or(0, |all| all[peer]) };
    }
}
