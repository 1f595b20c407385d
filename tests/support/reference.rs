//! Seeded calls, and what each must do to each rank's memory. It knows nothing of schedules or of
//! where the memory is, so it serves every device and transport.
//!
//! ```ignore
//! for case in reference::sweep(seed, ranks, 300, most_bytes) {
//!     let trial = case.trial(rank);
//!     // Copy `trial.before` to `memory`, which is aligned to 8 bytes or more.
//!     unsafe { comm.run_raw(&trial.calls(memory.as_mut_ptr())) }.unwrap();
//!     trial.check(&memory);
//! }
//! ```

use std::ops::Range;

use ccl_core::{Call, Collective, Counts, DataType, Op, RawBuffers};

use super::values::{Random, Values};

const GUARD: u8 = 0xA5;
const GUARD_BYTES: usize = 128;
const UNWRITTEN: u8 = 0x5A;

/// A kind of call, and whether its segments differ in length. A send stands for a shift: each rank
/// sends to the one `root` places on, and receives in the same group.
pub const KINDS: [(Collective, bool); 13] = [
    (Collective::AllReduce, false),
    (Collective::Reduce, false),
    (Collective::ReduceScatter, false),
    (Collective::ReduceScatter, true),
    (Collective::Broadcast, false),
    (Collective::AllGather, false),
    (Collective::AllGather, true),
    (Collective::Gather, false),
    (Collective::Scatter, false),
    (Collective::AllToAll, false),
    (Collective::AllToAll, true),
    (Collective::Send, false),
    (Collective::Barrier, false),
];

/// The names of all operators.
pub const OPS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "mulsum"];

/// One call of a whole job. The fields may be changed at will.
#[derive(Clone, Debug)]
pub struct Case {
    /// Decides the data, the lengths of uneven segments and where each rank's buffers lie.
    pub seed: u64,
    pub ranks: usize,
    pub collective: Collective,
    pub uneven: bool,
    pub data_type: DataType,
    /// One of [`OPS`].
    pub op: &'static str,
    pub root: usize,
    /// The elements in a segment, or the most if they are uneven.
    pub count: usize,
    /// `None` lets each rank choose for itself.
    pub in_place: Option<bool>,
}

/// `cases` random cases with buffers of up to `most_bytes`. The kinds alternate.
pub fn sweep(seed: u64, ranks: usize, cases: usize, most_bytes: usize) -> Vec<Case> {
    let mut random = Random::new(&[seed, ranks as u64]);
    let case = |&kind| Case::random(&mut random, ranks, kind, most_bytes);
    KINDS.iter().cycle().take(cases).map(case).collect()
}

/// A random case of each reducing kind for each type and operator: 336 in all.
pub fn every_reduction(seed: u64, ranks: usize, most_bytes: usize) -> Vec<Case> {
    let mut random = Random::new(&[seed, ranks as u64]);
    let mut cases = Vec::new();
    for kind in KINDS.into_iter().filter(|(collective, _)| collective.reduces()) {
        for &data_type in DataType::ALL {
            for op in OPS {
                let case = Case::random_of(&mut random, ranks, kind, data_type, most_bytes);
                cases.push(Case { op, ..case });
            }
        }
    }
    cases
}

impl Case {
    pub fn random(
        random: &mut Random,
        ranks: usize,
        kind: (Collective, bool),
        most_bytes: usize,
    ) -> Self {
        let data_type = random.pick(DataType::ALL);
        Self::random_of(random, ranks, kind, data_type, most_bytes)
    }

    fn random_of(
        random: &mut Random,
        ranks: usize,
        (collective, uneven): (Collective, bool),
        data_type: DataType,
        most_bytes: usize,
    ) -> Self {
        use Collective::*;
        let segments =
            if matches!(collective, AllReduce | Reduce | Broadcast | Send) { 1 } else { ranks };
        let most = most_bytes / data_type.size() / segments;
        let limit = most >> random.below(most.max(1).ilog2() as usize + 1);
        let count = match random.below(8) {
            0 => random.below(2 * ranks),
            1 => most - random.below(most / 2 + 1),
            // Favour sizes near powers of two, where the library switches code paths.
            2 => (1 << limit.max(1).ilog2()) + random.below(3) - 1,
            _ => random.below(limit + 1) | 1,
        };
        Self {
            seed: random.bits(),
            ranks,
            collective,
            uneven,
            data_type,
            op: random.pick(&OPS),
            root: random.below(ranks),
            count: count.min(most),
            in_place: random.pick(&[None, Some(false), Some(true)]),
        }
    }

