//! Collectives on host memory, against an independent reference.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod confined;
mod custom;
mod groups;
mod handles;
mod huge;
mod interruptible;
mod invariance;
mod one_sided;
mod one_sided_target;
mod pending;
mod probe;
mod reproducible;
mod rounding;
mod scope;
mod split;
mod statistics;
mod sweeps;
mod typed;
mod vectors;

use std::time::{Duration, Instant};

use ccl::Communicator;

/// A size at which every algorithm takes several chunks.
const SEVERAL_CHUNKS: usize = 3 << 20;

/// Asserts that the communicator works.
fn assert_usable(comm: &Communicator) {
    let mut total = [comm.rank() as u64 + 1];
    comm.all_reduce(&mut total[..], ccl::Op::Sum).unwrap();
    assert_eq!(total[0] as usize, (1..=comm.size()).sum::<usize>());
}

/// Sleeps until `is_true` says so.
fn eventually(mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < support::DEADLINE, "it never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}
