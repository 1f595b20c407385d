//! Prepares collectives for the two fused kernels, which see a call as spans to and from each rank.

use bytemuck::Zeroable;
use ccl_core::algorithm::Algorithm;
use ccl_core::plan::Planner;
use ccl_core::{Call, Collective, Counts, DataType, ExhaustiveCollective, Op, RawBuffers, Side};

use crate::kernel::abi::{
    self, LL_THREADS, MAX_THREADS, SIMPLE_TEAMS, Span, WARP, access, pattern,
};
use crate::kernel::{BufferLayout, Grid};
use crate::launch::Links;
use crate::p2p::{PeerWrites, Sharing, Usage};

/// The LL bytes that one block moves in the time of a second shot.
const SHOT_BYTES: usize = 8 << 10;
/// The LL bytes that one block moves before the Simple kernel, with its barriers, becomes faster.
const SIMPLE_BYTES: usize = 64 << 10;
/// The bytes that one block stages in the time that a barrier takes.
const BARRIER_COST_BYTES: usize = 32 << 10;
/// Direct access needs rounds only so that ranks read the same bytes at about the same time.
const DIRECT_CHUNK_BYTES: usize = 256 << 10;
/// What a warp moves with one instruction. Chunks are multiples of it.
const ROW_BYTES: usize = 512;
/// Parts of a segment start on cache lines.
const PART_ALIGN: usize = 128;

/// How data and its arrival are signalled. Each protocol has a kernel of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Flags inside the data, so no fence is needed.
    Ll,
    /// Plain data, then a fence and a barrier.
    Simple,
}

/// How a fused kernel runs a call. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    pub protocol: Protocol,
    pattern: u32,
    /// The bytes in the longest span.
    longest: usize,
}

/// What the settings allow for one collective.
#[derive(Clone, Copy, Debug)]
struct Allowed {
    /// The pattern of a single shot.
    single: u32,
    one_shot: bool,
    two_shots: bool,
    ll: bool,
}

pub struct KernelSelector {
    layout: BufferLayout,
    /// By collective. `None` if no fused kernel may run it.
    allowed: Vec<Option<Allowed>>,
}

impl KernelSelector {
    pub fn new(
        layout: BufferLayout,
        planner: &Planner,
        allows_ll: impl Fn(Collective) -> bool,
    ) -> Self {
        let allowed = |&collective: &Collective| {
            let single = single_shot_pattern(collective).filter(|_| layout.ll_slot_bytes > 0)?;
            let candidates =
                planner.candidates(&Call::new(collective, DataType::U8, Counts::Even(0)));
            let has = |algorithm| candidates.iter().any(|it| it.plan.algorithm == algorithm);
            let (one_shot, two_shots) = (has(Algorithm::OneShot), has(Algorithm::TwoShot));
            (one_shot || two_shots).then(|| Allowed {
                single,
                one_shot,
                two_shots,
                ll: allows_ll(collective),
            })
        };
        Self { layout, allowed: Collective::ALL.iter().map(allowed).collect() }
    }

    /// `None` leaves the call to the interpreter.
    #[inline]
    pub fn select(&self, call: &Call) -> Option<Selection> {
        let Allowed { single, one_shot, two_shots, ll } = self.allowed[call.collective as usize]?;
        // Teams would not agree on the number of barriers, since no rank knows all counts.
        if matches!(call.counts, Counts::PerPair { .. }) {
            return None;
        }
        let (ranks, blocks) = (self.layout.params.ranks, self.layout.params.blocks);
        let whole = call.counts.longest() * call.data_type.size();
        let part = part_bytes(whole, ranks);

        // In LL bytes per block.
        let cost = |longest: usize, shots: usize| {
            let fits = ll && longest <= self.layout.ll_slot_bytes / 2;
            fits.then(|| shots * (ranks - 1) * longest / blocks + (shots - 1) * SHOT_BYTES)
        };
        let options = [
            (cost(whole, 1).filter(|_| one_shot), single, whole),
            (cost(part, 2).filter(|_| two_shots), pattern::TWO_SHOTS, part),
        ];
        let has_simple = self.layout.simple_slot_bytes > 0;
        let best =
            options.into_iter().filter_map(|(cost, it, longest)| Some((cost?, it, longest))).min();
        if let Some((_, pattern, longest)) = best.filter(|it| it.0 <= SIMPLE_BYTES || !has_simple) {
            return Some(Selection { protocol: Protocol::Ll, pattern, longest });
        }
        // With two ranks a second shot moves no less between them. It only saves each a pass over
        // half of what it reduces, at the price of one more barrier.
        let saves = ranks > 2 || call.collective.reduces() && whole / blocks > BARRIER_COST_BYTES;
        let splits = two_shots && (saves || !one_shot);
        let (pattern, longest) = if splits { (pattern::TWO_SHOTS, part) } else { (single, whole) };
        has_simple.then_some(Selection { protocol: Protocol::Simple, pattern, longest })
    }
}

