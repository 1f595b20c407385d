//! Times the algorithms against each other, and finds the sizes at which the model picks wrongly.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fmt::Write;
use std::time::{Duration, Instant};

use ccl::planning::{self, Algorithm, Rule, Topology};
use ccl::raw::{Call, Collective, RawBuffers};
use ccl::{Communicator, Op, Result, Settings};

use crate::{duplicate, model};

const SIZE_FACTOR: usize = 4;
/// Only the model's best candidates are timed, as each needs a communicator with links of its own.
const MAX_CANDIDATES: usize = 6;
/// A candidate is skipped if the model predicts it to be this many times slower than its choice.
const MAX_PREDICTED_SLOWDOWN: u32 = 4;
/// Candidates are timed in turn, so that a drift in the machine's speed affects all alike.
const BATCHES: usize = 7;
const BATCHES_OF_SLOW_CALLS: usize = 3;
const SLOW_CALL: Duration = Duration::from_millis(20);
const BATCH_TIME: Duration = Duration::from_millis(1);
/// The links' memory is faulted in by this many calls of this size.
const WARM_UP_CALLS: usize = 64;
const WARM_UP_BYTES: usize = 16 << 10;
const WARM_UP_TIME: Duration = Duration::from_millis(200);
/// A rule needs a win by this factor in three batches out of four, so that noise seldom makes one.
const CLEAR_WIN: f64 = 1.1;

/// The timings of the candidate algorithms for one call.
pub struct Comparison {
    collective: Collective,
    size: usize,
    segment_bytes: usize,
    /// Each algorithm's seconds in each batch, starting with the model's choice.
    batches: Vec<(Algorithm, Vec<f64>)>,
}

impl Comparison {
    /// The other algorithms, fastest first, with their times over that of the model's choice in
    /// the same batch, in ascending order.
    fn alternatives(&self) -> Vec<(Algorithm, Vec<f64>)> {
        let relative = |(algorithm, batches): &(Algorithm, Vec<f64>)| {
            (
                *algorithm,
                sorted(batches.iter().zip(&self.batches[0].1).map(|(own, choice)| own / choice)),
            )
        };
        let mut alternatives: Vec<_> = self.batches[1..].iter().map(relative).collect();
        alternatives.sort_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
        alternatives
    }

    /// The algorithm that clearly beats the model's choice, if any does.
    fn better_algorithm(&self) -> Option<Algorithm> {
        let wins = |(_, ratios): &(_, Vec<f64>)| ratios[ratios.len() * 3 / 4] * CLEAR_WIN < 1.0;
        self.alternatives().into_iter().find(wins).map(|(algorithm, _)| algorithm)
    }

    /// A line of the report.
    pub fn row(&self) -> String {
        let ((choice, batches), size) = (&self.batches[0], model::size_text(self.size));
        let micros = median(&sorted(batches.iter().copied())) * 1e6;
        let mut text = format!("{:<14} {size:>8}  {choice:<16} {micros:>10.2} ", self.collective);
        for (algorithm, ratios) in self.alternatives() {
            let mark = if self.better_algorithm() == Some(algorithm) { "*" } else { "" };
            _ = write!(text, " {algorithm} {:.2}{mark}", median(&ratios));
        }
        text.trim_end().to_owned() + "\n"
    }
}

pub const HEADING: &str = "\ncollective         size  model's choice    time (us)  \
    others, in multiples of that time (*: gets a rule)\n";

fn sorted(numbers: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_by(f64::total_cmp);
    numbers
}

fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}

/// All ranks call this together, and get the same times. Each collective's comparisons ascend in
/// size.
pub fn run(
    comm: &Communicator,
    settings: &Settings,
    collectives: &[Collective],
    largest: usize,
    mut report: impl FnMut(&Comparison) -> Result<()>,
) -> Result<Vec<Comparison>> {
    let planner = planning::host_planner(Topology::clone(comm.planner().topology()), settings);
    let (largest, warm_up_size) = (largest.max(8), WARM_UP_BYTES * comm.size().min(64));
    let [input, mut output] =
        [0, 1].map(|_| vec![1_f32; largest.max(warm_up_size) / size_of::<f32>()]);
    let buffers = RawBuffers { input: input.as_ptr().cast(), output: output.as_mut_ptr().cast() };
    let mut comparisons = Vec::new();
    for &collective in collectives {
        let mut comms = BTreeMap::new();
        let warm_up_call = [(model::call(collective, warm_up_size, comm.size()), buffers)];
        let sizes = std::iter::successors(Some(8), |size| Some(size * SIZE_FACTOR));
        let calls = sizes.take_while(|&size| size <= largest);
        let mut calls: Vec<_> =
            calls.map(|it| (it, model::call(collective, it, comm.size()))).collect();
        calls.dedup_by(|a, b| a.1 == b.1);
        for (size, call) in calls {
            let mut candidates = planner.candidates(&call);
            let choice = candidates[0];
            candidates.retain(|it| *it == choice || !it.has_many_peers);
            candidates.retain(|it| it.time / MAX_PREDICTED_SLOWDOWN <= choice.time);
            let candidates = candidates.iter().take(MAX_CANDIDATES).map(|it| it.plan.algorithm);
            let mut batches: Vec<_> = candidates.map(|algorithm| (algorithm, Vec::new())).collect();

            comms.retain(|algorithm, _| batches.iter().any(|it| it.0 == *algorithm));
            for &(algorithm, _) in &batches {
                if let Entry::Vacant(entry) = comms.entry(algorithm) {
                    let forced = entry.insert(comm_using(comm, settings, algorithm)?);
                    // SAFETY: both buffers hold this size, and nothing else uses them.
                    unsafe { warm_up(forced, &warm_up_call)? };
                }
            }
            let segment_bytes = call.counts.longest() * call.data_type.size();
            // SAFETY: both buffers hold the largest size, and nothing else uses them.
            unsafe { time(&comms, &[(call, buffers)], &mut batches)? };
            let size = if collective == Collective::Barrier { 0 } else { size };
            let comparison = Comparison { collective, size, segment_bytes, batches };
            report(&comparison)?;
            comparisons.push(comparison);
        }
    }
    Ok(comparisons)
}

