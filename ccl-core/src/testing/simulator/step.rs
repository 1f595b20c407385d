//! One rank's part in a random call, and its expected result.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::random::{Random, mix};
use crate::types::{AcceptedCounts, Call, Collective, Counts, DataType, Op, RawBuffers, Side};

/// Several messages' worth.
const MAX_ELEMENTS: usize = 6_000;
const UNWRITTEN: u32 = 0xdead_beef;

/// A call as all ranks describe it.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub collective: Collective,
    count: usize,
    /// For a send or a receive, how many ranks upwards the data goes.
    root: usize,
    op: Op,
    is_uneven: bool,
    is_in_place: bool,
    size: usize,
    /// Makes this step's data unlike any other's.
    salt: u64,
}

/// The memory of one call. In place, both ranges lie in the same part of it.
pub struct Memory {
    words: Vec<u32>,
    input: Range<usize>,
    output: Range<usize>,
}

impl Step {
    /// A collective, a send with its receive, or all three, which then form a group.
    pub fn group(random: &mut Random, size: usize) -> Vec<Self> {
        let collective = random.pick(Collective::ALL);
        let mut draw = |collective: Collective| {
            use AcceptedCounts::*;
            let counts = collective.accepted_counts();
            let has_root = collective.is_rooted() || collective.is_point_to_point();
            let can_be_uneven = matches!(counts, EvenOrPerRank | EvenOrPerPair);
            let is_uneven = can_be_uneven && random.one_in(3);
            let is_asymmetric =
                collective.is_point_to_point() || is_uneven && counts == EvenOrPerPair;
            Self {
                collective,
                count: if counts == Zero { 0 } else { random.spread(MAX_ELEMENTS) },
                root: if has_root { random.below(size) } else { 0 },
                op: if collective.reduces() && random.one_in(4) { Op::Max } else { Op::Sum },
                is_uneven,
                is_in_place: !is_asymmetric && random.one_in(2),
                size,
                salt: random.bits(),
            }
        };
        let (main, send) = (draw(collective), draw(Collective::Send));
        let receive = Self { collective: Collective::Receive, ..send };
        match collective.is_point_to_point() {
            true => vec![receive, send],
            false if random.one_in(5) => vec![send, main, receive],
            false => vec![main],
        }
    }

    /// The step of a rank that gets one thing wrong. Nobody may accept its data.
    pub fn mistaken(self, random: &mut Random) -> Self {
        let other = Self { salt: !self.salt, ..self };
        let has_no_data = self.collective.accepted_counts() == AcceptedCounts::Zero;
        let has_data = |it: &Collective| {
            !it.is_point_to_point() && it.accepted_counts() != AcceptedCounts::Zero
        };
        let with_data: Vec<_> = Collective::ALL.iter().copied().filter(has_data).collect();
        let collective = random.pick(&with_data);
        match random.below(3) {
            0 if self.collective.is_rooted() && self.size > 1 => {
                Self { root: (self.root + 1) % self.size, ..other }
            }
            0 if self.op == Op::Sum && self.collective.reduces() => Self { op: Op::Max, ..other },
            way if has_no_data
                || way == 1
                    && collective != self.collective
                    && !self.collective.is_point_to_point() =>
            {
                Self { collective, root: 0, op: Op::Sum, is_uneven: false, ..other }
            }
            _ => Self { count: self.count + 1, ..other },
        }
    }

    pub fn is_to_self(&self) -> bool {
        self.collective.is_point_to_point() && self.root == 0
    }

    fn call(&self, rank: usize) -> Call {
        use Collective::*;
        let counts = |count: &dyn Fn(usize) -> usize| (0..self.size).map(count).collect::<Vec<_>>();
        let pair = |from: usize, to: usize| self.count * ((from + 2 * to + 1) % 3);
        let counts = match self.collective.accepted_counts() {
            AcceptedCounts::EvenOrPerPair if self.is_uneven => {
                Counts::per_pair(&counts(&|to| pair(rank, to)), &counts(&|from| pair(from, rank)))
            }
            AcceptedCounts::EvenOrPerRank if self.is_uneven => {
                Counts::per_rank(&counts(&|rank| pair(rank, 0)))
            }
            _ => Counts::Even(self.count),
        };
        let root = match self.collective {
            Barrier => return Call::barrier(),
            Send => (rank + self.root) % self.size,
            Receive => (rank + self.size - self.root) % self.size,
            AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Gather | Scatter
            | AllToAll => self.root,
        };
        Call::new(self.collective, DataType::U32, counts).with_op(self.op).with_root(root)
    }

    fn values(&self, rank: usize, indices: Range<usize>) -> impl Iterator<Item = u32> + use<> {
        let bits = mix(self.salt, rank as u64);
        let (first, stride) = (bits as u32, (bits >> 32) as u32 | 1);
        indices.map(move |index| first.wrapping_add(stride.wrapping_mul(index as u32)))
    }

    /// The call of `rank`, whose buffers are in the memory that comes with it.
    pub fn prepare(&self, rank: usize) -> ((Call, RawBuffers), Memory) {
        let call = self.call(rank);
        let [inputs, outputs] = [Side::Input, Side::Output].map(|it| call.len(it, rank, self.size));
        let mut words = vec![UNWRITTEN; inputs + outputs];
        let base = words.as_mut_ptr();
        let buffers = match self.is_in_place {
            true => RawBuffers::in_place(base.cast(), &call, rank),
            false => RawBuffers { input: base.cast(), output: base.wrapping_add(inputs).cast() },
        };
        let range = |start: usize, len| {
            let start = if len == 0 { 0 } else { (start - base.addr()) / size_of::<u32>() };
            start..start + len
        };
        let (input, output) =
            (range(buffers.input.addr(), inputs), range(buffers.output.addr(), outputs));
        for (index, value) in input.clone().zip(self.values(rank, 0..inputs)) {
            // SAFETY: the input lies within `words`.
            unsafe { base.add(index).write(value) };
        }
        ((call, buffers), Memory { words, input, output })
    }

    /// Whether the output is right, and an input that is apart from it is as it was.
    pub fn is_right(&self, rank: usize, Memory { words, input, output }: &Memory) -> bool {
        let is_kept = || self.values(rank, 0..input.len()).eq(words[input.clone()].iter().copied());
        (output.is_empty() || words[output.clone()] == self.expected(rank))
            && (self.is_in_place || is_kept())
    }

    fn expected(&self, rank: usize) -> Vec<u32> {
        use Collective::*;
        let call = self.call(rank);
        let segment = |call: &Call, index| call.counts.segment(Side::Input, index);
        let reduced = |range: Range<usize>| {
            let mut all = vec![0_u32; range.len()];
            for other in 0..self.size {
                for (sum, value) in all.iter_mut().zip(self.values(other, range.clone())) {
                    *sum =
                        if self.op == Op::Max { value.max(*sum) } else { sum.wrapping_add(value) };
                }
            }
            all
        };
        let joined = |part: &dyn Fn(usize) -> Range<usize>| {
            (0..self.size).flat_map(|other| self.values(other, part(other))).collect()
        };
        match self.collective {
            AllReduce | Reduce => reduced(0..self.count),
            ReduceScatter => reduced(segment(&call, rank)),
            Broadcast | Receive => self.values(call.root, 0..self.count).collect(),
            Scatter => self.values(call.root, segment(&call, rank)).collect(),
            AllGather | Gather => joined(&|other| 0..segment(&call, other).len()),
            AllToAll => joined(&|other| segment(&self.call(other), rank)),
            Barrier | Send => Vec::new(),
        }
    }
}