/// `None` for a call that the fused kernels do not run.
fn single_shot_pattern(collective: Collective) -> Option<u32> {
    use ExhaustiveCollective::*;
    match collective.exhaustive() {
        AllReduce | Reduce | ReduceScatter => Some(pattern::ONE_SHOT),
        AllGather => Some(pattern::REPLICATE),
        Broadcast | Gather | Scatter | AllToAll | Barrier => Some(pattern::EXCHANGE),
        Send | Receive => None,
    }
}

#[inline]
fn part_bytes(bytes: usize, ranks: usize) -> usize {
    bytes.div_ceil(ranks).next_multiple_of(PART_ALIGN)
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
pub fn ll(
    call: &Call,
    buffers: RawBuffers,
    selection: Selection,
    links: &Links,
) -> (abi::Fused, Grid) {
    /// A block more costs less than a longer queue at one block's memory port.
    const FEW_THREADS: usize = 128;
    let layout = &links.layout;
    let mut fused = spans(call, buffers, selection, links);
    let words = selection.longest.div_ceil(8).max(1);
    let blocks = words.div_ceil(FEW_THREADS).min(layout.params.blocks);
    let threads = words.div_ceil(blocks).min(LL_THREADS as usize) as u32;
    fused.region = links.symmetric.at(0, layout.ll());
    fused.slot_bytes = layout.ll_slot_bytes as u32;
    fused.team_threads = threads.next_multiple_of(WARP);
    (fused, Grid::new(blocks as u32, fused.team_threads + WARP))
}

pub fn simple(
    call: &Call,
    buffers: RawBuffers,
    selection: Selection,
    links: &Links,
) -> (abi::Simple, Grid) {
    let layout = &links.layout;
    let mut fused = spans(call, buffers, selection, links);
    fused.region = links.symmetric.at(0, layout.staging());
    fused.slot_bytes = layout.simple_slot_bytes as u32;

    // A second team works while the first is in a barrier, which pays only if there are several rounds.
    let per_block = selection.longest.div_ceil(layout.params.blocks).max(1);
    let teams = if per_block > layout.simple_slot_bytes { SIMPLE_TEAMS } else { 1 };
    // All teams get the same number of rounds.
    let chunk =
        |bytes: usize, most| bytes.div_ceil(bytes.div_ceil(most)).next_multiple_of(ROW_BYTES);
    let chunk_bytes = chunk(per_block.div_ceil(teams), layout.simple_slot_bytes);
    let blocks = selection.longest.div_ceil(chunk_bytes * teams).clamp(1, layout.params.blocks);
    let simple = abi::Simple {
        fused,
        epochs: links.symmetric.at(0, BufferLayout::BARRIERS),
        max_blocks: layout.params.blocks as u32,
        chunk_bytes: chunk_bytes as u32,
        direct_chunk_bytes: chunk(selection.longest.div_ceil(blocks).max(1), DIRECT_CHUNK_BYTES)
            as u32,
        access: access::PRIVATE,
        teams: teams as u64,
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

#[cfg(test)]
mod tests {
    use ccl_core::Topology;
    use ccl_core::transport::LinkClass;

    use super::*;
    use crate::kernel::LayoutParams;

    fn select(
        class: LinkClass,
        ranks: usize,
        call: Call,
        allows_ll: bool,
    ) -> Option<(Protocol, u32)> {
        let layout =
            BufferLayout::new(LayoutParams { ranks, local_ranks: ranks, blocks: 16, class });
        let planner =
            Planner::new(Topology::new(&vec![[0; 16]; ranks], layout.cost(), layout.cost()).into());
        let selection = KernelSelector::new(layout, &planner, |_| allows_ll).select(&call)?;
        Some((selection.protocol, selection.pattern))
    }

    fn sum(bytes: usize) -> Call {
        Call::new(Collective::AllReduce, DataType::U8, Counts::Even(bytes)).with_op(Op::Sum)
    }

    #[test]
    fn longer_sums_go_from_one_shot_to_two_and_from_ll_to_simple() {
        let selected =
            [8, 128 << 10, 64 << 20].map(|it| select(LinkClass::NvLink, 8, sum(it), true));
        let expected = [
            (Protocol::Ll, pattern::ONE_SHOT),
            (Protocol::Ll, pattern::TWO_SHOTS),
            (Protocol::Simple, pattern::TWO_SHOTS),
        ];
        assert_eq!(selected, expected.map(Some));
        assert_eq!(select(LinkClass::NvLink, 8, sum(8), false).unwrap().0, Protocol::Simple);
    }

    #[test]
    fn the_interpreter_gets_many_ranks_and_long_calls_over_a_bus() {
        assert_eq!(select(LinkClass::NvLink, abi::FUSED_RANKS + 1, sum(8), true), None);
        assert_eq!(select(LinkClass::Pcie, 4, sum(64 << 20), true), None);
        assert!(select(LinkClass::Pcie, 4, sum(8), true).is_some());
    }
}
