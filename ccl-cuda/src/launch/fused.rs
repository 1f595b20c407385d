//! Prepares collectives for the fused kernels, which see a call as spans to and from each rank.

use bytemuck::Zeroable;
use ccl_core::algorithm::Algorithm;
use ccl_core::plan::gpu::fused::{even_chunk, span_bytes};
use ccl_core::plan::{Plan, Protocol};
use ccl_core::{Call, Counts, ExhaustiveCollective, Op, RawBuffers, Side};

use crate::kernel::abi::{self, EVERY_RANK, MAX_THREADS, NO_RANK, WARP, access, pattern};
use crate::kernel::{BufferLayout, Grid};
use crate::launch::Links;
use crate::p2p::{PeerWrites, Sharing, Usage};

/// Direct access needs rounds only so that ranks read the same bytes at about the same time. Each
/// drains a block's loads and stores, so the fewer the blocks, the longer their chunks.
const DIRECT_ROUND_BYTES: usize = 8 << 20;

#[inline]
pub fn domain(Links { symmetric, layout, domain, local_rank, .. }: &Links) -> abi::Domain {
    abi::Domain {
        ll: symmetric.at(0, layout.ll()),
        staging: symmetric.at(0, layout.staging()),
        epochs: symmetric.at(0, BufferLayout::BARRIERS),
        rank_stride: symmetric.stride as u64,
        ll_slot_bytes: layout.ll_slot_bytes as u32,
        slot_bytes: layout.simple_slot_bytes as u32,
        rank: *local_rank as u32,
        ranks: domain.len() as u16,
        max_blocks: layout.params.blocks as u16,
    }
}

/// How `rank` runs `call` with one of the two fused algorithms.
#[inline]
pub fn routing(call: &Call, algorithm: Algorithm, rank: usize) -> abi::Routing {
    use ExhaustiveCollective::*;
    let (own, root, collective) = (rank as u8, call.root as u8, call.collective.exhaustive());
    let splits = algorithm == Algorithm::TwoShot;
    let (pattern, sends_to, receives_from) = match collective {
        _ if splits => (pattern::TWO_SHOTS, EVERY_RANK, EVERY_RANK),
        AllReduce | ReduceScatter => (pattern::ONE_SHOT, EVERY_RANK, own),
        Reduce => (pattern::ONE_SHOT, root, own),
        AllGather => (pattern::REPLICATE, EVERY_RANK, EVERY_RANK),
        Gather => (pattern::EXCHANGE, root, EVERY_RANK),
        Broadcast | Scatter => (pattern::EXCHANGE, EVERY_RANK, root),
        AllToAll | Barrier | Send | Receive => (pattern::EXCHANGE, EVERY_RANK, EVERY_RANK),
    };
    let (contributor, receiver) = match collective {
        Reduce if splits => (EVERY_RANK, root),
        AllReduce if splits => (EVERY_RANK, EVERY_RANK),
        Broadcast if splits => (root, EVERY_RANK),
        AllReduce | Reduce | ReduceScatter => (EVERY_RANK, NO_RANK),
        AllGather => (own, EVERY_RANK),
        Broadcast | Gather | Scatter | AllToAll | Barrier | Send | Receive => (own, NO_RANK),
    };
    let is_divided = |side| u8::from(splits || call.collective.is_per_rank(side));
    let divided_sides = is_divided(Side::Input) | is_divided(Side::Output) << 1;
    abi::Routing { pattern, sends_to, receives_from, contributor, receiver, divided_sides }
}

/// The input and the output, or null for one that `rank` does not use.
#[inline]
pub fn used_buffers(call: &Call, buffers: RawBuffers, rank: usize) -> [u64; 2] {
    [(Side::Input, buffers.input as u64), (Side::Output, buffers.output as u64)]
        .map(|(side, start)| if call.uses(side, rank) { start } else { 0 })
}

/// The arguments that both kernels for one call have, without the completion record, the signature
/// and uneven ends.
#[inline]
pub fn arguments(
    call: &Call,
    buffers: RawBuffers,
    arithmetic: abi::Arithmetic,
    plan: Plan,
    links: &Links,
) -> (abi::Fused, Grid) {
    let (rank, ranks) = (links.local_rank, links.domain.len());
    let routing = routing(call, plan.algorithm, rank);
    let splits = routing.pattern == pattern::TWO_SHOTS;
    let longest = span_bytes(call, ranks, splits);
    let end = match &call.counts {
        Counts::Even(_) if !splits => usize::MAX,
        counts => counts.segment(Side::Input, rank).len() * call.data_type.size(),
    };
    let [input, output] = used_buffers(call, buffers, rank);
    let (longest, end) = (longest as u64, end as u64);
    let work = abi::Work { input, output, longest, end, arithmetic, routing, unused: 0 };

    let (is_ll, blocks) = (plan.protocol == Protocol::Ll, u32::from(plan.blocks));
    let chunk_bytes = if is_ll { abi::LL_ROW_BYTES } else { plan.chunk_bytes / blocks as usize };
    let mut chunking = abi::Chunking {
        chunks: longest.div_ceil(chunk_bytes as u64) as u32,
        chunk_bytes: chunk_bytes as u32,
        blocks: plan.blocks,
        teams: plan.stripes,
        pattern: routing.pattern,
        is_ll: is_ll.into(),
        ll_shares: 1,
        ll_share_ranks: 0,
    };
    // A warp that serves many ranks takes long, and so does one that loads byte by byte for each.
    let is_ragged = || routing.divided_sides != 0 && (input | output | longest) % 8 != 0;
    if is_ll && (ranks > abi::LL_WIDTH || is_ragged()) {
        share_ranks(&mut chunking, ranks);
    }
    // With LL, the handshake has a warp to itself if there is room.
    let ll_threads =
        || (chunking.chunks.div_ceil(blocks).max(1) * u32::from(chunking.ll_shares) + 1) * WARP;
    let threads = if is_ll { ll_threads().min(MAX_THREADS) } else { MAX_THREADS };
    let fused = abi::Fused { domain: domain(links), work, chunking, ..Zeroable::zeroed() };
    (fused, Grid::new(blocks, threads))
}

