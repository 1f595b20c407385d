//! Jobs on several hosts, which are network namespaces.

#![cfg(all(feature = "cli", feature = "shm", feature = "tcp"))]

mod collectives;
#[path = "../support/mod.rs"]
mod support;

use ccl::{Communicator, Op};

/// Joins the job, and checks a small and a large sum.
fn join_and_sum() -> Communicator {
    let comm = Communicator::from_env().unwrap();
    let (rank, size) = (comm.rank() as u32, comm.size() as u32);
    for count in [1, 300_001] {
        let mut data: Vec<_> = (0..count).map(|index| index + rank).collect();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.into_iter().eq((0..count).map(|index| index * size + size * (size - 1) / 2)));
    }
    comm
}
