//! What set-up needs from the job around it.

use std::time::Duration;

use ccl_core::plan::Planner;
use ccl_core::transport::{Identity, LinkClass};
use ccl_core::{Exchange, Result, Topology};

use crate::driver::Device;
use crate::kernel::SyncDomain;
use crate::net::Network;
use crate::p2p::Clique;

/// The settings that concern GPUs.
#[derive(Clone, Debug)]
pub struct Config {
    /// Raises the blocks in a large launch, as far as the GPU has room.
    pub min_blocks: Option<u32>,
    /// Limits the blocks in a launch.
    pub max_blocks: Option<u32>,
    /// Whether ranks may map each other's device memory.
    pub allows_peer_memory: bool,
    /// Whether ranks may share pinned host memory.
    pub allows_host_memory: bool,
    /// Whether ranks on different hosts use NVLink.
    pub fabric: Fabric,
    /// Whether peers map buffers from `cudaMalloc` that were not registered.
    pub shares_cuda_malloc: bool,
    /// Where the kernels run.
    pub sync_domain: SyncDomain,
    /// Whether the launches of a context's communicators run in the order in which they were made.
    pub orders_communicators: bool,
    /// How long a kernel waits for a peer.
    pub timeout: Option<Duration>,
    /// How long the host waits for a peer to share memory.
    pub setup_timeout: Duration,
}

/// The use of NVLink between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// Never.
    Off,
    /// Where it works.
    Automatic,
    /// Set-up fails where it is there and does not work.
    Required,
}

/// What set-up wants to know of this rank's GPU. Finding its NVLinks is slow.
pub struct Inquiry<'a> {
    /// The GPU.
    pub device: &'a Device,
    /// Each rank's host, named by its lowest rank.
    pub hosts: &'a [usize],
    /// Whether its NVLinks to the GPUs of its host matter.
    pub needs_nvlinks: bool,
    /// Whether its clique matters.
    pub needs_clique: bool,
    /// The ranks whose GPUs CUDA shows to this process, and whether NVLink leads to each.
    pub visible: &'a dyn Fn() -> Vec<(usize, bool)>,
}

/// How the job's GPUs are connected. It is the same on all ranks.
pub trait Wiring {
    /// For ranks on two GPUs of one host, the link over which they should use peer access. `None`
    /// if they are too far apart for that.
    fn peer_link(&self, a: usize, b: usize) -> Option<LinkClass>;

    /// The NVLink fabric that the GPU of `rank` is part of.
    fn clique(&self, rank: usize) -> Option<Clique>;
}

/// The job. Unless they say otherwise, methods are called on all ranks together.
pub trait Bootstrap {
    /// What [`Bootstrap::wiring`] finds.
    type Wiring: Wiring;

    /// This rank.
    fn identity(&self) -> &Identity;

    /// The bootstrap all-gather.
    fn exchange(&self) -> impl Exchange;

    /// Probes this rank's links, and gathers those of all others.
    fn wiring(&self, inquiry: &Inquiry<'_>) -> Result<Self::Wiring>;

    /// The transports to other P2P domains. This rank's is named `domain`.
    fn network(&self, domain: [u8; 16], device: &Device) -> Result<Network>;

    /// The planner for ranks whose P2P domains are the hosts of `topology`. `link` gives the path
    /// that two ranks of one domain have got.
    fn planner(
        &self,
        topology: Topology,
        wiring: &Self::Wiring,
        link: &dyn Fn(usize, usize) -> LinkClass,
        blocks: usize,
    ) -> Planner;

    /// Tells the user, unless the process has warned of `topic` before. One rank calls this.
    fn warn(&self, topic: &'static str, text: &str);
}
