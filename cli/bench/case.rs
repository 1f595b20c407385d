//! One measurement's calls, and where each piece of its data starts and ends up.

use std::ops::Range;

use ccl::DataType;
use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl_core::ExhaustiveCollective::*;

use super::args::Reduction;
use super::backend::Group;
use super::values;
use super::workload::Workload;

/// One measurement, the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub workload: Workload,
    pub data_type: DataType,
    /// `None` where the collective only copies.
    pub reduction: Option<Reduction>,
    pub root: usize,
    pub ranks: usize,
    /// The size that was asked for: that of the longer buffer.
    pub size: usize,
    pub in_place: bool,
}

/// Part of a buffer, which holds a block of data.
#[derive(Debug)]
pub struct Piece {
    /// In elements.
    pub range: Range<usize>,
    /// The rank that supplies the block, or 0 for one that is reduced.
    pub source: usize,
    /// Which of that rank's blocks it is.
    pub block: usize,
}

impl Case {
    /// Elements in each segment, or in the whole buffer where segments differ.
    pub fn count(&self) -> usize {
        let segments =
            if self.workload.has_segments() && !self.workload.uneven { self.ranks } else { 1 };
        self.size / self.data_type.size() / segments
    }

    fn elements(&self) -> usize {
        if self.workload.has_segments() { self.segment_start(self.ranks) } else { self.count() }
    }

    /// The size of the longer buffer, after rounding to whole elements.
    pub fn bytes(&self) -> usize {
        self.elements() * self.data_type.size()
    }

    /// Uneven segments have the weights 1, 3, 0, 2, over and over.
    fn segment_start(&self, index: usize) -> usize {
        if !self.workload.uneven {
            return index * self.count();
        }
        let weight_before = |index: usize| (index / 4 * 6 + [0, 1, 4, 4][index % 4]) as u128;
        (self.count() as u128 * weight_before(index) / weight_before(self.ranks)) as usize
    }

    fn segment_len(&self, index: usize) -> usize {
        self.segment_start(index + 1) - self.segment_start(index)
    }

    /// What an all-to-all carries from one rank to another. In place, both ways must be equal.
    fn pair_len(&self, from: usize, to: usize) -> usize {
        let index = if self.in_place { to + from } else { to + self.ranks - from };
        self.segment_len(index % self.ranks)
    }

    /// Pieces that lie back to back, one for each rank: `piece` gives length, source and block.
    fn per_rank(&self, piece: impl Fn(usize) -> (usize, usize, usize)) -> Vec<Piece> {
        let mut end = 0;
        let place = |(len, source, block)| {
            end += len;
            Piece { range: end - len..end, source, block }
        };
        (0..self.ranks).map(piece).map(place).collect()
    }

    fn source(&self, rank: usize) -> usize {
        if self.reduction.is_some() { 0 } else { rank }
    }

    /// What `rank` puts in.
    pub fn input(&self, rank: usize) -> Vec<Piece> {
        let source = self.source(rank);
        let whole = |len| vec![Piece { range: 0..len, source, block: 0 }];
        match self.workload.collective.exhaustive() {
            Broadcast | Scatter if rank != self.root => Vec::new(),
            AllGather | Gather => whole(self.segment_len(rank)),
            ReduceScatter | Scatter => self.per_rank(|to| (self.segment_len(to), source, to)),
            AllToAll => self.per_rank(|to| (self.pair_len(rank, to), source, to)),
            AllReduce | Reduce | Broadcast | Barrier | Send | Receive => whole(self.count()),
        }
    }

    /// What `rank` must get out.
    pub fn output(&self, rank: usize) -> Vec<Piece> {
        let whole =
            |len, from, block| vec![Piece { range: 0..len, source: self.source(from), block }];
        match self.workload.collective.exhaustive() {
            Reduce | Gather if rank != self.root => Vec::new(),
            AllGather | Gather => self.per_rank(|from| (self.segment_len(from), from, 0)),
            ReduceScatter | Scatter => whole(self.segment_len(rank), self.root, rank),
            AllToAll => self.per_rank(|from| (self.pair_len(from, rank), from, rank)),
            Send | Receive => whole(self.count(), self.previous(rank), 0),
            AllReduce | Reduce | Broadcast | Barrier => whole(self.count(), self.root, 0),
        }
    }

    /// The elements at which `rank`'s input and output start in their buffers.
    pub fn offsets(&self, rank: usize) -> [usize; 2] {
        match self.workload.collective.exhaustive() {
            _ if !self.in_place => [0, 0],
            Gather | Scatter if rank != self.root => [0, 0],
            AllGather | Gather => [self.segment_start(rank), 0],
            ReduceScatter | Scatter => [0, self.segment_start(rank)],
            AllReduce | Reduce | Broadcast | AllToAll | Barrier | Send | Receive => [0, 0],
        }
    }

    fn previous(&self, rank: usize) -> usize {
        (rank + self.ranks - 1) % self.ranks
    }

    /// `rank`'s calls.
    pub fn group(&self, rank: usize, buffers: RawBuffers) -> Group {
        let collective = self.workload.collective;
        let lengths = |len: &dyn Fn(usize) -> usize| (0..self.ranks).map(len).collect::<Vec<_>>();
        let counts = match collective.exhaustive() {
            _ if !self.workload.uneven => Counts::Even(self.count()),
            AllToAll => Counts::per_pair(
                &lengths(&|to| self.pair_len(rank, to)),
                &lengths(&|from| self.pair_len(from, rank)),
            ),
            AllGather | ReduceScatter => {
                Counts::per_rank(&lengths(&|index| self.segment_len(index)))
            }
            AllReduce | Reduce | Broadcast | Gather | Scatter | Barrier | Send | Receive => {
                unreachable!("{collective} has no uneven form")
            }
        };
        let call = |collective| Call::new(collective, self.data_type, counts.clone());
        match collective.exhaustive() {
            Barrier => vec![(Call::barrier(), RawBuffers::NONE)],
            Send | Receive => vec![
                (call(Collective::Send).with_root((rank + 1) % self.ranks), buffers),
                (call(Collective::Receive).with_root(self.previous(rank)), buffers),
            ],
            AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter
            | AllToAll => {
                let root = if collective.is_rooted() { self.root } else { 0 };
                let op = values::op(self.reduction, self.data_type, rank);
                vec![(call(collective).with_root(root).with_op(op), buffers)]
            }
        }
    }
}
