//! A rank whose network is disturbed. It checks every result, and shrinks after any error.

use std::convert::Infallible;
use std::thread::sleep;
use std::time::Duration;

use ccl::{Communicator, Result};

use crate::survivor::sum;
use crate::workers::mix;

/// Sums have up to 2^12 elements, so that data is under way on the slow links most of the time.
const SUM_BITS: u64 = 12;
/// A split opens new connections, so that faults also strike while that goes on.
const STEPS_PER_SPLIT: u64 = 12;
/// Leaves the cores to the other jobs.
const STEP_PAUSE: Duration = Duration::from_millis(40);

pub fn run() {
    let mut comm = Communicator::from_env().unwrap();
    let mut members: Vec<u64> = (0..comm.size() as u64).collect();
    loop {
        println!("members {}", members.iter().fold(0, |set, member| set | 1 << member));
        let Err(error) = work(&comm, &members);
        println!("failed: {error}");
        comm = match comm.shrink() {
            Ok(next) => next,
            Err(error) => return println!("stopped: {error}"),
        };
        members = comm.parent_ranks().iter().map(|rank| members[*rank]).collect();
    }
}

fn work(comm: &Communicator, members: &[u64]) -> Result<Infallible> {
    let (mut step, mut child) = (0, None);
    loop {
        step += 1;
        if step % STEPS_PER_SPLIT == 0 {
            child = comm.split(Some(0), 0)?;
        }
        child.iter().try_for_each(|child| sum(child, members, !step, 4))?;
        exchange(comm, step)?;
        sum(comm, members, step, SUM_BITS)?;
        println!("step");
        sleep(STEP_PAUSE);
    }
}

/// One rank sends to another, which they may not have done before.
fn exchange(comm: &Communicator, step: u64) -> Result<()> {
    let [from, to] = [step, !step].map(|it| mix(it) as usize % comm.size());
    let message = Vec::from_iter((0..mix(step) % 3000).map(|index| mix(step ^ index)));
    if from != to && comm.rank() == from {
        comm.send(&message, to)?;
    } else if from != to && comm.rank() == to {
        let mut received = vec![0; message.len()];
        comm.receive(&mut received, from)?;
        assert!(received == message, "a message is wrong");
    }
    Ok(())
}
