//! An all-reduce on `ccl-core` alone, as firmware would run it: the program brings its own
//! allocator, panic handler, rendezvous and transport. Threads stand in for a chip's cores.

#![no_std]
#![no_main]

extern crate alloc;

mod mailbox;
mod platform;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};

use ccl_core::executor::Communicator;
use ccl_core::plan::Planner;
use ccl_core::transport::Identity;
use ccl_core::{Call, Collective, Counts, DataType, Op, RawBuffers, Result, Router};
use mailbox::{Mailboxes, SharedExchange};

const RANKS: usize = 3;
/// Many messages' worth, so that the links fill up.
const COUNT: usize = 10_000;

fn all_reduce(rank: usize, data: &mut [f32]) -> Result<()> {
    let identity = Identity::new(rank, RANKS, [0; 16], [0; 16]);
    let transport = Box::new(Mailboxes::new(rank));
    let (router, topology) =
        Router::connect(vec![transport], &identity, &mut SharedExchange::new(rank))?;
    let mut comm =
        Communicator::new(rank, router, Planner::new(Arc::new(topology)), Arc::default());

    let call =
        Call::new(Collective::AllReduce, DataType::F32, Counts::Even(data.len())).with_op(Op::Sum);
    let buffers = RawBuffers::in_place(data.as_mut_ptr().cast(), &call, rank);
    // SAFETY: `data` has the call's length, and is borrowed until the call ends or `comm` drops.
    let submission = unsafe { comm.submit(&[(call, buffers)])? };
    while !comm.is_done(submission) {
        if !comm.poll()? {
            platform::relax();
        }
    }
    Ok(())
}

fn run(rank: usize) {
    let mut data: Vec<_> = (0..COUNT).map(|index| (index * (rank + 1)) as f32).collect();
    all_reduce(rank, &mut data).unwrap_or_else(|error| panic!("{error}"));
    assert!(data.into_iter().eq((0..COUNT).map(|index| (index * RANKS * (RANKS + 1) / 2) as f32)));
    platform::print(&format!("rank {rank}: all {COUNT} sums are right\n"));
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    platform::run_on_all_cores();
    0
}
