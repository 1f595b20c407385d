//! Kills workers at random, supplies replacements, and checks that the survivors stay one job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::restarts;
use crate::workers::{Report, WorkerPool, mix, now, quantile};

/// The longest pause before a kill. It is about as long as a shrink and a grow together.
const LONGEST_PAUSE_MICROS: u64 = 15_000;

#[derive(clap::Args)]
#[group(id = "killing")]
pub struct Args {
    /// How many processes to kill
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    kills: u32,
    /// Chooses the faults, the victims and the pauses
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Make the job elastic, at this kind of root, and start each victim again as it was
    #[arg(long, value_name = "ROOT")]
    restart: Option<restarts::Root>,
}

struct Chaos {
    pool: WorkerPool,
    draws: u64,
    /// The newest communicator on which a sum has succeeded, and its workers.
    generation: u64,
    members: Vec<u32>,
    /// When each of those workers finished its first sum.
    good: BTreeMap<u32, Duration>,
    killed: BTreeSet<u32>,
    /// The kills from which the job has yet to recover.
    open: Vec<(u32, Duration)>,
    recoveries: Vec<f64>,
    spare: u32,
    /// The worker that is joining, with its rank and unique id.
    newcomer: Option<(u32, Vec<u64>)>,
}

pub fn run(mut pool: WorkerPool, args: &Args) {
    if let Some(root) = args.restart {
        return restarts::run(pool, root, (args.kills, args.seed));
    }
    let members = (0..pool.ranks).map(|rank| pool.start(&["survivor"], Some(rank))).collect();
    let spare = pool.start(&["survivor"], None);
    let (good, killed, open, recoveries, newcomer) = Default::default();
    let draws = mix(args.seed);
    let mut chaos = Chaos {
        pool,
        draws,
        generation: 0,
        members,
        good,
        killed,
        open,
        recoveries,
        spare,
        newcomer,
    };
    let (mut kills, mut in_recovery, start) = (0, 0, now());
    while kills < args.kills {
        chaos.wait_for_all_ranks();
        // One kill in three is followed at once by another. At least one worker survives.
        let most = (chaos.pool.ranks as u32 - 1).min(args.kills - kills);
        for index in 0..most {
            if index > 0 && chaos.draw(3) != 0 {
                break;
            }
            chaos.pause();
            in_recovery += u32::from(!chaos.has_all_ranks());
            chaos.kill_one();
            kills += 1;
        }
    }
    chaos.wait_for_all_ranks();
    let Chaos { pool, mut recoveries, .. } = chaos;
    let [median, high, most] = [0.5, 0.99, 1.0].map(|share| quantile(&mut recoveries, share));
    println!(
        "{} ranks over {} survived {kills} kills in {:.0} s, {in_recovery} of them during a \
         recovery; every sum was right\nfrom the kill of a rank to the next good all-reduce on all \
         survivors: median {median:.1} ms, 99th percentile {high:.1} ms, longest {most:.1} ms",
        pool.ranks,
        pool.transport,
        (now() - start).as_secs_f64(),
    );
}

impl Chaos {
    fn draw(&mut self, limit: u64) -> u64 {
        self.draws = self.draws.wrapping_add(1);
        mix(self.draws) % limit
    }

    fn living(&self) -> impl Iterator<Item = u32> {
        self.members.iter().copied().filter(|worker| !self.killed.contains(worker))
    }

    fn has_all_ranks(&self) -> bool {
        self.good.len() == self.pool.ranks && self.living().count() == self.pool.ranks
    }

    fn wait_for_all_ranks(&mut self) {
        while !self.has_all_ranks() {
            let report = self.pool.next();
            self.handle(report);
        }
        self.pool.reap();
        self.killed.clear();
    }

    fn pause(&mut self) {
        let end = now() + Duration::from_micros(self.draw(LONGEST_PAUSE_MICROS));
        while let Some(report) = self.pool.next_before(end) {
            self.handle(report);
        }
    }

    fn kill_one(&mut self) {
        let newcomer = self.newcomer.as_ref().map(|(worker, _)| *worker);
        let candidates: Vec<_> = self.living().chain(newcomer).collect();
        let victim = candidates[self.draw(candidates.len() as u64) as usize];
        let time = now();
        self.pool.kill(victim);
        self.killed.insert(victim);
        match self.newcomer.take_if(|(worker, _)| *worker == victim) {
            Some((_, assignment)) => self.start_replacement(assignment),
            None => self.open.push((victim, time)),
        }
    }

    fn start_replacement(&mut self, assignment: Vec<u64>) {
        // The previous replacement's grow was cancelled, so it would wait forever.
        if let Some((worker, _)) = self.newcomer.take() {
            self.pool.kill(worker);
            self.killed.insert(worker);
        }
        self.pool.tell(self.spare, &assignment);
        self.newcomer = Some((self.spare, assignment));
        self.spare = self.pool.start(&["survivor"], None);
    }

    fn handle(&mut self, Report { event, worker, time, numbers }: Report) {
        if event == "vacancy" {
            return self.start_replacement(numbers);
        }
        let members: Vec<_> = numbers[1..].iter().map(|worker| *worker as u32).collect();
        if numbers[0] < self.generation {
            return;
        }
        let is_whole = self.living().all(|worker| members.contains(&worker));
        let is_new = numbers[0] > self.generation;
        assert!(
            is_whole && (is_new || members == self.members),
            "the job has split: {:?} and {members:?}",
            self.members
        );
        if is_new {
            self.newcomer.take_if(|(worker, _)| members.contains(worker));
            (self.generation, self.members, self.good) = (numbers[0], members, BTreeMap::new());
        }
        self.good.insert(worker, time);
        if self.good.len() == self.members.len() {
            let end = *self.good.values().max().unwrap();
            let recovered = self.open.extract_if(.., |(victim, _)| !self.members.contains(victim));
            let millis = |(_, start)| end.saturating_sub(start).as_secs_f64() * 1e3;
            self.recoveries.extend(recovered.map(millis));
        }
    }
}
