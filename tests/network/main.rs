//! Jobs on several hosts, which are network namespaces.

#![cfg(all(feature = "cli", feature = "shm", feature = "tcp"))]

mod bad_input;
mod cluster;
mod collectives;
mod descriptors;
mod doctor;
mod hiccups;
mod meeting;
mod obstacles;
mod one_sided;
mod paths;
mod replacements;
mod scale;
mod side_channel;
#[cfg(feature = "nccl-net")]
mod sites;
#[path = "../support/mod.rs"]
mod support;

use ccl::{Communicator, Op};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

/// Joins the job, and checks a small and a large sum.
fn join_and_sum() -> Communicator {
    let comm = Communicator::from_env().unwrap();
    sum(&comm, 1).unwrap();
    sum(&comm, 300_001).unwrap();
    comm
}

fn sum(comm: &Communicator, count: u32) -> ccl::Result<()> {
    let (rank, size) = (comm.rank() as u32, comm.size() as u32);
    let mut data: Vec<_> = (0..count).map(|index| index + rank).collect();
    comm.all_reduce(&mut data, Op::Sum)?;
    assert!(data.into_iter().eq((0..count).map(|index| index * size + size * (size - 1) / 2)));
    Ok(())
}
