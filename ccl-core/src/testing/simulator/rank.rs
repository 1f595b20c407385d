//! The application that every process runs: make random calls, and shrink when one fails.

use alloc::vec::Vec;
use core::time::Duration;

use super::episode::Episode;
use super::fault::Severity;
use super::invariants::Stage;
use super::job::Job;
use super::random::{Random, mix};
use super::step::{Memory, Step};
use super::world::{PEER_TIMEOUT, Shared};
use crate::executor::Communicator;
use crate::types::{Collective, Result};

/// A communicator and the memory that it uses, in the order in which they must be dropped.
struct Rank {
    job: Job,
    communicator: Communicator,
    memory: Vec<Memory>,
}

pub async fn main(world: Shared, process: usize) {
    let start = world.with(|world| world.random.time(world.jitter * 4));
    world.sleep(process, start).await;
    let outcome = work(&world, process).await;
    world.with(|world| match outcome {
        Ok(()) => world.reach(process, Stage::Finished),
        Err(error) => {
            world.note(format_args!("process {process} gives up: {error}"));
            world.record.last_errors.insert(process, error);
        }
    });
}

async fn work(world: &Shared, process: usize) -> Result<()> {
    let mut job = Job::rendezvous(world, process).await?;
    let communicator = job.connect().await?;
    let mut rank = Rank { job, communicator, memory: Vec::new() };
    let mut mistake = world.with(|world| world.faults.mistake).filter(|it| it.0 == process);
    loop {
        world.with(|world| world.reach(process, Stage::Calling));
        let Err(error) = rank.make_calls(mistake.take().map(|(_, step)| step)).await else {
            return Ok(());
        };
        world.with(|world| {
            world.check_error(&rank.job, &error);
            world.reach(process, Stage::Shrinking);
            world.processes[process].abort.check()
        })?;
        rank.random_delay().await;
        let (job, communicator) = rank.job.shrink().await?;
        rank = Rank { job, communicator, memory: Vec::new() };
    }
}

impl Rank {
    async fn make_calls(&mut self, mut mistake: Option<usize>) -> Result<()> {
        let Job { rank, size, name, ref world, .. } = self.job;
        let mut random = Random::new(world.with(|world| world.seed), mix(name, 1));
        let mut episode = Episode::random(&mut random, size).map(|it| (random.below(3), it));
        for number in 0..3 + random.below(6) {
            if let Some((_, episode)) = episode.take_if(|(at, _)| *at == number) {
                self.run_episode(episode, mistake.take_if(|at| *at >= number).is_some()).await?;
            }
            let mut steps = Step::group(&mut random, size);
            self.random_delay().await;
            let (job, world) = (&self.job, &self.job.world);
            world.with(|world| {
                // A rank's message to itself is checked before the call, and not by a peer.
                if mistake == Some(number) && !steps[steps.len() / 2].is_to_self() {
                    let middle = steps.len() / 2;
                    steps[middle] = steps[middle].mistaken(&mut world.random);
                    world.faults.count(Severity::Severe);
                    world.note(format_args!("FAULT the next call is a mistake"));
                }
                *world.record.arrivals.entry((name, number)).or_default() += 1;
                if world.trace.is_some() {
                    world.note(format_args!("{} starts {steps:?}", job.describe()));
                }
            });
            let calls: Vec<_>;
            (calls, self.memory) = steps.iter().map(|step| step.prepare(rank)).unzip();
            // SAFETY: the memory is left alone until the calls end, and outlives the communicator.
            unsafe { job.run(&mut self.communicator, &calls) }.await?;
            world.with(|world| {
                for (step, memory) in steps.iter().zip(&self.memory) {
                    let is_early = step.collective == Collective::Barrier
                        && world.record.arrivals[&(name, number)] < size;
                    world.check_result(job, step, step.is_right(rank, memory) && !is_early);
                }
            });
        }
        Ok(())
    }

    async fn run_episode(&mut self, episode: Episode, errs: bool) -> Result<()> {
        self.random_delay().await;
        let (job, world) = (&self.job, &self.job.world);
        world.with(|world| {
            world.note(format_args!("{} starts {episode:?}", job.describe()));
            if errs {
                world.faults.count(Severity::Severe);
                world.note(format_args!("FAULT that is with a mistake"));
            }
        });
        let is_right = episode.run(job, &mut self.communicator, errs).await?;
        world.with(|world| world.check_result(job, &episode, is_right));
        Ok(())
    }

    /// Now and then a rank is late by more than the peer timeout, which is no fault.
    async fn random_delay(&self) {
        let time = self.job.world.with(|world| match world.random.below(400) {
            0 => 2 * PEER_TIMEOUT,
            1..100 => world.random.time(world.jitter * 4),
            _ => Duration::ZERO,
        });
        if !time.is_zero() {
            self.job.world.sleep(self.job.process, time).await;
        }
    }
}
