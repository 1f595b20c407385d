//! Prepares collectives for the two fused kernels, which see a call as spans to and from each rank.

use bytemuck::Zeroable;
use ccl_core::algorithm::Algorithm;
use ccl_core::plan::Plan;
use ccl_core::plan::gpu::fused::{even_chunk, span_bytes};
use ccl_core::{Call, Collective, ExhaustiveCollective, Op, RawBuffers, Side};

use crate::kernel::abi::{self, LL_THREADS, MAX_THREADS, Span, WARP, access, pattern};
use crate::kernel::{BufferLayout, Grid};
use crate::launch::Links;
use crate::p2p::{PeerWrites, Sharing, Usage};

/// Direct access needs rounds only so that ranks read the same bytes at about the same time.
const DIRECT_CHUNK_BYTES: usize = 256 << 10;

/// A plan in the kernels' terms.
#[derive(Clone, Copy)]
struct Selection {
    pattern: u32,
    /// The bytes in the longest span.
    longest: usize,
}

impl Selection {
    #[inline]
    fn new(call: &Call, plan: Plan, links: &Links) -> Self {
        let splits = plan.algorithm == Algorithm::TwoShot;
        let pattern =
            if splits { pattern::TWO_SHOTS } else { single_shot_pattern(call.collective) };
        Self { pattern, longest: span_bytes(call, links.domain.len(), splits) }
    }
}

#[inline]
fn single_shot_pattern(collective: Collective) -> u32 {
    use ExhaustiveCollective::*;
    match collective.exhaustive() {
        AllReduce | Reduce | ReduceScatter => pattern::ONE_SHOT,
        AllGather => pattern::REPLICATE,
        Broadcast | Gather | Scatter | AllToAll | Barrier | Send | Receive => pattern::EXCHANGE,
    }
}

/// The arguments that both kernels have, without the launch's shape and its completion record.
#[inline]
fn spans(call: &Call, buffers: RawBuffers, selection: Selection, links: &Links) -> abi::Fused {
    use ExhaustiveCollective::*;
    let collective = call.collective.exhaustive();
    let (rank, ranks, size) = (links.local_rank, links.domain.len(), call.data_type.size());
    let span = |side, index: usize| {
        let base = if side == Side::Input { buffers.input as u64 } else { buffers.output as u64 };
        let (start, bytes) = if call.collective.is_per_rank(side) {
            let segment = call.counts.segment(side, index);
            (segment.start * size, segment.len() * size)
        } else if selection.pattern == pattern::TWO_SHOTS {
            let whole = call.len(side, rank, ranks) * size;
            let start = whole.min(index * selection.longest);
            (start, selection.longest.min(whole - start))
        } else {
            (0, call.len(side, rank, ranks) * size)
        };
        let is_used = bytes > 0 && call.uses(side, rank);
        if is_used {
            Span { data: base + start as u64, bytes: bytes as u64 }
        } else {
            Span::zeroed()
        }
    };

    let mut fused = abi::Fused::zeroed();
    let splits = selection.pattern == pattern::TWO_SHOTS;
    for peer in 0..ranks {
        let (sends, receives) = match collective {
            _ if splits => (true, true),
            AllReduce | ReduceScatter => (true, peer == rank),
            Reduce => (peer == call.root, peer == rank),
            Gather => (peer == call.root, true),
            Broadcast | Scatter => (true, peer == call.root),
            AllGather | AllToAll | Barrier => (true, true),
            Send | Receive => (false, false),
        };
        if sends {
            fused.send[peer] = span(Side::Input, peer);
        }
        if receives {
            fused.receive[peer] = span(Side::Output, peer);
        }
    }
    if splits || selection.pattern == pattern::REPLICATE {
        let everyone = if collective == Reduce { 1 << call.root } else { (1 << ranks) - 1 };
        fused.receivers = everyone & !(1 << rank);
    }
    fused.contributors = match collective {
        AllReduce | Reduce | ReduceScatter => (1 << ranks) - 1,
        Broadcast if splits => 1 << call.root,
        Broadcast | AllGather | Gather | Scatter | AllToAll | Barrier | Send | Receive => 1 << rank,
    };
    fused.rank_stride = links.symmetric.stride as u64;
    fused.longest = selection.longest as u64;
    (fused.rank, fused.pattern) = (rank as u32, selection.pattern);
    fused
}

