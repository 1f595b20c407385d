//! What measurements on a cluster say, in place of the transports' estimates and the cost model.

use alloc::vec::Vec;

use crate::Collective;
use crate::algorithm::Algorithm;
use crate::transport::LinkCost;

/// The measurements of one cluster. All ranks must have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tuning {
    /// The links within a host.
    pub within: LinkSpeed,
    /// The links between hosts.
    pub across: LinkSpeed,
    /// Choices that overrule the cost model. Of those that fit a call, the one with the least
    /// `max_bytes` counts.
    pub rules: Vec<Rule>,
}

/// Those figures of a [`LinkCost`] that were measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct LinkSpeed {
    pub latency_ns: Option<u32>,
    pub overhead_ns: Option<u32>,
    pub bytes_per_us: Option<u32>,
}

impl LinkSpeed {
    /// `cost`, with the measured figures in place of its own.
    pub fn applied_to(self, cost: LinkCost) -> LinkCost {
        LinkCost {
            latency_ns: self.latency_ns.unwrap_or(cost.latency_ns),
            overhead_ns: self.overhead_ns.unwrap_or(cost.overhead_ns),
            bytes_per_us: self.bytes_per_us.unwrap_or(cost.bytes_per_us),
            ..cost
        }
    }
}

/// The algorithm for one collective, in communicators of one shape, up to some size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rule {
    /// The calls that it is for.
    pub collective: Collective,
    /// The communicator's ranks.
    pub ranks: usize,
    /// The hosts that they are on.
    pub hosts: usize,
    /// The longest segment that it is for: NCCL's `count`, in bytes.
    pub max_bytes: usize,
    /// What to use.
    pub algorithm: Algorithm,
}

impl Rule {
    /// A rule for calls of any size.
    pub fn new(collective: Collective, ranks: usize, hosts: usize, algorithm: Algorithm) -> Self {
        Self { collective, ranks, hosts, max_bytes: usize::MAX, algorithm }
    }
}
