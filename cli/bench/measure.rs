//! Times one case and checks its results.

use std::time::{Duration, Instant};

use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{DataType, Op, Result};

use super::backend::{Backend, Buffer, Group};
use super::case::Case;
use super::pattern::Pattern;

/// A call this long is steady enough in fewer batches.
const SLOW_CALL: Duration = Duration::from_millis(50);

/// How many calls to time, and in what batches.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub warm_up_calls: u64,
    /// Calls in a batch, or `None` for enough to last `batch_time`.
    pub calls: Option<u64>,
    pub batch_time: Duration,
    pub batches: usize,
    pub batches_of_slow_calls: usize,
}

impl Sampling {
    pub const FULL: Self = Self {
        warm_up_calls: 1,
        calls: None,
        batch_time: Duration::from_millis(8),
        batches: 7,
        batches_of_slow_calls: 3,
    };
    pub const SURVEY: Self = Self {
        batch_time: Duration::from_micros(100),
        batches: 3,
        batches_of_slow_calls: 1,
        ..Self::FULL
    };
}

/// The result of a case, the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// For one call, on the slowest rank.
    pub seconds: f64,
    /// Elements, on all ranks together.
    pub wrong: u64,
}

struct RankBuffers {
    /// The input and the output. A call in place uses the output alone.
    data: [Box<dyn Buffer>; 2],
    /// One word, for [`Runner::combine`].
    word: Box<dyn Buffer>,
}

/// The buffers of this process's ranks. All processes must call the same methods in turn.
pub struct Runner<'a> {
    backend: &'a dyn Backend,
    sampling: Sampling,
    buffers: Vec<RankBuffers>,
    capacity: usize,
    /// Changes with each fill, so that data left from an earlier call never passes the check.
    salt: usize,
    /// The wrong elements that this process saw, which no fault in `combine` can hide.
    pub wrong_here: u64,
}

impl<'a> Runner<'a> {
    /// For cases of up to `capacity` bytes.
    pub fn new(backend: &'a dyn Backend, sampling: Sampling, capacity: usize) -> Result<Self> {
        let capacity = capacity.max(1);
        let allocate = |local| {
            let data = [backend.allocate(local, capacity)?, backend.allocate(local, capacity)?];
            Ok(RankBuffers { data, word: backend.allocate(local, size_of::<u64>())? })
        };
        let buffers = (0..backend.ranks().len()).map(allocate).collect::<Result<_>>()?;
        Ok(Self { backend, sampling, buffers, capacity, salt: 0, wrong_here: 0 })
    }

    /// The bytes that each rank has allocated.
    pub fn buffer_bytes(&self) -> usize {
        2 * self.capacity
    }

    pub fn measure(&mut self, case: &Case, pattern: &Pattern) -> Result<Measurement> {
        assert!(case.bytes() <= self.capacity);
        let groups = self.groups(case);
        self.fill_inputs(case, pattern)?;
        self.run(&groups, self.sampling.warm_up_calls)?;
        let (calls, first) = self.calibrate(&groups)?;
        let is_slow = first >= SLOW_CALL.as_secs_f64();
        let batches =
            if is_slow { self.sampling.batches_of_slow_calls } else { self.sampling.batches };
        // The calibration's last batch counts as the first.
        let mut times = vec![first];
        while times.len() < batches {
            times.push(self.batch(&groups, calls)?);
        }
        times.sort_by(f64::total_cmp);
        let mut wrong = 0;
        if !case.in_place {
            wrong += self.count_wrong(case, pattern)?;
        }
        // Repeated in-place calls reduce their own results, and repeated out-of-place calls would
        // hide stale data. So check one more call, on new data.
        self.fill_inputs(case, pattern)?;
        self.run(&groups, 1)?;
        wrong = wrong.max(self.count_wrong(case, pattern)?);
        self.wrong_here += wrong;
        Ok(Measurement { seconds: times[batches / 2], wrong: self.combine(wrong, Op::Sum)? })
    }

    /// Reduces one `value` from each process, by sum or maximum.
    pub fn combine(&mut self, value: u64, op: Op) -> Result<u64> {
        let call = Call::new(Collective::AllReduce, DataType::U64, Counts::Even(1)).with_op(op);
        let mut groups = Vec::new();
        for (local, RankBuffers { word, .. }) in self.buffers.iter_mut().enumerate() {
            word.fill(0..8, &if local == 0 { value } else { 0 }.to_ne_bytes())?;
            let buffers = RawBuffers { input: word.address(), output: word.address() };
            groups.push(vec![(call.clone(), buffers)]);
        }
        self.run(&groups, 1)?;
        let word = self.buffers[0].word.read(0..8)?;
        Ok(u64::from_ne_bytes(word.try_into().expect("8 bytes were read")))
    }

    fn groups(&self, case: &Case) -> Vec<Group> {
        let group = |(rank, RankBuffers { data, .. }): (usize, &RankBuffers)| {
            let [input, output] = case.offsets(rank).map(|offset| offset * case.data_type.size());
            let input = data[usize::from(case.in_place)].address().wrapping_add(input);
            case.group(rank, RawBuffers { input, output: data[1].address().wrapping_add(output) })
        };
        self.backend.ranks().zip(&self.buffers).map(group).collect()
    }

    /// Poisons the outputs, and then writes the inputs, which overlap them in an in-place call.
    fn fill_inputs(&mut self, case: &Case, pattern: &Pattern) -> Result<()> {
        self.salt += 1;
        let ranks = self.backend.ranks().zip(&mut self.buffers).zip(&pattern.inputs);
        for ((rank, RankBuffers { data, .. }), table) in ranks {
            let [input, output] = case.offsets(rank);
            pattern.poison.fill(&mut *data[1], output, &case.output(rank), self.salt)?;
            table.fill(
                &mut *data[usize::from(case.in_place)],
                input,
                &case.input(rank),
                self.salt,
            )?;
        }
        Ok(())
    }

    fn count_wrong(&mut self, case: &Case, pattern: &Pattern) -> Result<u64> {
        let count = |(rank, RankBuffers { data, .. }): (usize, &mut RankBuffers)| {
            let offset = case.offsets(rank)[1];
            pattern.result.count_wrong(&mut *data[1], offset, &case.output(rank), self.salt)
        };
        self.backend.ranks().zip(&mut self.buffers).map(count).sum()
    }

    /// The calls in a batch, and the time for each in a batch of that many.
    fn calibrate(&mut self, groups: &[Group]) -> Result<(u64, f64)> {
        let mut calls = self.sampling.calls.unwrap_or(1);
        loop {
            let seconds = self.batch(groups, calls)?;
            let long_enough = seconds * calls as f64 >= self.sampling.batch_time.as_secs_f64();
            if long_enough || self.sampling.calls.is_some() {
                return Ok((calls, seconds));
            }
            calls *= 2;
        }
    }

    /// Seconds for each call, on the slowest rank.
    fn batch(&mut self, groups: &[Group], calls: u64) -> Result<f64> {
        self.run(&vec![vec![(Call::barrier(), RawBuffers::NONE)]; groups.len()], 1)?;
        let start = Instant::now();
        self.run(groups, calls)?;
        let nanoseconds = self.combine(start.elapsed().as_nanos() as u64, Op::Max)?;
        Ok(nanoseconds as f64 * 1e-9 / calls as f64)
    }

    fn run(&self, groups: &[Group], repeats: u64) -> Result<()> {
        // SAFETY: every group is made in this file from `self.buffers`, which hold any case.
        unsafe { self.backend.run(groups, repeats) }
    }
}
