//! Picks an algorithm, a chunk size and stripes for each call. It uses integers, and only what all
//! ranks agree on, so all pick alike.

mod cost;
mod footprint;
#[doc(hidden)]
pub mod gpu;
mod method;
mod order;
mod phases;
#[cfg(test)]
mod tests;
mod tuning;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use crate::planning::algorithm::Algorithm;
use crate::planning::topology::Topology;
use crate::types::{CHUNK_ALIGN, Call, Collective, Counts, Op};
#[doc(hidden)]
pub use cost::{FOLD_SPEEDUP, SWITCH_NS};
use gpu::GpuLimits;
use method::Method;
pub use tuning::{Rule, Tuning};

pub use crate::types::LinkSpeed;

/// No rank knows all counts of an uneven all-to-all, so it is planned as if each were this long.
const PAIR_BYTES: usize = 16 << 20;

/// How to run one call. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Plan {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The bytes of each block that move in one round. Longer blocks take several rounds.
    pub chunk_bytes: usize,
    /// How many copies of the schedule run in parallel, like NCCL's channels. Copy `c` takes
    /// rounds `c`, `c + stripes` and so on, on links of its own.
    #[doc(alias("channels", "nChannels"))]
    pub stripes: u8,
    /// How a GPU signals that data has arrived. On hosts it is always [`Protocol::Simple`].
    pub protocol: Protocol,
    /// The thread blocks of a GPU's launch, each of which takes a piece of every chunk. On hosts
    /// it is 0.
    #[doc(alias = "CTAs")]
    pub blocks: u8,
    /// Whether a GPU runs a fused kernel, and not the interpreter.
    #[doc(hidden)]
    pub is_fused: bool,
}

impl Plan {
    fn new(algorithm: Algorithm, chunk_bytes: usize, stripes: usize) -> Self {
        let (stripes, protocol) = (stripes as u8, Protocol::Simple);
        Self { algorithm, chunk_bytes, stripes, protocol, blocks: 0, is_fused: false }
    }
}

/// How a GPU signals that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "NCCL_PROTO")]
pub enum Protocol {
    /// Flags inside the data. That doubles the bytes, and saves a fence or the wait for the proxy.
    Ll,
    /// Plain data, and then a signal.
    Simple,
}

/// One of the plans that a call could have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The plan.
    pub plan: Plan,
    /// How long the cost model expects it to take.
    pub time: Duration,
    /// Whether some rank would have so many peers that this plan is only a last resort.
    pub has_many_peers: bool,
}

/// Plans the calls of one communicator.
#[derive(Clone, Debug)]
pub struct Planner {
    topology: Arc<Topology>,
    /// By collective, with those within the peer limits first.
    methods: Vec<Vec<Method>>,
    /// The tuning rules for this topology, sorted by size.
    rules: Vec<Rule>,
    is_reproducible: bool,
    gpu: Option<GpuLimits>,
}

impl Planner {
    /// A planner that may use every algorithm.
    pub fn new(topology: Arc<Topology>) -> Self {
        Self::with_limits(topology, None)
    }

    /// The same for GPUs with up to `blocks` blocks in a launch. `allows_ll` says which
    /// collectives may use the LL protocol.
    #[doc(hidden)]
    pub fn for_gpus(
        topology: Arc<Topology>,
        blocks: usize,
        allows_ll: impl Fn(Collective) -> bool,
    ) -> Self {
        let limits = GpuLimits::new(&topology, blocks, allows_ll);
        Self::with_limits(topology, Some(limits))
    }

    /// What its GPUs have, unless it plans for hosts.
    #[doc(hidden)]
    pub fn gpu_limits(&self) -> Option<&GpuLimits> {
        self.gpu.as_ref()
    }

    /// The same planner without its restrictions and rules.
    #[doc(hidden)]
    #[must_use]
    pub fn unrestricted(&self) -> Self {
        Self::with_limits(self.topology.clone(), self.gpu)
    }

