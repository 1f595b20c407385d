//! A worker under chaos: it sums and checks, shrinks on any error, and grows back.

use std::io::{self, Read};
use std::process;

use ccl::{Builder, Communicator, Op, Result, UniqueId};

use crate::workers::{mix, report};

pub fn run(ranks: usize) {
    let is_initial_rank = Builder::is_launched();
    let Some(mut comm) =
        (if is_initial_rank { Communicator::from_env().ok() } else { join_as_replacement() })
    else {
        return assert!(!is_initial_rank, "the first job did not form");
    };
    let mut generation = 0;
    loop {
        comm = match work(&comm, ranks, &mut generation).or_else(|_| comm.shrink()) {
            Ok(next) => next,
            // A replacement may fail if its grow is cancelled. A member must always survive.
            Err(error) => return assert!(!is_initial_rank && generation == 0, "{error}"),
        };
    }
}

/// Reads its rank and the unique id from the supervisor, and joins the job.
fn join_as_replacement() -> Option<Communicator> {
    let mut assignment = [0_u64; 1 + UniqueId::BYTES / 8];
    io::stdin().read_exact(bytemuck::cast_slice_mut(&mut assignment)).ok()?;
    let [rank, id @ ..] = assignment;
    let (rank, id) = (rank as usize, UniqueId::from_bytes(bytemuck::cast(id)));
    Builder::new().rank(rank, rank + 1).unique_id(id).build().ok()
}

/// Runs all-reduces until one fails. If a rank is missing, runs one and then grows the job.
fn work(comm: &Communicator, ranks: usize, generation: &mut u64) -> Result<Communicator> {
    let members = introduce(comm, generation)?;
    for step in 0.. {
        sum(comm, &members, *generation << 32 | step, 16)?;
        if step == 0 {
            report("good", [*generation].into_iter().chain(members.iter().copied()));
        }
        if comm.size() < ranks {
            break;
        }
    }
    let id = (comm.rank() == 0).then(UniqueId::new).transpose()?;
    if let Some(id) = id {
        let words: [u64; UniqueId::BYTES / 8] = bytemuck::cast(id.to_bytes());
        report("vacancy", [comm.size() as u64].into_iter().chain(words));
    }
    comm.grow(comm.size() + 1, id)
}

/// Returns the workers of a new communicator, and advances `generation` beyond that of all.
pub fn introduce(comm: &Communicator, generation: &mut u64) -> Result<Vec<u64>> {
    let mut all = vec![0; 2 * comm.size()];
    comm.all_gather((&[process::id().into(), *generation], &mut all))?;
    let members: Vec<u64> = all.iter().copied().step_by(2).collect();
    *generation = 1 + all[1..].iter().step_by(2).max().unwrap();
    Ok(members)
}

/// The values depend on the worker and the step, so that a stale or missing message shows. There
/// are up to 2^`bits` of them.
pub fn sum(comm: &Communicator, members: &[u64], step: u64, bits: u64) -> Result<()> {
    let count = 1 + mix(step) % (1 << (mix(!step) % (bits + 1)));
    let factor = |member: &u64| mix(member ^ mix(step));
    let value = |factor: u64, index: u64| factor.wrapping_mul(2 * index + 1);
    let mine = factor(&members[comm.rank()]);
    let mut data: Vec<_> = (0..count).map(|index| value(mine, index)).collect();
    comm.all_reduce(&mut data, Op::Sum)?;
    let total = members.iter().map(factor).fold(0, u64::wrapping_add);
    assert!(data.into_iter().eq((0..count).map(|index| value(total, index))), "a sum is wrong");
    Ok(())
}
