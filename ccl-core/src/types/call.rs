//! The arguments of a call, except its buffers.

use alloc::sync::Arc;
use core::ops::Range;

use crate::types::{AcceptedCounts, Collective, DataType, Error, Op, Result, Side};

/// The most ranks in one communicator.
pub const MAX_RANKS: usize = 1 << 20;

/// Parts and chunks start at multiples of this many bytes within their segment.
pub const CHUNK_ALIGN: usize = 64;

/// How many elements each segment has.
///
/// A segment is the data of one rank, or for one peer. In a buffer that holds several, such as the
/// output of an all-gather, they lie back to back in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counts {
    /// The same for every segment: NCCL's `count`.
    Even(usize),
    /// For all-gather and reduce-scatter: where each rank's segment ends. All ranks agree.
    #[doc(alias("allgatherv", "reduce_scatterv"))]
    PerRank(Arc<[usize]>),
    /// For all-to-all: where the segment for and from each peer ends.
    #[doc(alias = "alltoallv")]
    PerPair {
        /// The end offsets in the input, in elements.
        send: Arc<[usize]>,
        /// The end offsets in the output, in elements.
        receive: Arc<[usize]>,
    },
}

impl Counts {
    /// Segments of the given lengths, one for each rank.
    pub fn per_rank(counts: &[usize]) -> Self {
        Self::PerRank(ends(counts))
    }

    /// Segments of the given lengths for each peer, and from each peer.
    pub fn per_pair(send: &[usize], receive: &[usize]) -> Self {
        Self::PerPair { send: ends(send), receive: ends(receive) }
    }

    /// The elements of segment `index`, in a buffer on `side` that holds every segment.
    #[inline(always)]
    pub fn segment(&self, side: Side, index: usize) -> Range<usize> {
        let ends = match (self, side) {
            (Self::Even(count), _) => {
                return count.saturating_mul(index)..count.saturating_mul(index + 1);
            }
            (Self::PerRank(ends), _)
            | (Self::PerPair { send: ends, .. }, Side::Input)
            | (Self::PerPair { receive: ends, .. }, Side::Output) => ends,
        };
        index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]
    }

    /// The length of the longest segment.
    #[inline]
    pub fn longest(&self) -> usize {
        let longest = |side, ends: &[usize]| {
            (0..ends.len()).map(|index| self.segment(side, index).len()).max().unwrap_or(0)
        };
        match self {
            Self::Even(count) => *count,
            Self::PerRank(ends) => longest(Side::Input, ends),
            Self::PerPair { send, receive } => {
                longest(Side::Input, send).max(longest(Side::Output, receive))
            }
        }
    }
}

/// Saturates, so that an overflow is rejected by [`Call::check`] like any oversized call.
fn ends(counts: &[usize]) -> Arc<[usize]> {
    let mut end = 0_usize;
    let advance = |count: &usize| {
        end = end.saturating_add(*count);
        end
    };
    counts.iter().map(advance).collect()
}

/// One rank's description of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// The kind of call.
    pub collective: Collective,
    /// The element type.
    pub data_type: DataType,
    /// The length of each segment.
    pub counts: Counts,
    /// The reduction, or [`Op::Sum`] where there is none.
    pub op: Op,
    /// The root, the peer of a send or receive, or 0.
    pub root: usize,
}

impl Call {
    /// A call with [`Op::Sum`] and root 0.
    #[inline]
    pub fn new(collective: Collective, data_type: DataType, counts: Counts) -> Self {
        Self { collective, data_type, counts, op: Op::Sum, root: 0 }
    }

