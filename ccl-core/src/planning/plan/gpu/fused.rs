//! Plans for the fused kernels, which run one-shot and two-shot within one P2P domain.

use super::model::StageCosts;
use super::{GpuLimits, SIMPLE_TEAMS, ll_schedule};
use crate::planning::algorithm::Algorithm::{OneShot, TwoShot};
use crate::planning::plan::{Plan, Protocol};
use crate::planning::topology::Topology;
use crate::types::{CHUNK_ALIGN, Call, Counts, Side};

/// The LL bytes that one block moves in the time of a second shot.
pub(super) const SHOT_BYTES: usize = 8 << 10;
/// The LL bytes that one block moves before the Simple kernel, with its barriers, becomes faster.
pub(super) const SIMPLE_BYTES: usize = 64 << 10;
/// The bytes that one block stages in the time that a barrier takes.
pub(super) const BARRIER_COST_BYTES: usize = 32 << 10;
/// A block more costs less than a longer queue at one block's memory port.
pub(super) const LL_BLOCK_BYTES: usize = 1024;
/// What a warp moves with one instruction, as plain data and as LL lines.
pub const ROW_BYTES: usize = 512;
pub const LL_ROW_BYTES: usize = 256;
/// Parts of a segment start on cache lines.
pub const PART_ALIGN: usize = 128;

/// The bytes in the longest span that one rank passes to another.
#[inline]
pub fn span_bytes(call: &Call, ranks: usize, is_two_shots: bool) -> usize {
    let whole = call.counts.longest().saturating_mul(call.data_type.size());
    if is_two_shots { whole.div_ceil(ranks).next_multiple_of(PART_ALIGN) } else { whole }
}

/// The bytes in the call's larger buffer, if all segments were as long as the longest.
#[inline]
pub fn buffer_bytes(call: &Call, ranks: usize) -> usize {
    let is_divided =
        [Side::Input, Side::Output].iter().any(|side| call.collective.is_per_rank(*side));
    span_bytes(call, ranks, false).saturating_mul(if is_divided { ranks } else { 1 })
}

/// A chunk of at most `most` bytes that cuts `bytes` into equal rounds.
#[inline]
pub fn even_chunk(bytes: usize, most: usize) -> usize {
    bytes.div_ceil(bytes.div_ceil(most)).next_multiple_of(ROW_BYTES)
}

/// `None` leaves the call to the interpreter. The last argument says which shots are allowed,
/// and one of them is.
#[inline]
pub(crate) fn plan(
    call: &Call,
    limits: &GpuLimits,
    ranks: usize,
    [one_shot, two_shots]: [bool; 2],
) -> Option<Plan> {
    // Teams would not agree on the number of barriers, since no rank knows all counts.
    if matches!(call.counts, Counts::PerPair { .. }) {
        return None;
    }
    let (local, blocks) = (&limits.local, limits.local.blocks);
    let [whole, part] = [false, true].map(|splits| span_bytes(call, ranks, splits));
    let fused = |algorithm, protocol, chunk_bytes, stripes, used: usize| Plan {
        protocol,
        blocks: used.clamp(1, blocks) as u8,
        is_fused: true,
        ..Plan::new(algorithm, chunk_bytes, stripes)
    };

    // In LL bytes per block.
    let cost = |longest: usize, shots: usize| {
        let fits = limits.allows_ll(call.collective) && longest <= local.ll_slot_bytes / 2;
        fits.then(|| shots * (ranks - 1) * longest / blocks + (shots - 1) * SHOT_BYTES)
    };
    let options = [
        (cost(whole, 1).filter(|_| one_shot), OneShot, whole),
        (cost(part, 2).filter(|_| two_shots), TwoShot, part),
    ];
    let has_simple = local.simple_slot_bytes > 0;
    let best = options.into_iter().filter_map(|(cost, it, span)| Some((cost?, it, span))).min();
    if let Some((_, algorithm, span)) = best.filter(|it| it.0 <= SIMPLE_BYTES || !has_simple) {
        let chunk = span.max(1).next_multiple_of(CHUNK_ALIGN);
        return Some(fused(algorithm, Protocol::Ll, chunk, 1, span.div_ceil(LL_BLOCK_BYTES)));
    }
    if !has_simple {
        return None;
    }
    // With two ranks a second shot moves no less between them. It only saves each a pass over
    // half of what it reduces, at the price of one more barrier.
    let saves = ranks > 2 || call.collective.reduces() && whole / blocks > BARRIER_COST_BYTES;
    let (algorithm, span) =
        if two_shots && (saves || !one_shot) { (TwoShot, part) } else { (OneShot, whole) };
    // A second team works while the first is in a barrier, which pays only if there are several rounds.
    let per_block = span.div_ceil(blocks).max(1);
    let teams = if per_block > local.simple_slot_bytes { SIMPLE_TEAMS } else { 1 };
    let piece = even_chunk(per_block.div_ceil(teams), local.simple_slot_bytes);
    let used = span.div_ceil(piece * teams).clamp(1, blocks);
    Some(fused(algorithm, Protocol::Simple, piece * used, teams, used))
}

/// The time of a fused `plan`, in picoseconds. These kernels have no stages to set up.
pub(crate) fn time(plan: Plan, call: &Call, topology: &Topology) -> u128 {
    if ll_schedule::ALGORITHMS.contains(&plan.algorithm) {
        return ll_schedule::time(plan, call, topology);
    }
    let (ranks, costs) = (topology.ranks(), StageCosts::of(plan.protocol));
    let shots = 1 + u128::from(plan.algorithm == TwoShot);
    let sent = shots * (ranks as u128 - 1) * span_bytes(call, ranks, shots == 2) as u128;
    let by_blocks = u128::from(plan.blocks) * u128::from(costs.block_bytes_per_us) / 2;
    let bytes_per_us = by_blocks.min(topology.within().bytes_per_us.into()).max(1);
    let waits = u128::from(StageCosts::LAUNCH_NS) + shots * u128::from(costs.local_hop_ns / 2);
    1000 * waits + 1_000_000 * sent / bytes_per_us
}
