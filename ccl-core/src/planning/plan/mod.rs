//! Picks an algorithm, a chunk size and stripes for each call. It uses integers, and only what all
//! ranks agree on, so all pick alike.

mod cost;
mod footprint;
mod method;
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
use cost::Media;
#[doc(hidden)]
pub use cost::{FOLD_SPEEDUP, SWITCH_NS};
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
}

impl Planner {
    /// A planner that may use every algorithm.
    pub fn new(topology: Arc<Topology>) -> Self {
        let methods = Collective::ALL.iter().map(|&it| methods(it, &topology)).collect();
        Self { methods, topology, rules: Vec::new(), is_reproducible: false }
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
                *allowed = methods(collective, &self.topology);
            }
            allowed.retain(|it| is_fixed(it) || it.algorithm.reduces_in_subtrees(&self.topology));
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
        let timed = |method: &Method| (!method.has_few_peers, method.plan(segment_bytes(call)));
        let mut plans: Vec<_> = self.allowed(call).map(timed).collect();
        let chosen = self.plan(call);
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
        let chunk_bytes = (limit as usize / CHUNK_ALIGN).max(1) * CHUNK_ALIGN;
        Plan { algorithm: Algorithm::OneShot, chunk_bytes, stripes: 1 }
    }
}

/// The ways to run `collective`, with those within the peer limits first.
fn methods(collective: Collective, topology: &Topology) -> Vec<Method> {
    let media = Media::new(topology);
    let method = |algorithm| Method::new(algorithm, collective, topology, &media);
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
