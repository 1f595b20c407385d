//! What an algorithm costs in the GPU's interpreter, and its best plan. Times are in picoseconds.

use super::{GpuLimits, HEADER_BYTES, PARTNERS, QUEUES, SHARED_SLOTS};
use crate::planning::algorithm::Algorithm;
use crate::planning::plan::cost::{Flow, Media, Phase};
use crate::planning::plan::footprint::Footprint;
use crate::planning::plan::method::MAX_SCRATCH_BYTES;
use crate::planning::plan::{Plan, Protocol, phases};
use crate::planning::topology::Topology;
use crate::types::{CHUNK_ALIGN, Collective, LinkClass, LinkCost, MIN_LINK_DEPTH};

/// Shorter chunks are not worth another round.
const SMALL_CHUNK: usize = 8 << 10;
/// Four blocks fill a network that is slower than this many bytes per microsecond.
const SLOW_NETWORK: u32 = 16_000;
/// Each link of each stripe takes shared memory, so a rank with more peers gets one stripe.
const STRIPED_PEERS: u32 = 72;
/// Not even one stripe has room for more.
pub(super) const MOST_PEERS: u32 = 400;

/// What the interpreter takes with one protocol. docs/planning.md says how these were measured.
#[derive(Clone, Copy, Debug)]
pub struct StageCosts {
    /// From the start of a stage that sends to a local peer until the peer's next stage starts.
    pub local_hop_ns: u32,
    /// The same for a peer on another host, without the network's own latency.
    pub network_hop_ns: u32,
    /// The payload that one block loads and stores.
    pub block_bytes_per_us: u32,
    /// The bytes on a link for each byte of payload.
    pub expansion: u32,
    /// A block is worth having for this much of a stage's payload.
    piece_bytes: usize,
}

impl StageCosts {
    /// What a launch takes besides its stages.
    pub const LAUNCH_NS: u32 = 5_000;

    /// The costs of `protocol`.
    pub const fn of(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Ll => Self {
                local_hop_ns: 3_000,
                network_hop_ns: 4_500,
                block_bytes_per_us: 5_000,
                expansion: 2,
                piece_bytes: 3 << 10,
            },
            Protocol::Simple => Self {
                local_hop_ns: 6_000,
                network_hop_ns: 11_500,
                block_bytes_per_us: 40_000,
                expansion: 1,
                piece_bytes: 16 << 10,
            },
        }
    }
}

/// Each block's piece of a chunk.
#[inline]
pub fn piece_bytes(chunk_bytes: usize, blocks: usize) -> usize {
    let piece = chunk_bytes.div_ceil(blocks);
    // Longer pieces start on cache lines.
    piece.next_multiple_of(if piece > 1024 { 128 } else { CHUNK_ALIGN })
}

/// What a rank does in one round.
#[derive(Clone, Copy, Debug, Default)]
struct Work {
    latency: u128,
    network_hops: u128,
    /// The proxy's time for its messages.
    posting: u128,
    /// The transfers, for each KiB of a chunk: within the host, through the rank's own NICs if it
    /// has a stripe for each, and through all of the host's.
    local: u128,
    own_nics: u128,
    host_nics: u128,
    /// The chunks that the blocks copy or reduce.
    chunks: u128,
}

impl Work {
    fn add(&mut self, times: u32, phase: &Phase, expansion: u32) {
        let [times, fan, span] = [times, phase.fan, phase.span].map(u128::from);
        let per_kib = times * span * u128::from(expansion) * phase.medium.per_kib;
        self.latency += times * phase.medium.wait;
        if let Some(nics) = phase.medium.nics {
            self.network_hops += times;
            self.posting += times * fan * phase.medium.overhead;
            self.own_nics += fan * per_kib;
            self.host_nics += u128::from(phase.per_host) * per_kib / nics;
        } else {
            self.local += fan * per_kib;
        }
        self.chunks += times * span * fan * (1 + u128::from(phase.duplex));
    }
}

/// One algorithm with one protocol.
#[derive(Clone, Copy, Debug)]
struct Variant {
    protocol: Protocol,
    /// The longest path through a round, and the busiest rank's part in it.
    path: Work,
    busiest: Work,
    /// How long a stripe waits in each round.
    cycle: u128,
}

#[derive(Clone, Debug)]
pub(crate) struct GpuModel {
    algorithm: Algorithm,
    ll: Option<Variant>,
    simple: Variant,
    footprint: Footprint,
    limits: GpuLimits,
    parts: usize,
    most_stripes: usize,
    /// The stripes that it takes to reach a rank's full bandwidth across hosts.
    network_stripes: u128,
    /// More blocks are used only where the slots need them.
    useful_blocks: usize,
    /// The chunks in the largest stage.
    widest: usize,
    is_pipelined: bool,
    is_rooted: bool,
}

