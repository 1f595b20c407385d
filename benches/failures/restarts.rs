//! Kills the workers of an elastic job at random, starts each again with the same environment, and
//! checks that the members stay one job.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::Duration;

use ccl::{Builder, Communicator, Op, Result};

use crate::survivor::{introduce, sum};
use crate::workers::{Report, WorkerPool, mix, now, quantile, report};

/// The longest pause between events. It is about as long as a start, a shrink and an admit.
const LONGEST_PAUSE_MICROS: u64 = 40_000;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Root {
    /// CCL_ROOT=file:PATH
    File,
    /// CCL_ROOT=host:port
    Address,
    /// MASTER_ADDR and MASTER_PORT
    Master,
}

struct Scheduler {
    pool: WorkerPool,
    draws: u64,
    /// The latest worker that was started as each rank.
    workers: Vec<u32>,
    founders: Vec<u32>,
    killed: BTreeSet<u32>,
    /// The newest communicator on which a sum has succeeded, its workers, and those that said so.
    generation: u64,
    members: Vec<u32>,
    good: Vec<u32>,
}

pub fn run(mut pool: WorkerPool, root: Root, (kills, seed): (u32, u64)) {
    let port = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).unwrap().port();
    pool.variables = match root {
        Root::File => Vec::new(),
        Root::Address => vec![("CCL_ROOT", format!("127.0.0.1:{port}"))],
        Root::Master => vec![
            ("CCL_ROOT", String::new()),
            ("CCL_RANK", String::new()),
            ("MASTER_ADDR", "localhost".into()),
            ("MASTER_PORT", (port - 1).to_string()),
        ],
    };
    let workers: Vec<_> = (0..pool.ranks).map(|rank| start(&mut pool, rank)).collect();
    let (killed, generation, members, good) = Default::default();
    let (founders, draws) = (workers.clone(), mix(seed));
    let mut it = Scheduler { pool, draws, workers, founders, killed, generation, members, good };
    let (mut done, mut in_recovery, mut of_rank_0, mut times) = (0, 0, 0, Vec::new());
    it.wait_for_all_ranks();
    while done < kills {
        // One rank is spared, since a job that loses all of them rightly starts afresh.
        let (ranks, mut last) = (it.pool.ranks as u64, now());
        let (spared, count) = (it.draw(ranks), (1 + it.draw(6) as u32).min(kills - done));
        for _ in 0..count {
            let rank = ((spared + 1 + it.draw(ranks - 1)) % ranks) as usize;
            in_recovery += u32::from(!it.has_all_ranks());
            of_rank_0 += u32::from(rank == 0);
            it.replace(rank);
            last = now();
            it.pause();
        }
        done += count;
        times.extend(
            it.wait_for_all_ranks().map(|end| end.saturating_sub(last).as_secs_f64() * 1e3),
        );
    }
    let [median, most] = [0.5, 1.0].map(|share| quantile(&mut times, share));
    println!(
        "{} ranks over {} with the root {root:?} stayed one job through {kills} kills, {of_rank_0} \
         of rank 0 and {in_recovery} during a recovery; every sum was right\nfrom the last \
         restart of a burst to a good all-reduce on all ranks: median {median:.1} ms, longest \
         {most:.1} ms",
        it.pool.ranks, it.pool.transport,
    );
}

fn start(pool: &mut WorkerPool, rank: usize) -> u32 {
    pool.start(&["elastic-rank"], Some(rank))
}

impl Scheduler {
    fn draw(&mut self, limit: u64) -> u64 {
        self.draws = mix(self.draws);
        self.draws % limit
    }

    /// Half the replacements start at once, before anyone can have noticed the death.
    fn replace(&mut self, rank: usize) {
        self.pool.kill(self.workers[rank]);
        self.killed.insert(self.workers[rank]);
        if self.draw(2) == 0 {
            self.pause();
        }
        self.workers[rank] = start(&mut self.pool, rank);
    }

    fn pause(&mut self) {
        let pause = self.draw(LONGEST_PAUSE_MICROS) >> self.draw(4);
        let end = now() + Duration::from_micros(pause);
        while let Some(report) = self.pool.next_before(end) {
            self.handle(&report);
        }
    }

    fn has_all_ranks(&self) -> bool {
        self.members.len() == self.workers.len()
            && self.workers.iter().all(|worker| self.good.contains(worker))
    }

    /// Returns the time of the last report that this took, if it took any.
    fn wait_for_all_ranks(&mut self) -> Option<Duration> {
        let mut time = None;
        while !self.has_all_ranks() {
            let report = self.pool.next();
            self.handle(&report);
            time = Some(report.time);
        }
        self.pool.reap();
        time
    }

    fn handle(&mut self, Report { worker, numbers, .. }: &Report) {
        let (generation, members) = (numbers[0], numbers[1..].iter().map(|it| *it as u32));
        let members: Vec<_> = members.collect();
        assert!(
            generation > 1 || members == self.founders,
            "a second job has started: {members:?}"
        );
        if generation < self.generation {
            return;
        }
        let is_whole = self.good.iter().all(|it| members.contains(it) || self.killed.contains(it));
        let is_new = generation > self.generation;
        assert!(
            is_whole && (is_new || members == self.members),
            "the job has split: {:?} and {members:?}",
            self.members
        );
        if is_new {
            (self.generation, self.members, self.good) = (generation, members, Vec::new());
        }
        self.good.push(*worker);
    }
}

/// A worker. No error may end it.
pub fn run_rank() {
    let (mut comm, mut generation) = (Builder::new().elastic().build().unwrap(), 0);
    loop {
        comm = work(&comm, &mut generation).or_else(|_| comm.shrink()).unwrap();
    }
}

/// Runs all-reduces until one fails, or until a process waits.
fn work(comm: &Communicator, generation: &mut u64) -> Result<Communicator> {
    let members = introduce(comm, generation)?;
    for step in 0.. {
        sum(comm, &members, *generation << 32 | step, 12)?;
        if step == 0 {
            report("good", [*generation].into_iter().chain(members.iter().copied()));
        }
        let mut waiting = [comm.waiting_ranks() as u64];
        comm.all_reduce(&mut waiting, Op::Max)?;
        if waiting != [0] {
            break;
        }
    }
    comm.admit()
}
