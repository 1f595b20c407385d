//! Times the algorithms against each other, and finds the sizes at which the model picks wrongly.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fmt::Write;
use std::time::{Duration, Instant};

use ccl::planning::{self, Algorithm, Rule, Topology};
use ccl::raw::{Call, Collective, RawBuffers};
use ccl::{Builder, Communicator, Op, Result, Settings, UniqueId};

use crate::model;

const SIZE_FACTOR: usize = 4;
/// Only the model's favourites are timed, as each needs a communicator with links of its own.
const MAX_CONTENDERS: usize = 6;
/// Nor is one that the model takes to be this many times slower than its choice.
const HOPELESS: u32 = 4;
/// Contenders take turns, so that a drift in the machine's speed meets all alike.
const LAPS: usize = 7;
const LAPS_OF_SLOW_CALLS: usize = 3;
const SLOW_CALL: Duration = Duration::from_millis(20);
const LAP_TIME: Duration = Duration::from_millis(1);
/// Links touch their memory for the first time while this many messages of this size pass.
const WARM_UP_CALLS: usize = 64;
const WARM_UP_BYTES: usize = 16 << 10;
const WARM_UP_TIME: Duration = Duration::from_millis(200);
/// A rule needs a win by this factor in three laps out of four, so that noise seldom makes one.
const CLEAR_WIN: f64 = 1.1;

/// The algorithms for one call.
pub struct Heat {
    collective: Collective,
    size: usize,
    segment_bytes: usize,
    /// Their seconds in each lap, starting with the model's choice.
    laps: Vec<(Algorithm, Vec<f64>)>,
}

impl Heat {
    /// The other algorithms, fastest first, with their times over that of the model's choice in
    /// the same lap, in ascending order.
    fn rivals(&self) -> Vec<(Algorithm, Vec<f64>)> {
        let relative = |(algorithm, laps): &(Algorithm, Vec<f64>)| {
            (*algorithm, sorted(laps.iter().zip(&self.laps[0].1).map(|(own, choice)| own / choice)))
        };
        let mut rivals: Vec<_> = self.laps[1..].iter().map(relative).collect();
        rivals.sort_by(|a, b| median(&a.1).total_cmp(&median(&b.1)));
        rivals
    }

    /// The algorithm that clearly beats the model's choice, if any does.
    fn upset(&self) -> Option<Algorithm> {
        let wins = |(_, ratios): &(_, Vec<f64>)| ratios[ratios.len() * 3 / 4] * CLEAR_WIN < 1.0;
        self.rivals().into_iter().find(wins).map(|(algorithm, _)| algorithm)
    }

