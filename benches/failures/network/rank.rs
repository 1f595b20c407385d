//! A rank whose network is disturbed. It checks every result, and shrinks after any error.

use std::convert::Infallible;
use std::thread::sleep;
use std::time::Duration;

use ccl::{Communicator, Result, Window};

use crate::survivor::sum;
use crate::workers::mix;

/// Sums have up to 2^12 elements, so that data is under way on the slow links most of the time.
const SUM_BITS: u64 = 12;
/// The most elements in one message, or in one rank's part of a collective.
const MESSAGE_LEN: u64 = 3000;
const PART_LEN: u64 = 1500;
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
    let window = comm.window(MESSAGE_LEN as usize)?;
    loop {
        step += 1;
        if step % STEPS_PER_SPLIT == 0 {
            child = comm.split(Some(0), 0)?;
        }
        child.iter().try_for_each(|child| sum(child, members, !step, 4))?;
        exchange(comm, &window, step)?;
        spread(comm, step)?;
        sum(comm, members, step, SUM_BITS)?;
        println!("step");
        sleep(STEP_PAUSE);
    }
}

/// One rank sends or puts to another, which they may not have done before. The sum that ends each
/// step keeps the next put from overwriting this one.
fn exchange(comm: &Communicator, window: &Window<u64>, step: u64) -> Result<()> {
    let [from, to] = [step, !step].map(|it| mix(it) as usize % comm.size());
    let (message, is_put) = (values(step, mix(step) % MESSAGE_LEN), step.is_multiple_of(3));
    if from != to && comm.rank() == from {
        if is_put { comm.put_signal(&message, to, window, 0, 0) } else { comm.send(&message, to) }?;
    } else if from != to && comm.rank() == to {
        let mut received = vec![0; message.len()];
        if is_put {
            comm.wait_signal(from, 0, 1)?;
            window.read(0, &mut received)?;
        } else {
            comm.receive(&mut received, from)?;
        }
        assert!(received == message, "a message is wrong");
    }
    Ok(())
}

/// A broadcast, an all-gather or an all-to-all. They use links that the next sum does not read.
fn spread(comm: &Communicator, step: u64) -> Result<()> {
    let (rank, size, len) = (comm.rank(), comm.size(), 1 + mix(!step) % PART_LEN);
    let part = |from: usize, to: usize| values(mix(step) ^ (from * size + to) as u64, len);
    let parts = |of: &dyn Fn(usize) -> Vec<u64>| Vec::from_iter((0..size).flat_map(of));
    let mut output = parts(&|peer| part(rank, peer));
    let expected = match mix(step ^ 1) % 3 {
        0 => {
            let root = step as usize % size;
            comm.broadcast(&mut output, root)?;
            parts(&|peer| part(root, peer))
        }
        1 => {
            comm.all_gather((&part(rank, 0), &mut output))?;
            parts(&|peer| part(peer, 0))
        }
        _ => {
            comm.all_to_all((&output.clone(), &mut output))?;
            parts(&|peer| part(peer, rank))
        }
    };
    assert!(output == expected, "a collective's result is wrong");
    Ok(())
}

fn values(seed: u64, len: u64) -> Vec<u64> {
    (0..len).map(|index| mix(mix(seed) ^ index)).collect()
}