    fn with_limits(topology: Arc<Topology>, gpu: Option<GpuLimits>) -> Self {
        let methods = Collective::ALL.iter().map(|&it| methods(it, &topology, gpu)).collect();
        Self { methods, topology, rules: Vec::new(), is_reproducible: false, gpu }
    }

    /// Reduces each element by one fixed tree over the ranks, whatever the size and the placement.
    /// Of `n` ranks, its left subtree has the largest power of two below `n`. The executor must
    /// combine the sources of each step by the same rule. This overrules other restrictions.
    #[must_use]
    #[doc(alias = "deterministic")]
    pub fn reproducible(mut self) -> Self {
        let is_fixed = |method: &Method| method.algorithm.reduces_in_rank_order();
        for &collective in Collective::ALL.iter().filter(|it| it.reduces()) {
            let allowed = &mut self.methods[collective as usize];
            if !allowed.iter().any(is_fixed) {
                *allowed = methods(collective, &self.topology, self.gpu);
            }
            // A tree across hosts starts at the root's, so its order would depend on the root.
            let has_subtrees = |it: &Method| {
                !collective.is_rooted() && it.algorithm.reduces_in_subtrees(&self.topology)
            };
            allowed.retain(|it| is_fixed(it) || has_subtrees(it));
        }
        Self { is_reproducible: true, ..self }
    }

    /// Whether [`Planner::reproducible`] was asked for.
    pub fn is_reproducible(&self) -> bool {
        self.is_reproducible
    }

    /// Follows those `rules` that are for this many ranks and hosts and name an allowed algorithm.
    #[must_use]
    pub fn with_rules(mut self, rules: &[Rule]) -> Self {
        let shape = (self.topology.ranks(), self.topology.hosts());
        self.rules = rules.iter().filter(|it| (it.ranks, it.hosts) == shape).copied().collect();
        self.rules.sort_by_key(|rule| rule.max_bytes);
        self
    }

    /// Keeps only the algorithms that `allowed` accepts, except for collectives that would be left
    /// with none. All ranks must restrict their planners alike.
    #[must_use]
    pub fn restricted(mut self, allowed: impl Fn(Collective, Algorithm) -> bool) -> Self {
        for (methods, &collective) in self.methods.iter_mut().zip(Collective::ALL) {
            let allowed = |method: &Method| allowed(collective, method.algorithm);
            if methods.iter().any(allowed) {
                methods.retain(allowed);
            }
        }
        self
    }

    /// Uses `algorithm` wherever it can run a call.
    #[must_use]
    pub fn with_algorithm(self, algorithm: Algorithm) -> Self {
        self.restricted(|_, other| other == algorithm)
    }

    /// The topology that plans are for.
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// The plan for `call`, which has passed [`Call::check`]. Sends and receives have no schedule,
    /// and only the chunk size of their plan means anything.
    pub fn plan(&self, call: &Call) -> Plan {
        if let Some(plan) = self.fused(call) {
            return plan;
        }
        let (mut methods, bytes) = (self.allowed(call).peekable(), segment_bytes(call));
        if let Some(method) = self.chosen_by_rule(call, bytes) {
            return method.plan(bytes).0;
        }
        let any_has_few_peers = methods.peek().is_some_and(|first| first.has_few_peers);
        let eligible = methods.take_while(|it| it.has_few_peers == any_has_few_peers);
        let best = eligible.map(|method| method.plan(bytes)).min_by_key(|&(_, time)| time);
        best.map_or_else(|| self.transfer(), |(plan, _)| plan)
    }

    /// Every plan that `call` could have, starting with the one that it gets.
    pub fn candidates(&self, call: &Call) -> Vec<Candidate> {
        let chosen = self.plan(call);
        let timed = |method: &Method| match chosen.is_fused && method.algorithm == chosen.algorithm
        {
            true => (false, (chosen, gpu::fused::time(chosen, call, &self.topology))),
            false => (!method.has_few_peers, method.plan(segment_bytes(call))),
        };
        let mut plans: Vec<_> = self.allowed(call).map(timed).collect();
        plans.sort_by_key(|&(has_many_peers, (plan, time))| (plan != chosen, has_many_peers, time));
        let candidate = |(has_many_peers, (plan, time)): (bool, (Plan, u128))| {
            let time = Duration::from_nanos((time / 1000).try_into().unwrap_or(u64::MAX));
            Candidate { plan, time, has_many_peers }
        };
        plans.into_iter().map(candidate).collect()
    }