/// Has the LL warps that would be idle take some of each chunk's ranks.
#[inline]
pub fn share_ranks(chunking: &mut abi::Chunking, ranks: usize) {
    if ranks > 2 {
        let per_block = chunking.chunks.div_ceil(chunking.blocks.into()).max(1);
        let each = ranks.div_ceil((MAX_THREADS / WARP / per_block).max(1) as usize);
        (chunking.ll_shares, chunking.ll_share_ranks) = (ranks.div_ceil(each) as u16, each as u16);
    }
}

/// The LL kernel's arguments.
#[inline]
pub fn ll(call: &Call, fused: abi::Fused) -> abi::Ll {
    let mut ll = abi::Ll { fused, ..Zeroable::zeroed() };
    for peer in 0..usize::from(fused.domain.ranks).min(abi::LL_WIDTH) {
        ll.send[peer] = span(call, &fused.work, Side::Input, peer);
        ll.receive[peer] = span(call, &fused.work, Side::Output, peer);
    }
    ll
}

/// The Simple kernel's arguments, which offer nothing.
#[inline]
pub fn simple(fused: abi::Fused) -> abi::Simple {
    let (longest, blocks) = (fused.work.longest as usize, usize::from(fused.chunking.blocks));
    let chunk_bytes =
        even_chunk(longest.div_ceil(blocks).max(1), DIRECT_ROUND_BYTES / blocks.min(32));
    let (chunks, chunk_bytes) = (longest.div_ceil(chunk_bytes) as u32, chunk_bytes as u32);
    let direct = abi::Chunking { chunks, chunk_bytes, teams: 1, ..fused.chunking };
    let offers = abi::Offers { access: access::PRIVATE, ..Zeroable::zeroed() };
    abi::Simple { fused, direct, offers }
}

/// The span of `peer` in the buffer on `side`. This mirrors kernels/spans.cuh.
#[inline]
fn span(call: &Call, work: &abi::Work, side: Side, peer: usize) -> abi::Span {
    let (buffer, ranks, bit) = match side {
        Side::Input => (work.input, work.routing.sends_to, 1),
        Side::Output => (work.output, work.routing.receives_from, 2),
    };
    let is_divided = work.routing.divided_sides & bit != 0;
    let (start, bytes) = if is_divided && matches!(call.counts, Counts::PerRank(_)) {
        let (segment, size) = (call.counts.segment(side, peer), call.data_type.size());
        ((segment.start * size) as u64, (segment.len() * size) as u64)
    } else {
        let start = if is_divided { peer as u64 * work.longest } else { 0 };
        (start, work.longest.min(work.end.saturating_sub(start)))
    };
    let is_used = buffer != 0 && (ranks == EVERY_RANK || usize::from(ranks) == peer);
    abi::Span { data: buffer + start, bytes: if is_used { bytes } else { 0 } }
}

/// Offers the peers as much of the buffers as they have mapped.
pub fn offer(
    simple: &mut abi::Simple,
    (call, buffers): &(Call, RawBuffers),
    sharing: &Sharing,
    peer_writes: PeerWrites,
    is_captured: bool,
) {
    use ExhaustiveCollective::*;
    let abi::Simple { fused: abi::Fused { domain, work, .. }, offers, .. } = simple;
    let (rank, ranks, pattern) = (domain.rank as usize, domain.ranks.into(), work.routing.pattern);
    // Peers know neither this rank's scalar, nor when it overwrites what they are to read.
    let is_overwritten = buffers.input == buffers.output
        && match call.collective.exhaustive() {
            AllToAll => true,
            AllReduce => pattern == pattern::ONE_SHOT,
            Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter | Barrier | Send
            | Receive => false,
        };
    if is_overwritten || matches!(call.op, Op::PreMulSum(_)) {
        return;
    }
    let translate = |side, start: u64| {
        let mut addresses = [0; abi::FUSED_RANKS];
        let bytes = call.len(side, rank, ranks) * call.data_type.size();
        let peers = (0..ranks).filter(|peer| *peer != rank).enumerate();
        let spans = peers.map(|(index, peer)| (index, peer, span(call, work, side, peer)));
        let mut needed = spans.filter(|(.., span)| span.bytes > 0).peekable();
        if needed.peek().is_some() {
            let writes = (side == Side::Output).then_some(peer_writes);
            let buffer = sharing.find(start, bytes, Usage { writes, is_captured })?;
            for (index, peer, span) in needed {
                addresses[peer] = buffer.translate(index, span.data)?;
            }
        }
        Some(addresses)
    };
    let sources = translate(Side::Input, buffers.input as u64);
    let pushes = pattern == pattern::TWO_SHOTS || pattern == pattern::REPLICATE;
    let targets = pushes.then(|| translate(Side::Output, buffers.output as u64));
    let (Some(sources), targets) = (sources, targets.flatten()) else { return };
    offers.access = if targets.is_some() { access::WRITABLE } else { access::READABLE };
    for (peer, offer) in offers.to[..ranks].iter_mut().enumerate() {
        *offer = abi::Offer {
            source: sources[peer],
            target: targets.as_ref().map_or(0, |all| all[peer]),
        };
    }
}
