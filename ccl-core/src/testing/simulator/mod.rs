//! Runs whole jobs on one thread, with a simulated clock and network.
//!
//! The executor, the planner, the router and the control logic are the real ones. A seed decides
//! all else: the ranks and their calls, every delay, how much a link holds, and who crashes,
//! freezes, aborts, makes a wrong call, is partitioned or has its connections reset, and when. So a
//! seed replays exactly.
//!
//! ```
//! let run = ccl_core::simulator::run(7);
//! assert!(run.violation.is_none(), "{}", ccl_core::simulator::trace(7));
//! ```

mod connections;
mod episode;
mod fault;
mod invariants;
mod job;
mod random;
mod rank;
mod set_up;
mod step;
#[cfg(test)]
mod tests;
mod wires;
mod world;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::task::{Context, Waker};

pub use set_up::{SetUpCost, set_up};
use world::{Shared, Status, World};

/// What happened in one simulated job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// The first invariant that was violated, such as by a hang or a wrong result.
    pub violation: Option<String>,
    /// A hash of every event and its time.
    pub digest: u64,
    /// How many calls ended well and had their results checked, over all ranks.
    pub calls: usize,
    /// How many faults were injected.
    pub faults: usize,
    /// How many communicators were made by shrinking.
    pub shrinks: usize,
}

/// Runs the job that `seed` generates.
pub fn run(seed: u64) -> Run {
    run_job(World::random(seed)).summary()
}

/// Runs the same job, and returns its log of events.
pub fn trace(seed: u64) -> String {
    let mut world = World::random(seed);
    world.trace = Some(String::new());
    run_job(world).trace.unwrap_or_default()
}

fn run_job(world: World) -> World {
    let mut world = simulate(world, rank::main);
    world.check_endings();
    world
}

/// Runs `program` as each process of `world`, until all have ended or the time is up.
fn simulate<F: Future<Output = ()>>(world: World, program: impl Fn(Shared, usize) -> F) -> World {
    let count = world.processes.len();
    let shared = Shared::new(world);
    let start = |process| Some(Box::pin(program(shared.clone(), process)));
    let mut programs: Vec<_> = (0..count).map(start).collect();
    let mut context = Context::from_waker(Waker::noop());
    while let Some(process) = shared.with(World::next_to_run) {
        let is_alive = shared.with(|world| world.processes[process].status == Status::Running);
        let program = programs[process].as_mut().filter(|_| is_alive);
        if program.is_none_or(|program| program.as_mut().poll(&mut context).is_ready()) {
            programs[process] = None;
            shared.with(|world| world.end(process));
        }
    }
    shared.with(|world| world.is_over = true);
    drop(programs);
    shared.into_inner()
}