#[inline]
pub fn ll(call: &Call, buffers: RawBuffers, plan: Plan, links: &Links) -> (abi::Fused, Grid) {
    let (layout, selection) = (&links.layout, Selection::new(call, plan, links));
    let mut fused = spans(call, buffers, selection, links);
    let words = selection.longest.div_ceil(8).max(1);
    let blocks = usize::from(plan.blocks);
    let threads = words.div_ceil(blocks).min(LL_THREADS as usize) as u32;
    fused.region = links.symmetric.at(0, layout.ll());
    fused.slot_bytes = layout.ll_slot_bytes as u32;
    fused.team_threads = threads.next_multiple_of(WARP);
    (fused, Grid::new(blocks as u32, fused.team_threads + WARP))
}

pub fn simple(call: &Call, buffers: RawBuffers, plan: Plan, links: &Links) -> (abi::Simple, Grid) {
    let (layout, selection) = (&links.layout, Selection::new(call, plan, links));
    let mut fused = spans(call, buffers, selection, links);
    fused.region = links.symmetric.at(0, layout.staging());
    fused.slot_bytes = layout.simple_slot_bytes as u32;

    let blocks = usize::from(plan.blocks);
    let simple = abi::Simple {
        fused,
        epochs: links.symmetric.at(0, BufferLayout::BARRIERS),
        max_blocks: layout.params.blocks as u32,
        chunk_bytes: (plan.chunk_bytes / blocks) as u32,
        direct_chunk_bytes: even_chunk(
            selection.longest.div_ceil(blocks).max(1),
            DIRECT_CHUNK_BYTES,
        ) as u32,
        access: access::PRIVATE,
        teams: plan.stripes.into(),
        offers: Zeroable::zeroed(),
    };
    (simple, Grid::new(blocks as u32, MAX_THREADS))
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
    let abi::Simple { fused, offers, access, .. } = simple;
    let (rank, ranks) = (fused.rank as usize, sharing.shares_context.len() + 1);
    // Peers know neither this rank's scalar, nor when it overwrites what they are to read.
    let is_overwritten = buffers.input == buffers.output
        && match call.collective.exhaustive() {
            AllToAll => true,
            AllReduce => fused.pattern == pattern::ONE_SHOT,
            Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter | Barrier | Send
            | Receive => false,
        };
    if is_overwritten || matches!(call.op, Op::PreMulSum(_)) {
        return;
    }
    let translate = |side, start: u64, spans: &[Span]| {
        let mut addresses = [0; abi::FUSED_RANKS];
        let bytes = call.len(side, rank, ranks) * call.data_type.size();
        let peers = (0..ranks).filter(|peer| *peer != rank).enumerate();
        let mut needed = peers.filter(|(_, peer)| spans[*peer].bytes > 0).peekable();
        if needed.peek().is_some() {
            let writes = (side == Side::Output).then_some(peer_writes);
            let buffer = sharing.find(start, bytes, Usage { writes, is_captured })?;
            for (index, peer) in needed {
                addresses[peer] = buffer.translate(index, spans[peer].data)?;
            }
        }
        Some(addresses)
    };
    let sources = translate(Side::Input, buffers.input as u64, &fused.send);
    let pushes = fused.pattern == pattern::TWO_SHOTS || fused.pattern == pattern::REPLICATE;
    let targets = pushes.then(|| translate(Side::Output, buffers.output as u64, &fused.receive));
    let (Some(sources), targets) = (sources, targets.flatten()) else { return };
    *access = if targets.is_some() { access::WRITABLE } else { access::READABLE };
    for (peer, offer) in offers.iter_mut().enumerate() {
        *offer = abi::Offer { source: sources[peer], target: targets.map_or(0, |all| all[peer]) };
    }
}
