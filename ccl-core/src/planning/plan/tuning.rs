//! Measurements of a cluster, which override the transports' estimates and the cost model.

use alloc::vec::Vec;

use crate::planning::algorithm::Algorithm;
use crate::types::{Collective, LinkSpeed};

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
    /// The algorithm to use.
    pub algorithm: Algorithm,
}

impl Rule {
    /// A rule for calls of any size.
    pub fn new(collective: Collective, ranks: usize, hosts: usize, algorithm: Algorithm) -> Self {
        Self { collective, ranks, hosts, max_bytes: usize::MAX, algorithm }
    }
}