impl GpuModel {
    /// `None` if its links, messages or scratch cannot be made to fit.
    pub fn new(
        algorithm: Algorithm,
        collective: Collective,
        topology: &Topology,
        limits: &GpuLimits,
    ) -> Option<Self> {
        let mut footprint = Footprint::of(algorithm, collective, topology);
        if algorithm == Algorithm::Pairwise {
            footprint.near_peers = footprint.near_peers.min(PARTNERS as u32);
            footprint.far_peers = footprint.far_peers.min(PARTNERS as u32);
        }
        if footprint.near_peers + footprint.far_peers > MOST_PEERS {
            return None;
        }
        let is_pipelined = phases::flow(algorithm, collective, topology) == Flow::Pipelined;
        let list =
            |protocol| phases::list(algorithm, collective, topology, &media(topology, protocol));
        let variant = |protocol| {
            let (mut path, mut busiest, mut longest_wait) = (Work::default(), Work::default(), 0);
            for phase in list(protocol) {
                path.add(phase.repeats, &phase, StageCosts::of(protocol).expansion);
                busiest.add(phase.turns, &phase, StageCosts::of(protocol).expansion);
                longest_wait = phase.medium.wait.max(longest_wait);
            }
            let cycle = if is_pipelined { longest_wait } else { path.latency };
            Variant { protocol, path, busiest, cycle }
        };
        let widths =
            list(Protocol::Simple).into_iter().map(|it| it.fan as usize * it.span as usize);
        let is_slow = footprint.far_peers > 0 && topology.across().bytes_per_us < SLOW_NETWORK;
        let channels = usize::from(algorithm.channels());
        let has_stripes = (channels == 1 || footprint.far_peers == 0)
            && footprint.near_peers + footprint.far_peers <= STRIPED_PEERS;
        let model = Self {
            algorithm,
            ll: limits.allows_ll(collective).then(|| variant(Protocol::Ll)),
            simple: variant(Protocol::Simple),
            footprint,
            limits: *limits,
            parts: algorithm.parts(collective, topology) as usize,
            most_stripes: if has_stripes { QUEUES / channels } else { 1 },
            network_stripes: usize::from(topology.across().stripes).clamp(1, QUEUES) as u128,
            useful_blocks: limits.local.interpreter_blocks.min(if is_slow {
                4
            } else {
                usize::MAX
            }),
            widest: widths.max().unwrap_or(1),
            is_pipelined,
            is_rooted: is_pipelined && collective.is_rooted(),
        };
        (model.largest_chunk(1, model.most_stripes) > 0).then_some(model)
    }

    /// The plan for segments of `bytes`, and its time.
    pub fn plan(&self, bytes: usize) -> (Plan, u128) {
        let block = match self.parts {
            1 => bytes.max(1),
            parts => bytes.max(1).div_ceil(parts).next_multiple_of(CHUNK_ALIGN),
        };
        let largest = self.largest_chunk(1, self.most_stripes);
        let in_rounds = |rounds: usize| {
            // All stripes get equally many rounds.
            let stripes = rounds.min(self.most_stripes);
            let chunk = block.div_ceil(rounds.next_multiple_of(stripes));
            let chunk = chunk.next_multiple_of(if chunk > SMALL_CHUNK { 512 } else { CHUNK_ALIGN });
            self.timed(&self.simple, block, chunk.min(largest), stripes)
        };
        let fewest = block.div_ceil(largest);
        let finer = (1..6).map(|halvings| fewest.saturating_mul(1 << halvings));
        let finer = finer.take_while(|rounds| block / rounds >= SMALL_CHUNK).map(in_rounds);
        // Each message has costs that the model misses, so shorter chunks must gain a tenth.
        let coarser = |best: (Plan, u128), other: (Plan, u128)| {
            if other.1 < best.1 - best.1 / 10 { other } else { best }
        };
        let simple = finer.fold(in_rounds(fewest), coarser);
        self.with_ll(block).filter(|ll| ll.1 < simple.1).unwrap_or(simple)
    }

    /// LL takes one round, whose chunk is a whole piece for each block.
    fn with_ll(&self, block: usize) -> Option<(Plan, u128)> {
        let (ll, largest) = (self.ll.as_ref()?, self.largest_chunk(2, 1));
        let blocks = self.blocks(Protocol::Ll, Some(block).filter(|it| *it <= largest)?, 1);
        let piece = piece_bytes(block, blocks);
        let blocks = block.div_ceil(piece);
        let (plan, time) = self.timed(ll, block, piece * blocks, 1);
        let plan = Plan { blocks: blocks as u8, ..plan };
        (plan.chunk_bytes <= largest).then_some((plan, time))
    }

    /// The longest piece that fits a local slot, if each byte takes `expansion`.
    fn largest_piece(&self, expansion: usize) -> usize {
        let piece = self.limits.local.slot_bytes / expansion / self.footprint.span as usize;
        let unit = if piece > 1024 { 128 } else { CHUNK_ALIGN };
        piece / unit * unit
    }

