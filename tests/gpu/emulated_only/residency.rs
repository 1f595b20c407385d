//! Launches that cannot all be resident give an error, unless the implicit order lets them take turns.

use std::sync::atomic::{AtomicBool, Ordering};

use super::machine::Machine;
use crate::driver::{self, Graph, Kind};
use crate::fixture::{self, Batch, Rank, eventually};
use crate::streams::hold;

const COMMUNICATORS: usize = 4;

/// Two ranks whose launches have one block, on GPUs of `multiprocessors`.
fn machine(multiprocessors: usize) -> Machine {
    let machine = Machine::new(2).with_sysfs().with_room(multiprocessors);
    machine.env("NCCL_MAX_CTAS", "1").env("CCL_PEER_TIMEOUT", "4")
}

fn on_one_gpu_under_mps(machine: Machine) -> Machine {
    machine.env("EMULATED_GPUS", "1").env("EMULATED_MPS", "1")
}

fn communicators(parent: &Rank) -> Vec<(Rank, Batch)> {
    let with_call = |seed| {
        // Its block has all threads, so it fills a multiprocessor.
        let case = parent.all_reduce(seed as u64, 4 << 10);
        let batch = Batch::new(&[case], parent.rank, Kind::Plain);
        (parent.with(|_| {}), batch)
    };
    (0..COMMUNICATORS).map(with_call).collect()
}

fn enqueue(calls: &[(Rank, Batch)]) {
    calls.iter().for_each(|(rank, batch)| batch.enqueue(rank));
}

fn await_resident(blocks: u32) {
    eventually("the launches never started", || {
        let mut resident = 0_u32;
        cuda!(emulatedResidentBlocks(&raw mut resident));
        resident == blocks
    });
}

/// All streams must drain, and some communicator must fail with `text`.
fn expect_error(calls: &[(Rank, Batch)], text: &str) {
    calls.iter().for_each(|(rank, _)| driver::synchronize(rank.stream));
    let errors = || calls.iter().filter_map(|(rank, _)| rank.comm.check().err());
    eventually(text, || errors().any(|error| error.to_string().contains(text)));
}

#[test]
#[ignore = "needs the emulated GPU"]
fn more_ranks_than_mps_leaves_multiprocessors_are_refused() {
    let machine = on_one_gpu_under_mps(Machine::new(3).with_room(2));
    machine.expect_refusal(&["cannot all be resident", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"]);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn communicators_that_fill_the_gpus_in_different_orders_give_an_error() {
    machine(2).run(&[], |parent| {
        let (host, mut calls) = (fixture::host_communicator(), communicators(&parent));
        calls.rotate_left(2 * parent.rank);
        enqueue(&calls[..2]);
        await_resident(2);
        enqueue(&calls[2..]);
        expect_error(&calls, "their launches cannot all be resident on the GPUs");
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn replays_that_fill_the_gpus_give_a_warning_and_then_an_error() {
    let replay = |parent: Rank| {
        let mut calls = communicators(&parent);
        calls.rotate_left(2 * parent.rank);
        let capture =
            |(rank, batch): &(Rank, Batch)| Graph::capture(rank.stream, || batch.enqueue(rank));
        let graphs: Vec<_> = calls.iter().map(capture).collect();
        for (index, (graph, (rank, _))) in graphs.iter().zip(&calls).enumerate() {
            graph.replay(rank.stream);
            await_resident(2.min(index as u32 + 1));
        }
        eventually("no error came", || calls.iter().any(|(rank, _)| rank.comm.check().is_err()));
        calls.iter().filter_map(|it| it.0.comm.check().err()).for_each(|it| println!("{it}"));
        std::thread::park();
    };
    let machine = machine(2).env("CCL_LATE_WARNING", "1").env("CCL_PEER_TIMEOUT", "8");
    machine.job.supervise(replay, |job| {
        eventually("no warning came", || job[0].stderr().contains("no room for a graph's replay"));
        eventually("no error came", || {
            job.to_string().contains("cannot all be resident on the GPUs")
        });
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_rank_that_fills_a_shared_gpu_gives_an_error() {
    on_one_gpu_under_mps(machine(COMMUNICATORS)).run(&[], |parent| {
        let (host, calls) = (fixture::host_communicator(), communicators(&parent));
        if parent.rank == 1 {
            enqueue(&calls);
            await_resident(COMMUNICATORS as u32);
        }
        host.barrier().unwrap();
        if parent.rank == 0 {
            enqueue(&calls);
        }
        expect_error(&calls, "busy on rank 1 take more than its share of the GPU");
        host.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_full_gpu_is_no_error_while_a_rank_is_only_late() {
    on_one_gpu_under_mps(machine(COMMUNICATORS + 1)).run(&[], |parent| {
        let calls = communicators(&parent);
        if parent.rank == 0 {
            std::thread::sleep(std::time::Duration::from_secs(6));
        }
        enqueue(&calls);
        calls.iter().for_each(|(rank, _)| rank.finish().unwrap());
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn in_the_implicit_order_one_multiprocessor_serves_all_communicators() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    machine(1).env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(&[], |parent| {
        let (host, calls) = (fixture::host_communicator(), communicators(&parent));
        // Without the order, a later launch would take the room of rank 0's first.
        if parent.rank == 0 {
            hold(calls[0].0.stream, &RELEASED);
        }
        enqueue(&calls);
        await_resident(parent.rank as u32);
        host.barrier().unwrap();
        RELEASED.store(true, Ordering::Release);
        for (rank, batch) in &calls {
            rank.finish().unwrap();
            batch.check();
        }
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn in_the_implicit_order_ranks_that_call_in_different_orders_get_an_error() {
    machine(8).env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(&[], |parent| {
        let (host, mut calls) = (fixture::host_communicator(), communicators(&parent));
        calls.swap(0, parent.rank);
        enqueue(&calls);
        expect_error(&calls, "these calls wait for each other: ");
        host.barrier().unwrap();
    });
}
