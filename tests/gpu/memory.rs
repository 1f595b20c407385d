//! Working memory is bounded, nothing leaks, and buffers may be freed and their addresses reused.

use std::fs;

use crate::driver::Kind;
use crate::fixture::{Batch, GpuJob, Rank, eventually, sized};
use crate::support::reference;

const MIB: usize = 1 << 20;

/// By all processes on a real GPU, and by this one on the emulated one.
pub fn device_bytes(rank: &Rank) -> usize {
    let (free, total) = rank.comm.device().memory().unwrap();
    total - free
}

fn resident_bytes() -> usize {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
}

fn count(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// What a second communicator takes on the device and on the host, once it has run all kinds of call.
fn working_memory(parent: &Rank, most_bytes: usize) -> (usize, usize) {
    let mut cases = reference::sweep(1, parent.size, 13, most_bytes / 4);
    cases.push(parent.all_reduce(2, most_bytes));
    let batch = Batch::new(&cases, parent.rank, Kind::Plain);
    // The first communicator pays for what the driver keeps: code, stacks and threads.
    batch.run(parent);
    parent.barrier();
    let before = (device_bytes(parent), resident_bytes());
    parent.barrier();
    let rank = parent.with(|_| {});
    batch.enqueue(&rank);
    rank.barrier();
    let sharers = sized(rank.size.div_ceil(ccl::gpu::device_count().unwrap()), 1);
    let device = device_bytes(&rank).saturating_sub(before.0) / sharers;
    let host = resident_bytes().saturating_sub(before.1);
    rank.barrier();
    println!("{} MiB on the device, {} MiB on the host", device / MIB, host / MIB);
    (device, host)
}

#[test]
#[ignore = "needs a GPU"]
fn working_memory_is_bounded_at_8_ranks() {
    GpuJob::alone(8).run(|parent| {
        let (device, host) = working_memory(&parent, sized(64 * MIB, MIB));
        assert!(0 < device && device <= 128 * MIB);
        // The emulated device's memory is the host's.
        assert!(host <= sized(32, 128 + 32) * MIB);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn device_memory_is_bounded_with_the_largest_pool_for_the_network() {
    GpuJob::alone(8).hosts(&[0, 0, 0, 0, 1, 1, 1, 1]).over_plugin("").run(|parent| {
        let (device, _) = working_memory(&parent, sized(4 * MIB, MIB / 4));
        assert!(0 < device && device < 256 * MIB);
        crate::plugin::assert_slots(true);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn communicators_leak_nothing() {
    GpuJob::alone(3).hosts(&[0, 0, 1]).run(|parent| {
        let batch = Batch::new(&[parent.all_reduce(1, 64 << 10)], parent.rank, Kind::Plain);
        let cycle = |aborts: bool| {
            // A new stream would take memory of its own.
            let rank = Rank { comm: parent.comm.split(Some(0), 0).unwrap().unwrap(), ..parent };
            batch.run(&rank);
            parent.barrier();
            if aborts {
                rank.comm.abort();
            }
        };
        cycle(false);
        let before = (device_bytes(&parent), count("/proc/self/fd"), count("/proc/self/task"));
        (0..sized(30, 10)).for_each(|round| cycle(round % 2 == 0));
        // The figures from before may include the first communicator, so this allows for one.
        eventually("device memory leaked", || device_bytes(&parent) <= before.0 + 8 * MIB);
        eventually("descriptors leaked", || count("/proc/self/fd") <= before.1 + 4);
        eventually("threads leaked", || count("/proc/self/task") <= before.2 + 2);
        parent.barrier();
    });
}

/// Runs until the ranks read each other's buffers directly.
fn run_until_shared(rank: &Rank, batch: &Batch) {
    let reads = || rank.comm.direct_access().unwrap().reads;
    let before = reads();
    rank.repeat_until("peers never mapped the buffers", || {
        batch.load();
        batch.run(rank);
        reads() > before
    });
}

#[test]
#[ignore = "needs a GPU"]
fn freed_buffers_come_back_and_their_addresses_can_be_reused() {
    GpuJob::alone(2).on_one_gpu().env("CCL_SHARE_CUDA_MALLOC", "1").run(|rank| {
        let bytes = sized(16 * MIB, 2 * MIB);
        let batch = |seed, kind| Batch::new(&[rank.all_reduce(seed, bytes)], rank.rank, kind);
        let kept = batch(0, Kind::Expandable);
        run_until_shared(&rank, &kept);
        let before = (device_bytes(&rank), count("/proc/self/fd"));
        for seed in 1..sized(7, 3) {
            for kind in [Kind::Shareable, Kind::Expandable, Kind::Plain] {
                run_until_shared(&rank, &batch(seed, kind));
            }
            // A peer that kept the old mapping would read this, and not the inputs.
            if rank.rank == seed as usize % 2 {
                kept.memory.write(0, &vec![0; kept.memory.bytes]);
                kept.memory.remap();
            }
            run_until_shared(&rank, &kept);
        }
        eventually("freed memory is still held", || device_bytes(&rank) <= before.0 + bytes);
        eventually("peers' buffers are still open", || count("/proc/self/fd") <= before.1 + 8);
        rank.barrier();
    });
}