/// Another communicator of the same ranks, which uses `algorithm` wherever it can.
fn comm_using(
    comm: &Communicator,
    settings: &Settings,
    algorithm: Algorithm,
) -> Result<Communicator> {
    let (mut settings, hosts) = (settings.clone(), comm.planner().topology().hosts());
    let rule = |&collective| Rule::new(collective, comm.size(), hosts, algorithm);
    settings.tuning.rules = Collective::ALL.iter().map(rule).collect();
    duplicate::builder(comm, settings)?.build()
}

/// The slowest rank's seconds for each of `repeats` calls.
///
/// # Safety
///
/// As for [`Communicator::run_raw`].
unsafe fn time_batch(
    comm: &Communicator,
    call: &[(Call, RawBuffers)],
    repeats: u32,
) -> Result<f64> {
    comm.barrier()?;
    let start = Instant::now();
    // SAFETY: passed on from the caller.
    (0..repeats).try_for_each(|_| unsafe { comm.run_raw(call) })?;
    let mut seconds = [start.elapsed().as_secs_f64() / f64::from(repeats)];
    comm.all_reduce(&mut seconds, Op::Max).map(|()| seconds[0])
}

/// # Safety
///
/// As for [`time_batch`].
unsafe fn warm_up(comm: &Communicator, call: &[(Call, RawBuffers)]) -> Result<()> {
    let mut seconds = 0.0;
    for _ in 0..WARM_UP_CALLS {
        // SAFETY: passed on from the caller.
        seconds += unsafe { time_batch(comm, call, 1)? };
        if seconds > WARM_UP_TIME.as_secs_f64() {
            break;
        }
    }
    Ok(())
}

/// Fills `batches`.
///
/// # Safety
///
/// As for [`time_batch`].
unsafe fn time(
    comms: &BTreeMap<Algorithm, Communicator>,
    call: &[(Call, RawBuffers)],
    batches: &mut [(Algorithm, Vec<f64>)],
) -> Result<()> {
    // SAFETY: passed on from the caller.
    let time_batch = |algorithm, repeats| unsafe { time_batch(&comms[&algorithm], call, repeats) };
    let (mut repeats, mut seconds) = (1, 0.0);
    // Each try gives a better guess at the calls in a batch.
    for _ in 0..3 {
        seconds = time_batch(batches[0].0, repeats)?;
        repeats = (BATCH_TIME.as_secs_f64() / seconds).clamp(1.0, 1e5) as u32;
        if seconds > SLOW_CALL.as_secs_f64() {
            break;
        }
    }
    let count = if seconds > SLOW_CALL.as_secs_f64() { BATCHES_OF_SLOW_CALLS } else { BATCHES };
    for _ in 0..count {
        for (algorithm, times) in batches.iter_mut() {
            times.push(time_batch(*algorithm, repeats)?);
        }
    }
    Ok(())
}

/// Rules for each collective, up to the last size at which the model's choice lost. Each rule
/// extends halfway to the next size, and that for the largest size has no limit.
pub fn rules(comparisons: &[Comparison], topology: &Topology) -> Vec<Rule> {
    let mut rules = Vec::<Rule>::new();
    for comparisons in comparisons.chunk_by(|a, b| a.collective == b.collective) {
        let ruled = comparisons
            .iter()
            .rposition(|comparison| comparison.better_algorithm().is_some())
            .map_or(0, |last| last + 1);
        for (index, comparison) in comparisons[..ruled].iter().enumerate() {
            let algorithm = comparison.better_algorithm().unwrap_or(comparison.batches[0].0);
            let mut rule =
                Rule::new(comparison.collective, topology.ranks(), topology.hosts(), algorithm);
            if index + 1 < comparisons.len() {
                rule.max_bytes = comparison.segment_bytes * SIZE_FACTOR.isqrt();
            }
            rules.pop_if(|last| (last.collective, last.algorithm) == (rule.collective, algorithm));
            rules.push(rule);
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use ccl::planning::Algorithm::{OneShot, Ring, TwoShot};
    use ccl::transports::{LinkClass, LinkCost};

    use super::*;

    #[test]
    fn only_clear_wins_make_rules() {
        let comparison = |collective, size, choice, ring| Comparison {
            collective,
            size,
            segment_bytes: size,
            batches: vec![(choice, vec![1.0, 3.0, 1.0]), (Ring, vec![ring, 3.0 * ring, 0.1])],
        };
        let comparisons = [
            comparison(Collective::AllReduce, 8, OneShot, 0.95),
            comparison(Collective::AllReduce, 32, TwoShot, 0.5),
            comparison(Collective::AllReduce, 128, TwoShot, 0.8),
            comparison(Collective::AllReduce, 512, TwoShot, 2.0),
            comparison(Collective::Reduce, 8, OneShot, 0.99),
            comparison(Collective::Broadcast, 8, OneShot, 0.5),
        ];
        let cost = LinkCost::typical(LinkClass::HostMemory);
        let rules = rules(&comparisons, &Topology::new(&[[0; 16]; 2], cost, cost));
        let rules: Vec<_> = rules.iter().map(|it| (it.algorithm, it.max_bytes)).collect();
        assert_eq!(rules, [(OneShot, 16), (Ring, 256), (Ring, usize::MAX)]);
    }
}