    /// The length of the segment that goes from one rank to another.
    fn between(&self, from: usize, to: usize) -> usize {
        let key = match self.collective {
            _ if !self.uneven => return self.count,
            Collective::AllGather => [from, 0],
            Collective::ReduceScatter => [to, 0],
            // Only then can an all-to-all be in place.
            _ if self.in_place != Some(false) => [from.min(to), from.max(to)],
            _ => [from, to],
        };
        let mut random = Random::new(&[self.seed, 1, key[0] as u64, key[1] as u64]);
        let any = random.below(self.count + 1);
        random.pick(&[0, self.count.min(1), any, any, self.count])
    }

    /// The length of each segment that `rank` sends.
    pub fn send_counts(&self, rank: usize) -> Vec<usize> {
        (0..self.ranks).map(|to| self.between(rank, to)).collect()
    }

    /// The length of each segment that `rank` receives.
    pub fn receive_counts(&self, rank: usize) -> Vec<usize> {
        (0..self.ranks).map(|from| self.between(from, rank)).collect()
    }

    /// The elements of the input of `from` that are meant for `to`.
    fn part(&self, from: usize, to: usize) -> Range<usize> {
        let start = (0..to).map(|earlier| self.between(from, earlier)).sum();
        start..start + self.between(from, to)
    }

    fn values(&self) -> Values {
        let op = self.collective.reduces().then_some(self.op);
        Values { seed: self.seed, ranks: self.ranks, data_type: self.data_type, op }
    }

    /// The operator as `rank` passes it.
    pub fn op_on(&self, rank: usize) -> Op {
        self.values().op_on(rank)
    }

    /// The input of `rank`, if it has one.
    fn input(&self, rank: usize) -> Option<Vec<u8>> {
        let len = match self.collective {
            Collective::Barrier => return None,
            Collective::Broadcast | Collective::Scatter if rank != self.root => return None,
            Collective::ReduceScatter | Collective::Scatter | Collective::AllToAll => {
                self.part(rank, self.ranks - 1).end
            }
            _ => self.between(rank, rank),
        };
        Some(self.values().input(rank, 0..len))
    }

    /// The output of `rank`, if it has one.
    fn output(&self, rank: usize) -> Option<Vec<u8>> {
        let values = self.values();
        let whole = |from| values.input(from, 0..self.between(from, rank));
        let part = |from| values.input(from, self.part(from, rank));
        let everyone = 0..self.ranks;
        Some(match self.collective {
            Collective::Barrier => return None,
            Collective::Reduce | Collective::Gather if rank != self.root => return None,
            Collective::AllReduce | Collective::Reduce => values.reduced(0..self.count),
            Collective::ReduceScatter => values.reduced(self.part(rank, rank)),
            Collective::Broadcast => whole(self.root),
            Collective::AllGather | Collective::Gather => {
                everyone.map(whole).collect::<Vec<_>>().concat()
            }
            Collective::Scatter => part(self.root),
            Collective::AllToAll => everyone.map(part).collect::<Vec<_>>().concat(),
            Collective::Send => whole((rank + self.ranks - self.root) % self.ranks),
            other => panic!("{other} is no kind of case"),
        })
    }

    fn calls(&self, rank: usize) -> Vec<Call> {
        let counts = match self.collective {
            _ if !self.uneven => Counts::Even(self.count),
            Collective::AllGather => Counts::per_rank(&self.receive_counts(rank)),
            Collective::ReduceScatter => Counts::per_rank(&self.send_counts(rank)),
            _ => Counts::per_pair(&self.send_counts(rank), &self.receive_counts(rank)),
        };
        let call = |collective| Call::new(collective, self.data_type, counts.clone());
        match self.collective {
            Collective::Barrier => vec![Call::barrier()],
            Collective::Send => vec![
                call(Collective::Send).with_root((rank + self.root) % self.ranks),
                call(Collective::Receive).with_root((rank + self.ranks - self.root) % self.ranks),
            ],
            other => {
                let root = if other.is_rooted() { self.root } else { 0 };
                vec![call(other).with_op(self.op_on(rank)).with_root(root)]
            }
        }
    }