    /// A line of the report.
    pub fn row(&self) -> String {
        let ((choice, laps), size) = (&self.laps[0], model::size_text(self.size));
        let micros = median(&sorted(laps.iter().copied())) * 1e6;
        let mut text = format!("{:<14} {size:>8}  {choice:<16} {micros:>10.2} ", self.collective);
        for (algorithm, ratios) in self.rivals() {
            let mark = if self.upset() == Some(algorithm) { "*" } else { "" };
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

/// All ranks call this together, and get the same times. Each collective's heats ascend in size.
pub fn run(
    comm: &Communicator,
    settings: &Settings,
    collectives: &[Collective],
    largest: usize,
    mut report: impl FnMut(&Heat) -> Result<()>,
) -> Result<Vec<Heat>> {
    let planner = planning::host_planner(Topology::clone(comm.planner().topology()), settings);
    let (largest, warm_up_size) = (largest.max(8), WARM_UP_BYTES * comm.size().min(64));
    let [input, mut output] =
        [0, 1].map(|_| vec![1_f32; largest.max(warm_up_size) / size_of::<f32>()]);
    let buffers = RawBuffers { input: input.as_ptr().cast(), output: output.as_mut_ptr().cast() };
    let mut heats = Vec::new();
    for &collective in collectives {
        let mut siblings = BTreeMap::new();
        let warm_up_call = [(model::call(collective, warm_up_size, comm.size()), buffers)];
        let sizes = std::iter::successors(Some(8), |size| Some(size * SIZE_FACTOR));
        let calls = sizes.take_while(|&size| size <= largest);
        let mut calls: Vec<_> =
            calls.map(|it| (it, model::call(collective, it, comm.size()))).collect();
        calls.dedup_by(|a, b| a.1 == b.1);
        for (size, call) in calls {
            let mut contenders = planner.candidates(&call);
            let choice = contenders[0];
            contenders.retain(|it| *it == choice || !it.has_many_peers);
            contenders.retain(|it| it.time / HOPELESS <= choice.time);
            let contenders = contenders.iter().take(MAX_CONTENDERS).map(|it| it.plan.algorithm);
            let mut laps: Vec<_> = contenders.map(|algorithm| (algorithm, Vec::new())).collect();

            siblings.retain(|algorithm, _| laps.iter().any(|it| it.0 == *algorithm));
            for &(algorithm, _) in &laps {
                if let Entry::Vacant(entry) = siblings.entry(algorithm) {
                    let sibling = entry.insert(sibling(comm, settings, algorithm)?);
                    // SAFETY: both buffers hold this size, and nothing else uses them.
                    unsafe { warm_up(sibling, &warm_up_call)? };
                }
            }
            let segment_bytes = call.counts.longest() * call.data_type.size();
            // SAFETY: both buffers hold the largest size, and nothing else uses them.
            unsafe { time(&siblings, &[(call, buffers)], &mut laps)? };
            let size = if collective == Collective::Barrier { 0 } else { size };
            let heat = Heat { collective, size, segment_bytes, laps };
            report(&heat)?;
            heats.push(heat);
        }
    }
    Ok(heats)
}

/// Another communicator of the same ranks, which uses `algorithm` wherever it can.
fn sibling(comm: &Communicator, settings: &Settings, algorithm: Algorithm) -> Result<Communicator> {
    let (mut settings, hosts) = (settings.clone(), comm.planner().topology().hosts());
    let rule = |&collective| Rule::new(collective, comm.size(), hosts, algorithm);
    settings.tuning.rules = Collective::ALL.iter().map(rule).collect();
    let mut id = [0; UniqueId::BYTES];
    if comm.rank() == 0 {
        id = UniqueId::with_settings(&settings)?.to_bytes();
    }
    comm.broadcast(&mut id, 0)?;
    let builder = Builder::new().settings(settings).unique_id(UniqueId::from_bytes(id));
    builder.rank(comm.rank(), comm.size()).build()
}

/// The slowest rank's seconds for each of `repeats` calls.
///
/// # Safety
///
/// As for [`Communicator::run_raw`].
unsafe fn lap(comm: &Communicator, call: &[(Call, RawBuffers)], repeats: u32) -> Result<f64> {
    comm.barrier()?;
    let start = Instant::now();
    // SAFETY: passed on from the caller.
    (0..repeats).try_for_each(|_| unsafe { comm.run_raw(call) })?;
    let mut seconds = [start.elapsed().as_secs_f64() / f64::from(repeats)];
    comm.all_reduce(&mut seconds, Op::Max).map(|()| seconds[0])
}

/// # Safety
///
/// As for [`lap`].
unsafe fn warm_up(comm: &Communicator, call: &[(Call, RawBuffers)]) -> Result<()> {
    let mut seconds = 0.0;
    for _ in 0..WARM_UP_CALLS {
        // SAFETY: passed on from the caller.
        seconds += unsafe { lap(comm, call, 1)? };
        if seconds > WARM_UP_TIME.as_secs_f64() {
            break;
        }
    }
    Ok(())
}

/// Fills `laps`.
///
/// # Safety
///
/// As for [`lap`].
unsafe fn time(
    siblings: &BTreeMap<Algorithm, Communicator>,
    call: &[(Call, RawBuffers)],
    laps: &mut [(Algorithm, Vec<f64>)],
) -> Result<()> {
    // SAFETY: passed on from the caller.
    let lap = |algorithm, repeats| unsafe { lap(&siblings[&algorithm], call, repeats) };
    let (mut repeats, mut seconds) = (1, 0.0);
    // Each try gives a better guess at the calls in a lap.
    for _ in 0..3 {
        seconds = lap(laps[0].0, repeats)?;
        repeats = (LAP_TIME.as_secs_f64() / seconds).clamp(1.0, 1e5) as u32;
        if seconds > SLOW_CALL.as_secs_f64() {
            break;
        }
    }
    let count = if seconds > SLOW_CALL.as_secs_f64() { LAPS_OF_SLOW_CALLS } else { LAPS };
    for _ in 0..count {
        for (algorithm, times) in laps.iter_mut() {
            times.push(lap(*algorithm, repeats)?);
        }
    }
    Ok(())
}

/// Rules for each collective up to its last upset. Each reaches halfway to the next size, and
/// that for the largest size has no end.
pub fn rules(heats: &[Heat], topology: &Topology) -> Vec<Rule> {
    let mut rules = Vec::<Rule>::new();
    for heats in heats.chunk_by(|a, b| a.collective == b.collective) {
        let ruled =
            heats.iter().rposition(|heat| heat.upset().is_some()).map_or(0, |last| last + 1);
        for (index, heat) in heats[..ruled].iter().enumerate() {
            let algorithm = heat.upset().unwrap_or(heat.laps[0].0);
            let mut rule =
                Rule::new(heat.collective, topology.ranks(), topology.hosts(), algorithm);
            if index + 1 < heats.len() {
                rule.max_bytes = heat.segment_bytes * SIZE_FACTOR.isqrt();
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
        let heat = |collective, size, choice, ring| Heat {
            collective,
            size,
            segment_bytes: size,
            laps: vec![(choice, vec![1.0, 3.0, 1.0]), (Ring, vec![ring, 3.0 * ring, 0.1])],
        };
        let heats = [
            heat(Collective::AllReduce, 8, OneShot, 0.95),
            heat(Collective::AllReduce, 32, TwoShot, 0.5),
            heat(Collective::AllReduce, 128, TwoShot, 0.8),
            heat(Collective::AllReduce, 512, TwoShot, 2.0),
            heat(Collective::Reduce, 8, OneShot, 0.99),
            heat(Collective::Broadcast, 8, OneShot, 0.5),
        ];
        let cost = LinkCost::typical(LinkClass::HostMemory);
        let rules = rules(&heats, &Topology::new(&[[0; 16]; 2], cost, cost));
        let rules: Vec<_> = rules.iter().map(|it| (it.algorithm, it.max_bytes)).collect();
        assert_eq!(rules, [(OneShot, 16), (Ring, 256), (Ring, usize::MAX)]);
    }
}
