//! Plans short rings and trees within one P2P domain, for settings that rule out one-shot and
//! two-shot. All their messages lie side by side in the fused LL kernel's buffers.

use super::GpuLimits;
use super::fused::{LL_BLOCK_BYTES, SIMPLE_BYTES, span_bytes};
use super::model::StageCosts;
use crate::planning::algorithm::Algorithm::{self, Ring, Tree};
use crate::planning::plan::{Plan, Protocol};
use crate::planning::topology::Topology;
use crate::types::{CHUNK_ALIGN, Call, Collective, Counts};

/// Their messages are single blocks, and they use no scratch.
pub const ALGORITHMS: [Algorithm; 2] = [Ring, Tree];

/// From a store into a peer's memory until that peer's thread has made its own.
const HOP_NS: u128 = 1_000;
/// The bytes that one block receives and passes on in that time.
const HOP_BYTES: usize = 4 << 10;

/// The hops on the longest path, and the most messages that a rank receives.
fn hops_and_messages(algorithm: Algorithm, collective: Collective, ranks: usize) -> [usize; 2] {
    use Collective::*;
    match collective {
        // In one tree a rank has two children and a parent. In the other it has a parent, and at
        // most one child.
        _ if algorithm == Tree => [2 * ranks.ilog2() as usize, 5],
        AllReduce | Barrier => [2 * (ranks - 1); 2],
        Broadcast | Reduce => [ranks - 1, 1],
        _ => [ranks - 1; 2],
    }
}

/// In hops, with each block's traffic counted as such too.
fn cost(plan: Plan, collective: Collective, ranks: usize) -> usize {
    let [hops, messages] = hops_and_messages(plan.algorithm, collective, ranks);
    hops + messages * plan.chunk_bytes / usize::from(plan.blocks) / HOP_BYTES
}

/// The best plan with one of the `allowed` algorithms. Its chunk is a whole block.
pub(crate) fn plan(
    call: &Call,
    limits: &GpuLimits,
    topology: &Topology,
    allowed: impl Fn(Algorithm) -> bool,
) -> Option<Plan> {
    let (ranks, local) = (topology.ranks(), &limits.local);
    if !matches!(call.counts, Counts::Even(_)) || !limits.allows_ll(call.collective) {
        return None;
    }
    let plan = |algorithm: Algorithm| {
        let parts = algorithm.parts(call.collective, topology) as usize;
        let block = span_bytes(call, ranks, false).div_ceil(parts).max(1);
        let block = block.checked_next_multiple_of(CHUNK_ALIGN)?;
        let received =
            block.checked_mul(hops_and_messages(algorithm, call.collective, ranks)[1])?;
        let fits = received <= (ranks * local.ll_slot_bytes).min(2 * SIMPLE_BYTES * local.blocks);
        let blocks = block.div_ceil(LL_BLOCK_BYTES).min(local.blocks) as u8;
        let plan = Plan::new(algorithm, block, 1);
        fits.then_some(Plan { protocol: Protocol::Ll, blocks, is_fused: true, ..plan })
    };
    let plans = ALGORITHMS.into_iter().filter(|it| allowed(*it)).filter_map(plan);
    plans.min_by_key(|plan| cost(*plan, call.collective, ranks))
}

/// The time of `plan`, in picoseconds.
pub(crate) fn time(plan: Plan, call: &Call, topology: &Topology) -> u128 {
    let hops = cost(plan, call.collective, topology.ranks()) as u128;
    1000 * (u128::from(StageCosts::LAUNCH_NS) + hops * HOP_NS)
}
