//! Plans one launch for several fused calls, whose spans then move as if they were one call's.

use alloc::vec::Vec;

use super::fused::{
    self, BARRIER_COST_BYTES, LL_BLOCK_BYTES, LL_ROW_BYTES, ROW_BYTES, SHOT_BYTES, SIMPLE_BYTES,
    buffer_bytes, even_chunk, span_bytes,
};
use super::{GpuLimits, SIMPLE_TEAMS};
use crate::planning::algorithm::Algorithm::{self, OneShot, TwoShot};
use crate::planning::plan::{Plan, Planner, Protocol};
use crate::types::{Call, Counts};

/// The most calls in a launch.
pub const MAX_CALLS: usize = 64;
/// A longer call gains little from sharing a launch, and alone it may have direct access.
pub const MAX_CALL_BYTES: usize = 4 << 20;
/// A warp takes as long for a shorter chunk.
const SMALLEST_CHUNK: usize = 4 << 10;

/// How the calls run together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupPlan {
    pub protocol: Protocol,
    /// What one warp moves of each span at a time with LL, or one team with Simple.
    pub chunk_bytes: usize,
    pub blocks: usize,
    pub teams: usize,
    /// Whether calls that have the choice take two shots.
    prefers_two_shots: bool,
}

/// One of the calls.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Its plan as a lone call.
    pub alone: Plan,
    /// Its algorithm and its longest span, in a group that prefers one shot and in one that prefers two.
    choices: [(Algorithm, usize); 2],
}

impl Member {
    /// Its algorithm under `plan`, and its chunks.
    #[inline]
    pub fn under(&self, plan: &GroupPlan) -> (Algorithm, usize) {
        let (algorithm, span) = self.choices[usize::from(plan.prefers_two_shots)];
        (algorithm, span.div_ceil(plan.chunk_bytes))
    }
}

/// The sums over all calls, for one preference of shots.
#[derive(Clone, Copy, Default)]
struct Totals {
    span_bytes: usize,
    /// What the spans take of an LL slot, and the same for each shot.
    ll_bytes: usize,
    ll_shot_bytes: usize,
}

/// Collects the calls of a launch. Its plan depends on nothing but their signatures.
pub struct GroupPlanner<'a> {
    planner: &'a Planner,
    limits: &'a GpuLimits,
    members: Vec<Member>,
    totals: [Totals; 2],
    allows_ll: bool,
}

impl<'a> GroupPlanner<'a> {
    /// `None` unless `planner` has fused kernels.
    pub fn new(planner: &'a Planner) -> Option<Self> {
        let limits = planner.gpu_limits().filter(|it| it.local.ll_slot_bytes > 0)?;
        let members = Vec::with_capacity(MAX_CALLS);
        Some(Self { planner, limits, members, totals: Default::default(), allows_ll: true })
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Adds the collective `call`, if it can share the launch.
    #[inline]
    pub fn add(&mut self, call: &Call) -> bool {
        let ranks = self.planner.topology().ranks();
        let is_short =
            matches!(call.counts, Counts::Even(_)) && buffer_bytes(call, ranks) <= MAX_CALL_BYTES;
        let shots @ [one_shot, two_shots] = self.planner.shots(call.collective);
        let may_join = is_short && self.members.len() < MAX_CALLS && (one_shot || two_shots);
        let alone = may_join.then(|| fused::plan(call, self.limits, ranks, shots));
        let Some(alone) = alone.flatten() else { return false };

        let gains = ranks > 2 || call.collective.reduces();
        let choices = [!one_shot, two_shots && (gains || !one_shot)].map(|splits| {
            (if splits { TwoShot } else { OneShot }, span_bytes(call, ranks, splits))
        });
        let mut totals = self.totals;
        for (total, (algorithm, span)) in totals.iter_mut().zip(choices) {
            let padded = span.next_multiple_of(LL_ROW_BYTES);
            total.span_bytes += span;
            total.ll_bytes += padded;
            total.ll_shot_bytes += padded << usize::from(algorithm == TwoShot);
        }
        let fits = self.has_simple() || totals.iter().any(|it| self.fits_ll(it));
        if fits {
            self.members.push(Member { alone, choices });
            self.totals = totals;
            self.allows_ll &= self.limits.allows_ll(call.collective);
        }
        fits
    }

    pub fn plan(&self) -> GroupPlan {
        self.with_ll().unwrap_or_else(|| self.with_simple())
    }

    fn has_simple(&self) -> bool {
        self.limits.local.simple_slot_bytes > 0
    }

    fn fits_ll(&self, totals: &Totals) -> bool {
        self.allows_ll && totals.ll_bytes <= self.limits.local.ll_slot_bytes / 2
    }

    fn with_ll(&self) -> Option<GroupPlan> {
        let (peers, blocks) = (self.planner.topology().ranks() - 1, self.limits.local.blocks);
        let option = |(shot, totals): (usize, &Totals)| {
            let cost = peers * totals.ll_shot_bytes / blocks + shot * SHOT_BYTES;
            self.fits_ll(totals).then_some((cost, shot, totals.ll_bytes))
        };
        let (cost, shot, bytes) = self.totals.iter().enumerate().filter_map(option).min()?;
        // With Simple, even the shortest call takes a team's round.
        let rounds = self.members.len().div_ceil(blocks * SIMPLE_TEAMS);
        (cost <= rounds * SIMPLE_BYTES || !self.has_simple()).then_some(GroupPlan {
            protocol: Protocol::Ll,
            chunk_bytes: LL_ROW_BYTES,
            blocks: bytes.div_ceil(LL_BLOCK_BYTES).clamp(1, blocks),
            teams: 1,
            prefers_two_shots: shot == 1,
        })
    }

    fn with_simple(&self) -> GroupPlan {
        let (blocks, slot) = (self.limits.local.blocks, self.limits.local.simple_slot_bytes);
        let prefers_two_shots = self.planner.topology().ranks() > 2
            || self.totals[0].span_bytes / blocks > BARRIER_COST_BYTES;
        let (bytes, calls) =
            (self.totals[usize::from(prefers_two_shots)].span_bytes, self.members.len());
        let teams = if bytes / blocks > slot || calls > blocks { SIMPLE_TEAMS } else { 1 };
        let (all_teams, per_team) = (teams * blocks, bytes.div_ceil(teams * blocks).max(1));
        let rounds = per_team.div_ceil(slot).max(calls.div_ceil(all_teams));
        let chunk_bytes = even_chunk(per_team, slot).max(SMALLEST_CHUNK).min(slot);
        let mut plan =
            GroupPlan { protocol: Protocol::Simple, chunk_bytes, blocks, teams, prefers_two_shots };
        // Each call's last chunk is short, which should not add a round.
        let chunks =
            |plan: &GroupPlan| self.members.iter().map(|it| it.under(plan).1).sum::<usize>();
        while plan.chunk_bytes < slot && chunks(&plan) > rounds * all_teams {
            plan.chunk_bytes = (plan.chunk_bytes * 5 / 4).next_multiple_of(ROW_BYTES).min(slot);
        }
        plan
    }
}
