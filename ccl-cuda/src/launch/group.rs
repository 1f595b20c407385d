//! Puts the collectives of a group in one launch, as far as they are independent.

use std::ops::Range;

use bytemuck::Zeroable;
use ccl_core::plan::gpu::group::GroupPlanner;
use ccl_core::plan::{Planner, Protocol};
use ccl_core::{Call, RawBuffers, Side};
use smallvec::SmallVec;

use crate::kernel::Grid;
use crate::kernel::abi::{self, GROUP_CALLS, MAX_THREADS, ROW_BYTES, pattern};
use crate::launch::{Links, fused};

/// The address of the scalar of call `index`, or 0.
#[inline]
pub fn scalar_address(scalars: &[*const u8], index: usize) -> u64 {
    scalars.get(index).map_or(0, |scalar| *scalar as u64)
}

/// A launch of the group kernel, without its signature and its completion record.
pub struct Launch {
    pub arguments: abi::Group,
    pub grid: Grid,
    /// The indices of its calls.
    pub calls: Vec<usize>,
}

pub struct GroupBuilder<'a> {
    pub calls: &'a [(Call, RawBuffers)],
    pub scalars: &'a [*const u8],
    pub planner: &'a Planner,
    pub links: &'a Links,
}

impl GroupBuilder<'_> {
    /// The launch for the collectives from call `first` on, if at least two can share it.
    pub fn starting_at(&self, first: usize) -> Option<Box<Launch>> {
        let (rank, ranks) = (self.links.local_rank, self.links.domain.len());
        let mut planner = GroupPlanner::new(self.planner)?;
        let (mut indices, mut reads, mut writes) = (Vec::new(), Ranges::new(), Ranges::new());
        for (index, (call, buffers)) in self.calls.iter().enumerate().skip(first) {
            if call.collective.is_point_to_point() {
                continue;
            }
            let size = call.data_type.size();
            let range = |start: u64, len: usize| start..start + (len * size) as u64;
            let input = range(buffers.input as u64, call.len(Side::Input, rank, ranks));
            let output = range(buffers.output as u64, call.len(Side::Output, rank, ranks));
            let scalar = scalar_address(self.scalars, index);
            let scalar = range(scalar, (scalar != 0).into());
            let depends = [&input, &scalar, &output].into_iter().any(|it| writes.overlaps(it))
                || reads.overlaps(&output);
            if depends || !planner.add(call) {
                break;
            }
            indices.push(index);
            reads.add(input);
            reads.add(scalar);
            writes.add(output);
        }
        (indices.len() > 1).then(|| self.launch(&planner, indices))
    }

    fn launch(&self, planner: &GroupPlanner<'_>, indices: Vec<usize>) -> Box<Launch> {
        let (rank, ranks, plan) = (self.links.local_rank, self.links.domain.len(), planner.plan());
        let grid = Grid::new(plan.blocks as u32, MAX_THREADS);
        let mut launch = Box::new(Launch { arguments: Zeroable::zeroed(), grid, calls: indices });
        let Launch { arguments, grid, calls: indices } = &mut *launch;
        let (mut chunks, mut collects, mut reduces) = (0, false, false);
        let entries = arguments.calls.bytes.chunks_exact_mut(size_of::<abi::GroupCall>());
        for ((&index, member), entry) in indices.iter().zip(planner.members()).zip(entries) {
            let ((call, buffers), alone) = (&self.calls[index], member.alone);
            let (algorithm, own_chunks) = member.under(&plan);
            let together = fused::routing(call, algorithm, rank);
            let [input, output] = fused::used_buffers(call, *buffers, rank);
            let how = abi::Arithmetic::new(call, ranks, scalar_address(self.scalars, index));
            let (shape, count) = abi::shape_and_count(call);
            let mut alone_rows = 0;
            if alone.protocol != Protocol::Ll {
                alone_rows = alone.chunk_bytes / usize::from(alone.blocks) / ROW_BYTES;
                grid.blocks = grid.blocks.max(alone.blocks.into());
            }
            entry.copy_from_slice(bytemuck::bytes_of(&abi::GroupCall {
                input,
                output,
                scalar: how.scalar,
                count: count as u32,
                shape,
                first_chunk: chunks,
                together,
                alone: fused::routing(call, alone.algorithm, rank),
                alone_rows: alone_rows as u16,
                alone_blocks: alone.blocks,
                alone_teams: alone.stripes,
                data_type: how.data_type,
                op: how.op,
                scalar_is_address: how.scalar_is_address,
                element_bytes: call.data_type.size() as u8,
            }));
            chunks += own_chunks as u32;
            collects |= together.pattern != pattern::ONE_SHOT;
            reduces |= together.pattern >= pattern::ONE_SHOT;
            arguments.digest = mix(arguments.digest ^ (u64::from(shape) << 32 | count));
        }
        arguments.digest |= 1;
        arguments.calls.length = (indices.len() * size_of::<abi::GroupCall>()) as u64;
        arguments.domain = fused::domain(self.links);
        arguments.chunking = abi::Chunking {
            chunks,
            chunk_bytes: plan.chunk_bytes as u32,
            blocks: plan.blocks as u8,
            teams: plan.teams as u8,
            pattern: match (reduces, collects) {
                (true, true) => pattern::TWO_SHOTS,
                (true, false) => pattern::ONE_SHOT,
                (false, _) => pattern::REPLICATE,
            },
            is_ll: (plan.protocol == Protocol::Ll).into(),
            ll_shares: 1,
            ll_share_ranks: 0,
        };
        if plan.protocol == Protocol::Ll {
            fused::share_ranks(&mut arguments.chunking, ranks);
        }
        launch
    }
}

/// Spreads every bit over the word. Different words give different results, and 0 does not stay 0.
fn mix(word: u64) -> u64 {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    (0..3).fold(word.wrapping_add(ODD), |word, _| (word ^ word >> 32).wrapping_mul(ODD))
}

/// Address ranges. Buffers often come in order, and then their hull settles every question.
struct Ranges {
    all: SmallVec<[Range<u64>; GROUP_CALLS]>,
    hull: Range<u64>,
}

impl Ranges {
    fn new() -> Self {
        Self { all: SmallVec::new(), hull: Range { start: u64::MAX, end: 0 } }
    }

    fn add(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.hull = self.hull.start.min(range.start)..self.hull.end.max(range.end);
            self.all.push(range);
        }
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        let meets = |other: &Range<u64>| other.start.max(range.start) < other.end.min(range.end);
        meets(&self.hull) && self.all.iter().any(meets)
    }
}
