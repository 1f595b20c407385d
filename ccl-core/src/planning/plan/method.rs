//! One algorithm for one collective, prepared so that planning a call is a little arithmetic.

use alloc::boxed::Box;

use super::cost::{Estimate, Media, hidden_fold_bytes};
use super::footprint::Footprint;
use super::gpu::{GpuLimits, GpuModel};
use super::{Plan, phases};
use crate::planning::algorithm::Algorithm;
use crate::planning::topology::Topology;
use crate::types::{CHUNK_ALIGN, Collective, LinkClass, LinkCost};

/// A rank's scratch, over all stripes.
pub(super) const MAX_SCRATCH_BYTES: usize = 4 << 20;

/// Each network link may use a file descriptor, and a process may have only 256 for all its calls.
pub(super) const MAX_NETWORK_LINKS: u32 = 48;

/// Each peer costs memory for its links.
const MAX_PEERS: u32 = 72;

/// Chunks are not made smaller than these for the sake of stripes, or of pipelining.
const SMALL_CHUNK: usize = 4 << 10;
const PIPELINED_CHUNK: usize = 16 << 10;

/// A stripe is worthwhile once its chunk's transfer time is this many times the message overhead.
const STRIPE_PAYOFF: u64 = 4;

#[derive(Clone, Debug)]
pub(super) struct Method {
    pub algorithm: Algorithm,
    /// Whether it keeps within the limits on peers.
    pub has_few_peers: bool,
    model: Model,
}

#[derive(Clone, Debug)]
enum Model {
    Host(HostModel),
    Gpu(Box<GpuModel>),
}

#[derive(Clone, Debug)]
struct HostModel {
    algorithm: Algorithm,
    /// For segments of up to `cached_bytes`, and for longer ones.
    estimates: [Estimate; 2],
    cached_bytes: usize,
    parts: usize,
    largest_chunk: usize,
    most_stripes: usize,
    least_striped_chunk: usize,
}

impl Method {
    /// `None` if the algorithm does not apply, or its messages or scratch cannot be made to fit.
    pub fn new(
        algorithm: Algorithm,
        collective: Collective,
        topology: &Topology,
        gpu: Option<&GpuLimits>,
    ) -> Option<Self> {
        if !algorithm.applies(collective, topology) {
            return None;
        }
        let footprint @ Footprint { near_peers, far_peers, .. } =
            Footprint::of(algorithm, collective, topology);
        let has_few_peers = network_peers(footprint, topology) <= MAX_NETWORK_LINKS
            && near_peers + far_peers <= MAX_PEERS;
        let model = match gpu {
            Some(gpu) => Model::Gpu(GpuModel::new(algorithm, collective, topology, gpu)?.into()),
            None => Model::Host(HostModel::new(algorithm, collective, topology)?),
        };
        Some(Self { algorithm, has_few_peers, model })
    }

    /// The plan for segments of `bytes`, and its time in picoseconds.
    #[inline]
    pub fn plan(&self, bytes: usize) -> (Plan, u128) {
        match &self.model {
            Model::Host(model) => model.plan(bytes),
            Model::Gpu(model) => model.plan(bytes),
        }
    }
}

fn network_peers(footprint: Footprint, topology: &Topology) -> u32 {
    let on_network = |cost: LinkCost, peers| u32::from(cost.class == LinkClass::Network) * peers;
    on_network(topology.within(), footprint.near_peers)
        + on_network(topology.across(), footprint.far_peers)
}

impl HostModel {
    fn new(algorithm: Algorithm, collective: Collective, topology: &Topology) -> Option<Self> {
        let media = Media::new(topology);
        let footprint @ Footprint { span, scratch_slots, near_peers, far_peers, .. } =
            Footprint::of(algorithm, collective, topology);
        let (within, across) = (topology.within(), topology.across());
        let slowest = if far_peers > 0 { across } else { within };
        let other = if near_peers > 0 { within } else { slowest };

        let network_peers = network_peers(footprint, topology);
        // Executors keep one channel for sends and receives.
        let most_stripes = u32::from(slowest.stripes.max(other.stripes))
            .min(((u8::MAX - 1) / algorithm.channels()).into())
            .min(MAX_NETWORK_LINKS.checked_div(network_peers).unwrap_or(u32::MAX))
            .max(1) as usize;
        // In flat algorithms the spans double from peer to peer, so they add up to little.
        let to_each = if matches!(algorithm, Algorithm::TwoLevel(..)) { span as usize } else { 1 };
        let shared = if near_peers > 0 { topology.shared_message(near_peers) } else { usize::MAX };
        let largest_chunk = (slowest.best_message as usize)
            .min(shared / to_each)
            .max(CHUNK_ALIGN)
            .min((slowest.max_message.min(other.max_message) / span) as usize)
            .min(MAX_SCRATCH_BYTES / (most_stripes * scratch_slots as usize).max(1));
        let while_handling =
            u64::from(slowest.overhead_ns) * u64::from(slowest.bytes_per_us) / 1000;
        let least_striped =
            (STRIPE_PAYOFF * while_handling / most_stripes as u64).min(u32::MAX.into());

        (largest_chunk >= CHUNK_ALIGN).then(|| Self {
            algorithm,
            estimates: [media.in_cache(), media]
                .map(|it| phases::estimate(algorithm, collective, topology, &it)),
            cached_bytes: hidden_fold_bytes(topology),
            parts: algorithm.parts(collective, topology) as usize,
            largest_chunk: largest_chunk / CHUNK_ALIGN * CHUNK_ALIGN,
            most_stripes,
            least_striped_chunk: (least_striped as usize).max(SMALL_CHUNK),
        })
    }

    #[inline]
    fn plan(&self, bytes: usize) -> (Plan, u128) {
        let block = if self.parts == 1 { bytes } else { bytes.div_ceil(self.parts) };
        let estimate = &self.estimates[usize::from(bytes > self.cached_bytes)];
        let mut chunk = self.largest_chunk;
        if block > SMALL_CHUNK {
            chunk = chunk.min(estimate.best_chunk(block).max(PIPELINED_CHUNK));
            if self.most_stripes > 1 {
                let striped = block.div_ceil(self.most_stripes).max(self.least_striped_chunk);
                chunk = chunk.min(striped.next_multiple_of(CHUNK_ALIGN));
            }
        }
        let rounds = if block <= chunk { 1 } else { block.div_ceil(chunk) };
        let stripes = rounds.min(self.most_stripes);
        (Plan::new(self.algorithm, chunk, stripes), estimate.time(block, chunk, rounds, stripes))
    }
}