    /// How long the cost model expects `call` to take. A send or a receive is taken to cross the
    /// slowest kind of link.
    pub fn predict(&self, call: &Call) -> Duration {
        self.candidates(call).first().map(|chosen| chosen.time).unwrap_or_else(|| {
            let topology = &self.topology;
            let link = if topology.hosts() > 1 { topology.across() } else { topology.within() };
            let micros = segment_bytes(call) as f64 / f64::from(link.bytes_per_us.max(1));
            Duration::from_nanos((f64::from(link.latency_ns) + 1e3 * micros) as u64)
        })
    }

    /// The plan for `call`, if a GPU runs it in a fused kernel. That takes no search.
    #[doc(hidden)]
    #[inline]
    pub fn fused(&self, call: &Call) -> Option<Plan> {
        let limits = self.gpu.as_ref().filter(|it| it.local.ll_slot_bytes > 0)?;
        match self.shots(call.collective) {
            [false, false] => {
                let allowed = |algorithm| self.may_use(call.collective, algorithm);
                gpu::ll_schedule::plan(call, limits, &self.topology, allowed)
            }
            shots => gpu::fused::plan(call, limits, self.topology.ranks(), shots),
        }
    }

    /// Whether `collective` may take one shot, and two.
    #[inline]
    fn shots(&self, collective: Collective) -> [bool; 2] {
        [Algorithm::OneShot, Algorithm::TwoShot].map(|it| self.may_use(collective, it))
    }

    #[inline]
    fn may_use(&self, collective: Collective, algorithm: Algorithm) -> bool {
        self.methods[collective as usize].iter().any(|it| it.algorithm == algorithm)
    }

    fn allowed(&self, call: &Call) -> impl Iterator<Item = &Method> {
        // Narrow floats would be rounded at the top of each subtree, and not just once.
        let is_exact = call.data_type.size() >= 4 && matches!(call.op, Op::Sum | Op::Avg);
        let needs_one_step = self.is_reproducible && call.collective.reduces() && !is_exact;
        let methods = self.methods[call.collective as usize].iter();
        methods.filter(move |it| !needs_one_step || it.algorithm.reduces_in_rank_order())
    }

    fn chosen_by_rule(&self, call: &Call, bytes: usize) -> Option<&Method> {
        let fits = |rule: &&Rule| rule.collective == call.collective && bytes <= rule.max_bytes;
        let algorithm = self.rules.iter().find(fits)?.algorithm;
        self.allowed(call).find(|method| method.algorithm == algorithm)
    }

    fn transfer(&self) -> Plan {
        let limit = self.topology.within().max_message.min(self.topology.across().max_message);
        let peers = if self.gpu.is_some() { 0 } else { self.topology.placement.most - 1 };
        let shared = if peers > 0 { self.topology.shared_message(peers) } else { usize::MAX };
        let chunk_bytes = (shared.min(limit as usize) / CHUNK_ALIGN).max(1) * CHUNK_ALIGN;
        Plan::new(Algorithm::OneShot, chunk_bytes, 1)
    }
}

/// The ways to run `collective`, with those within the peer limits first.
fn methods(collective: Collective, topology: &Topology, gpu: Option<GpuLimits>) -> Vec<Method> {
    let method = |algorithm| Method::new(algorithm, collective, topology, gpu.as_ref());
    let mut methods: Vec<_> = Algorithm::all().filter_map(method).collect();
    methods.sort_by_key(|method| !method.has_few_peers);
    methods
}

fn segment_bytes(call: &Call) -> usize {
    match call.counts {
        Counts::PerPair { .. } => PAIR_BYTES,
        ref counts => counts.longest().saturating_mul(call.data_type.size()),
    }
}