    /// The part of `rank` in this case.
    pub fn trial(&self, rank: usize) -> Trial {
        let mut random = Random::new(&[self.seed, 2, rank as u64]);
        let size = self.data_type.size();
        let in_place =
            self.in_place.unwrap_or(random.below(2) == 0) && self.collective != Collective::Send;
        let (input, output) = (self.input(rank), self.output(rank));
        let [input_len, output_len] =
            [&input, &output].map(|data| data.as_ref().map_or(0, Vec::len));

        let mut end = 0_usize;
        let mut place = |bytes: usize| {
            let skew = random.below(2) * random.below(64 / size) * size;
            let start = (end + GUARD_BYTES).next_multiple_of(64) + skew;
            end = start + bytes;
            start
        };
        let (input_at, output_at) = if in_place && input.is_some() && output.is_some() {
            let start = place(input_len.max(output_len));
            let skip = |counts: Vec<usize>| start + counts[..rank].iter().sum::<usize>() * size;
            match self.collective {
                Collective::AllGather | Collective::Gather => {
                    (skip(self.receive_counts(rank)), start)
                }
                Collective::ReduceScatter | Collective::Scatter => {
                    (start, skip(self.send_counts(rank)))
                }
                _ => (start, start),
            }
        } else {
            (place(input_len), place(output_len))
        };

        let mut before = vec![GUARD; (end + GUARD_BYTES).next_multiple_of(64)];
        let write = |memory: &mut [u8], at: usize, data: Option<Vec<u8>>| {
            let data = data?;
            memory[at..][..data.len()].copy_from_slice(&data);
            Some(at..at + data.len())
        };
        write(&mut before, output_at, Some(vec![UNWRITTEN; output_len]));
        let input = write(&mut before, input_at, input);
        let mut after = before.clone();
        let output = write(&mut after, output_at, output);
        Trial { case: self.clone(), rank, before, after, input, output, in_place }
    }
}

/// One rank's memory around a call: its buffers, each at its own alignment, between guard bytes.
pub struct Trial {
    pub case: Case,
    pub rank: usize,
    /// What the memory must hold when the call starts. Its length is a multiple of 64.
    pub before: Vec<u8>,
    after: Vec<u8>,
    /// Where the input lies in the memory, in bytes, if the rank has one.
    pub input: Option<Range<usize>>,
    /// Where the output lies.
    pub output: Option<Range<usize>>,
    pub in_place: bool,
}

impl Trial {
    /// The calls to make as one group, on memory that starts at `base`.
    pub fn calls(&self, base: *mut u8) -> Vec<(Call, RawBuffers)> {
        let pointer = |range: &Option<Range<usize>>| {
            range.as_ref().map_or(std::ptr::null_mut(), |range| base.wrapping_add(range.start))
        };
        let buffers = RawBuffers { input: pointer(&self.input), output: pointer(&self.output) };
        self.case.calls(self.rank).into_iter().map(|call| (call, buffers)).collect()
    }

    /// Asserts that the output is right, and that nothing else has changed.
    #[track_caller]
    pub fn check(&self, memory: &[u8]) {
        if *memory == *self.after {
            return;
        }
        assert_eq!(memory.len(), self.after.len());
        let wrong: Vec<_> = (0..memory.len()).filter(|&at| memory[at] != self.after[at]).collect();
        let size = self.case.data_type.size();
        let at = wrong[0] / size * size;
        panic!(
            "rank {}: {} wrong bytes in {at}..={}, with the input at {:?} and the output at {:?}\n\
             the first element is {:02x?}, not {:02x?}; it was {:02x?}\n{:?}",
            self.rank,
            wrong.len(),
            wrong[wrong.len() - 1],
            self.input,
            self.output,
            &memory[at..][..size],
            &self.after[at..][..size],
            &self.before[at..][..size],
            self.case,
        );
    }
}