    /// A barrier.
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, DataType::U8, Counts::Even(0))
    }

    /// Sets the reduction.
    #[must_use]
    #[inline]
    pub fn with_op(mut self, op: Op) -> Self {
        self.op = op;
        self
    }

    /// Sets the root, or the peer of a send or receive.
    #[must_use]
    #[inline]
    pub fn with_root(mut self, root: usize) -> Self {
        self.root = root;
        self
    }

    /// Whether `rank` has a buffer on `side` at all.
    #[inline(always)]
    pub fn uses(&self, side: Side, rank: usize) -> bool {
        use Collective::*;
        match self.collective {
            AllReduce | AllGather | ReduceScatter | AllToAll => true,
            Broadcast | Scatter => side == Side::Output || rank == self.root,
            Reduce | Gather => side == Side::Input || rank == self.root,
            Send => side == Side::Input,
            Receive => side == Side::Output,
            Barrier => false,
        }
    }

    /// The elements that `rank` of `ranks` needs on `side`. The call must have passed
    /// [`Call::check`].
    #[inline(always)]
    pub fn len(&self, side: Side, rank: usize, ranks: usize) -> usize {
        if !self.uses(side, rank) {
            0
        } else if self.collective.is_per_rank(side) {
            self.counts.segment(side, ranks - 1).end
        } else if let Counts::Even(count) = self.counts {
            count
        } else {
            self.counts.segment(side, rank).len()
        }
    }

    /// Rejects a call whose arguments are invalid. [`RawBuffers::check`](super::RawBuffers::check)
    /// checks its buffers too.
    #[inline(always)]
    pub fn check(&self, rank: usize, ranks: usize) -> Result<()> {
        if self.root >= ranks {
            return Err(bad_root(self.collective, self.root, ranks));
        }
        if let Op::PreMulSum(scalar) = self.op
            && scalar.data_type() != self.data_type
        {
            return Err(bad_scalar(scalar.data_type(), self.data_type));
        }
        if !matches!(self.counts, Counts::Even(_)) {
            self.check_uneven(rank, ranks)?;
        }
        if self.collective.accepted_counts() == AcceptedCounts::Zero
            && !matches!(self.counts, Counts::Even(0))
        {
            return Err(Error::invalid("a barrier carries no data", "pass a count of 0"));
        }
        if let Op::Custom(op) = self.op {
            self.check_whole_elements(op.element_bytes(), ranks)?;
        }
        let limit = isize::MAX as usize >> self.data_type.size().trailing_zeros();
        // Every rank checks the root's length, so that all of them reject the call or none.
        if self.longer_len(self.root, ranks).max(self.longer_len(rank, ranks)) > limit {
            return Err(too_long(limit, self.data_type));
        }
        Ok(())
    }

    #[inline(always)]
    fn longer_len(&self, rank: usize, ranks: usize) -> usize {
        self.len(Side::Input, rank, ranks).max(self.len(Side::Output, rank, ranks))
    }

    fn check_whole_elements(&self, element_bytes: usize, ranks: usize) -> Result<()> {
        let segments = if matches!(self.counts, Counts::Even(_)) { 1 } else { ranks };
        let count = |index| self.counts.segment(Side::Input, index).len();
        if (0..segments).all(|index| {
            (count(index) % element_bytes * self.data_type.size()).is_multiple_of(element_bytes)
        }) {
            return Ok(());
        }
        Err(Error::invalid(
            format_args!(
                "a segment ends within one of the operator's elements of {element_bytes} bytes"
            ),
            "pass whole elements",
        ))
    }

    /// Chunks and parts are multiples of this many bytes.
    #[inline]
    pub(crate) fn granule(&self) -> usize {
        match self.op {
            Op::Custom(op) => op.element_bytes(),
            _ => CHUNK_ALIGN,
        }
    }

    fn check_uneven(&self, rank: usize, ranks: usize) -> Result<()> {
        let lists = match (&self.counts, self.collective.accepted_counts()) {
            (Counts::PerRank(ends), AcceptedCounts::EvenOrPerRank) => [ends, ends],
            (Counts::PerPair { send, receive }, AcceptedCounts::EvenOrPerPair) => [send, receive],
            _ => return Err(Error::invalid("these counts do not fit the call", "pass one count")),
        };
        if let Some(list) = lists.iter().find(|list| list.len() != ranks) {
            return Err(Error::invalid(
                format_args!("there are {} counts for {ranks} ranks", list.len()),
                "pass one count for each rank",
            ));
        }
        if !lists.iter().all(|ends| ends.is_sorted()) {
            let remedy = "make the counts with `Counts::per_rank` or `Counts::per_pair`";
            return Err(Error::invalid("a segment ends before it starts", remedy));
        }
        let [sent, received] =
            [Side::Input, Side::Output].map(|side| self.counts.segment(side, rank).len());
        if sent != received {
            return Err(Error::invalid(
                format_args!("this rank sends itself {sent} elements but expects {received}"),
                format_args!("make entry {rank} of both count lists equal"),
            ));
        }
        Ok(())
    }
}

// These take values: a reference to the `Call` would stop constant folding in inlined callers.

#[cold]
fn bad_root(collective: Collective, root: usize, ranks: usize) -> Error {
    let role = if collective.is_point_to_point() { "peer" } else { "root" };
    Error::invalid(
        format_args!("{role} {root} is not one of the {ranks} ranks"),
        format_args!("pass a {role} from 0 to {}", ranks - 1),
    )
}

#[cold]
fn bad_scalar(scalar: DataType, elements: DataType) -> Error {
    let problem = format_args!("the scalar is {scalar}, the elements {elements}");
    Error::invalid(problem, "pass a scalar of the elements' type")
}

#[cold]
fn too_long(limit: usize, data_type: DataType) -> Error {
    let remedy = format_args!("pass at most {limit} elements of {data_type} in all");
    Error::invalid("the size in bytes overflows", remedy)
}