    fn largest_chunk(&self, expansion: usize, stripes: usize) -> usize {
        let Footprint { far_span, scratch_slots, near_peers, far_peers, .. } = self.footprint;
        let slot = self.limits.network_slot_bytes;
        let mut largest = MAX_SCRATCH_BYTES / (stripes * scratch_slots as usize).max(1);
        if near_peers > 0 {
            largest =
                largest.min(self.limits.local.interpreter_blocks * self.largest_piece(expansion));
        }
        if far_peers > 0 {
            // Every link may have to borrow its slots: those to send from, and one to receive into.
            let slots = (MIN_LINK_DEPTH + 1) * stripes * far_peers as usize;
            let borrowed =
                (SHARED_SLOTS * (HEADER_BYTES + slot) / slots / HEADER_BYTES).saturating_sub(1);
            largest =
                largest.min(slot.min(borrowed * HEADER_BYTES) / expansion / far_span as usize);
        }
        largest / CHUNK_ALIGN * CHUNK_ALIGN
    }

    fn blocks(&self, protocol: Protocol, chunk: usize, stripes: usize) -> usize {
        let costs = StageCosts::of(protocol);
        let busy = chunk.saturating_mul(self.widest * stripes).div_ceil(costs.piece_bytes);
        let needed = match self.footprint.near_peers {
            0 => 1,
            _ => chunk.div_ceil(self.largest_piece(costs.expansion as usize)),
        };
        busy.min(chunk.div_ceil(256)).min(self.useful_blocks).max(needed)
    }

    fn timed(&self, variant: &Variant, block: usize, chunk: usize, stripes: usize) -> (Plan, u128) {
        let Variant { protocol, path, busiest, cycle } = *variant;
        let rounds = block.div_ceil(chunk);
        let stripes = stripes.min(rounds);
        let blocks = chunk.div_ceil(piece_bytes(chunk, self.blocks(protocol, chunk, stripes)));
        let plan =
            Plan { protocol, blocks: blocks as u8, ..Plan::new(self.algorithm, chunk, stripes) };

        let (chunk, stripes) = (chunk as u128, stripes as u128);
        let speed = u128::from(StageCosts::of(protocol).block_bytes_per_us);
        // A warp takes as long for a short piece as for a whole tile. With several stripes, each
        // has few warps, and all of them spend time on finding every piece.
        let (tile, finding) = if protocol == Protocol::Ll { (256, 0) } else { (2048, 4096) };
        let piece = (chunk / blocks as u128).max(tile) + (stripes - 1) * finding;
        let moving = |work: Work| work.chunks * piece * 1_000_000 / speed;
        let sending = |work: Work, stripes: u128| {
            let own = work.own_nics * self.network_stripes / stripes.min(self.network_stripes);
            own.max(work.host_nics) * chunk / 1024
        };
        // A stripe has only its share of each block's warps.
        let busy = |work: Work| {
            work.posting
                + sending(work, 1)
                + (stripes * moving(work)).max(work.local * chunk / 1024)
        };
        // Either each stripe's rounds follow each other, or the slowest resource is always busy
        // apart from what comes before its first message and after its last.
        let (rounds, whole_path) = (rounds as u128, path.latency + busy(path));
        let round = cycle + busy(if self.is_pipelined { busiest } else { path });
        let loads = [busiest.posting, sending(busiest, stripes), busiest.local * chunk / 1024];
        let (load, hops) = (loads.into_iter().fold(0, u128::max), path.network_hops.max(1));
        let rest = whole_path.saturating_sub(load);
        // Stripes that start together queue at the first hop and at the last.
        let (queued, exposed) = match self.is_pipelined {
            true => (load, rest),
            false => ((2 * load / hops).min(load), rest / hops),
        };
        let by_stripes =
            (rounds.div_ceil(stripes) - 1).saturating_mul(round).min(u128::MAX / 4) + whole_path;
        let by_load = rounds.saturating_mul(load).min(u128::MAX / 4) + exposed;
        let mut time = by_load.max(by_stripes + (stripes - 1) * queued);
        if self.is_rooted {
            // A rank that has passed its data on starts its next call, so a run of calls pays for
            // only a part of the path.
            time -= whole_path.saturating_sub(round) * 2 / 3;
        }
        (plan, 1000 * u128::from(StageCosts::LAUNCH_NS) + time)
    }
}

/// The topology's links, with a whole hop of `protocol` as their wait.
fn media(topology: &Topology, protocol: Protocol) -> Media {
    let (costs, mut within) = (StageCosts::of(protocol), topology.within());
    if within.class == LinkClass::HostMemory {
        // Kernels reach host memory over the bus, and each byte crosses it twice.
        within = LinkCost::typical(LinkClass::Pcie);
        within.bytes_per_us /= 2;
    }
    let mut media = Media { partners: PARTNERS as u32, ..Media::with_links(topology, within) };
    // The hops were measured within one GPU.
    let farther =
        within.latency_ns.saturating_sub(LinkCost::typical(LinkClass::SameCard).latency_ns);
    for medium in [&mut media.any, &mut media.ring, &mut media.cube] {
        medium.wait = 1000 * (u128::from(costs.local_hop_ns) + u128::from(farther));
    }
    let latency = u128::from(topology.across().latency_ns);
    media.across.wait = 1000 * (u128::from(costs.network_hop_ns) + latency);
    media
}
