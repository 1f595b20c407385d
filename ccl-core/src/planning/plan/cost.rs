//! The cost model's arithmetic: what phases of messages add up to. Times are in picoseconds.

use crate::planning::topology::Topology;
use crate::types::{LinkClass, LinkCost, MIN_LINK_DEPTH};

/// The delay, in nanoseconds, for each other rank that runs first on a shared core.
pub const SWITCH_NS: u32 = 1_500;

/// A reduction reads its sources this many times faster than links within a host move them.
pub const FOLD_SPEEDUP: u32 = 4;

/// Up to this length of a call's segment, reducing hides behind the transfers within a host.
pub(super) fn hidden_fold_bytes(topology: &Topology) -> usize {
    // A socket or a switch between ranks hides more than shared memory between two cores does.
    let is_quick =
        topology.within().class == LinkClass::HostMemory && topology.ranks_per_core() == 1;
    if is_quick { 64 << 10 } else { 1 << 20 }
}

/// A time that grows with the length of a block.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Linear {
    pub fixed: u128,
    pub per_kib: u128,
}

impl Linear {
    fn add(&mut self, times: u128, other: Self) {
        self.fixed += times * other.fixed;
        self.per_kib += times * other.per_kib;
    }

    /// The larger of the two in each term, clamped so that products with a length cannot overflow.
    fn max(self, other: Self) -> Self {
        let max = |a: u128, b: u128| a.max(b).min(u64::MAX.into());
        Self { fixed: max(self.fixed, other.fixed), per_kib: max(self.per_kib, other.per_kib) }
    }
}

/// One kind of link.
#[derive(Clone, Copy)]
pub(super) struct Medium {
    /// The part of the latency in which neither end is busy.
    pub wait: u128,
    pub overhead: u128,
    pub per_kib: u128,
    /// For links between hosts, how many of them one host can drive at full speed.
    pub nics: Option<u128>,
    /// Whether each stripe has a processor of its own, as thread blocks do.
    is_parallel: bool,
}

/// The links of a topology, by the kind of algorithm that uses them.
#[derive(Clone, Copy)]
pub(super) struct Media {
    /// Between any two ranks of a host.
    pub any: Medium,
    pub ring: Medium,
    pub cube: Medium,
    pub across: Medium,
    /// For each source of a reduction.
    pub fold_per_kib: u128,
    /// How many partners of a pairwise exchange the executor serves together.
    pub partners: u32,
}

impl Media {
    pub fn new(topology: &Topology) -> Self {
        Self::with_links(topology, topology.within())
    }

    /// With `within` in place of the topology's links within hosts.
    pub fn with_links(topology: &Topology, within: LinkCost) -> Self {
        let switches = u128::from(SWITCH_NS) * 1000 * (topology.ranks_per_core() as u128 - 1);
        let medium = |cost: LinkCost, nics| Medium {
            wait: u128::from(cost.latency_ns.saturating_sub(cost.overhead_ns.saturating_mul(2)))
                * 1000
                + switches,
            overhead: u128::from(cost.overhead_ns) * 1000,
            per_kib: 1_024_000_000 / u128::from(cost.bytes_per_us.max(1)),
            nics,
            is_parallel: cost.class <= LinkClass::Pcie,
        };
        let local = |class: LinkClass, is_ring: bool| {
            // In a partial mesh, `within` is the cost of the pairs that have no NVLink.
            let is_faster = class <= LinkClass::NvLink && within.class > LinkClass::NvLink;
            let cost = if is_faster { LinkCost::typical(class) } else { within };
            let mut medium = medium(cost, None);
            // A ring crosses each PCIe uplink once. Other patterns send half the host through one.
            if cost.class == LinkClass::Pcie && !is_ring {
                medium.per_kib *= u128::from(topology.placement.most.div_ceil(2));
            }
            medium
        };
        let ring = local(topology.ring_class, true);
        Self {
            any: local(within.class, false),
            ring,
            partners: 1,
            fold_per_kib: ring.per_kib / u128::from(FOLD_SPEEDUP),
            cube: local(topology.cube_class, false),
            across: medium(topology.across(), Some(topology.nics_per_host() as u128)),
        }
    }

    /// The same, for a call of at most [`hidden_fold_bytes`].
    pub fn in_cache(self) -> Self {
        Self { fold_per_kib: if self.ring.is_parallel { self.fold_per_kib } else { 0 }, ..self }
    }
}

/// Messages that travel at the same time, as the busiest rank sees them.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    pub medium: Medium,
    /// How many messages it sends, or receives.
    pub fan: u32,
    /// Whether it does both.
    pub duplex: bool,
    /// Whether it reduces what it receives.
    pub folds: bool,
    /// The blocks in each message.
    pub span: u32,
    /// How often the phase comes up on the longest path.
    pub repeats: u32,
    /// How often one rank takes part in it.
    pub turns: u32,
    /// The messages that pass one host's interfaces in one direction, each time.
    pub per_host: u64,
    /// The messages of all ranks, each time.
    pub in_job: u64,
}

/// How one round follows another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    /// A round starts when the one before has ended.
    Lockstep,
    /// Rounds follow each other down a path, at the rate of its busiest rank.
    Pipelined,
}

/// The time that an algorithm takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The first round.
    pub first: Linear,
    /// The work in each later round.
    pub later: Linear,
    /// The waiting in each later round, which stripes overlap.
    pub wait: u128,
}

impl Estimate {
    /// For blocks of `bytes`, in `rounds` of `chunk` bytes that are spread over `stripes`.
    #[inline]
    pub fn time(&self, bytes: usize, chunk: usize, rounds: usize, stripes: usize) -> u128 {
        let first = bytes.min(chunk);
        let waits = if stripes == 1 { rounds - 1 } else { (rounds - 1) / stripes };
        self.first.fixed
            + (self.first.per_kib * first as u128 + self.later.per_kib * (bytes - first) as u128)
                / 1024
            + self.later.fixed * (rounds - 1) as u128
            + self.wait * waits as u128
    }

    /// Small chunks fill a pipeline sooner, and large ones need fewer messages.
    #[inline]
    pub fn best_chunk(&self, bytes: usize) -> usize {
        match self.first.per_kib.saturating_sub(self.later.per_kib) {
            0 => usize::MAX,
            fill => {
                let square =
                    ((self.later.fixed + self.wait) * 1024 / fill).saturating_mul(bytes as u128);
                1 << (square.max(1).ilog2().div_ceil(2)).min(30)
            }
        }
    }
}

/// Adds up the phases of one round.
pub(super) struct CostSum {
    fold_per_kib: u128,
    /// Work and waiting on the longest path.
    path: Linear,
    path_wait: u128,
    longest_wait: u128,
    /// The busiest rank's work, within hosts and between them.
    busiest: [Linear; 2],
    /// All ranks' work.
    total: Linear,
}

impl CostSum {
    pub fn new(media: &Media) -> Self {
        Self {
            fold_per_kib: media.fold_per_kib,
            path: Linear::default(),
            path_wait: 0,
            longest_wait: 0,
            busiest: Default::default(),
            total: Linear::default(),
        }
    }

    pub fn add(&mut self, phase: Phase) {
        let Medium { mut wait, mut overhead, mut per_kib, nics, is_parallel } = phase.medium;
        let [fan, span, repeats] = [phase.fan, phase.span, phase.repeats].map(u128::from);
        // Processors move the bytes within a host, and each end of a link does half the work.
        let is_copied = nics.is_none() && !is_parallel;
        if is_copied && span > 1 {
            // Several blocks in one message have to be packed, so they cannot go zero-copy.
            per_kib += per_kib / 4;
        }
        let moved = fan * per_kib / if is_copied && !phase.duplex { 2 } else { 1 };
        let queued = nics.map_or(0, |nics| u128::from(phase.per_host) * per_kib / nics);
        let fold = if phase.folds { self.fold_per_kib } else { 0 };
        // Data from a network is read once anyway, so one reduction adds no pass over it.
        let passes = if nics.is_some() { fan - 1 } else { fan + 1 };
        let per_rank = span * (queued.max(moved) + passes * fold);
        let (own, other) = if phase.duplex { (2 * fan, 0) } else { (fan, 1) };
        if is_parallel {
            wait += (own + other) * core::mem::take(&mut overhead);
        }

        self.path.add(repeats, Linear { fixed: (own + other) * overhead, per_kib: per_rank });
        self.path_wait += repeats * wait;
        self.longest_wait = self.longest_wait.max(wait);
        let turn = Linear { fixed: own * overhead, per_kib: per_rank };
        self.busiest[usize::from(nics.is_some())].add(phase.turns.into(), turn);
        let message = Linear { fixed: 2 * overhead, per_kib: span * (per_kib + fold) };
        self.total.add(repeats * u128::from(phase.in_job), message);
    }

    pub fn finish(self, flow: Flow, topology: &Topology) -> Estimate {
        let per_core =
            |total: u128| total * topology.ranks_per_core() as u128 / topology.ranks() as u128;
        let core =
            Linear { fixed: per_core(self.total.fixed), per_kib: per_core(self.total.per_kib) };
        let [within, across] = self.busiest;
        let (later, wait) = match flow {
            Flow::Lockstep => (self.path, self.path_wait),
            Flow::Pipelined => (
                Linear { fixed: within.fixed + across.fixed, ..within.max(across) },
                self.longest_wait / MIN_LINK_DEPTH as u128,
            ),
        };
        let mut first = self.path.max(core);
        first.fixed += self.path_wait;
        Estimate { first, later: later.max(core), wait: wait.min(u64::MAX.into()) }
    }
}
