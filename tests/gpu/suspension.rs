//! A suspended communicator frees its device memory, and goes on afterwards as if it had not.

use ccl::DataType;
use ccl::ErrorKind;
use ccl::raw::{Call, Collective, Counts, RawBuffers};

use crate::driver::{self, Graph, Kind, Memory};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::memory::device_bytes;
use crate::one_sided::{pattern, put, wait};
use crate::support::reference;

/// Checks that a suspension frees nine tenths of what a second communicator took, and that graphs
/// and calls then work.
pub fn suspend_and_resume(parent: &Rank, measures: bool) {
    let cases = reference::sweep(1, parent.size, 13, sized(8 << 20, 256 << 10));
    let batch = Batch::new(&cases, parent.rank, Kind::Plain);
    batch.run(parent);
    let used = || {
        parent.barrier();
        let bytes = device_bytes(parent);
        parent.barrier();
        bytes
    };
    let (before, rank) = (used(), parent.with(|_| {}));
    let graph = Graph::capture(rank.stream, || batch.enqueue(&rank));
    for _ in 0..2 {
        batch.load();
        batch.run(&rank);
        let active = used();
        rank.comm.suspend().unwrap();
        let (suspended, usage) = (used(), rank.comm.memory_usage());
        println!("{before} bytes before, {active} active, {suspended} suspended; {usage:?}");
        assert!(!measures || 10 * suspended.saturating_sub(before) <= active - before);
        assert!(usage.is_suspended && usage.suspendable >= 9 * usage.persistent);
        rank.comm.resume().unwrap();
        batch.load();
        graph.replay(rank.stream);
        rank.finish().unwrap();
        batch.check();
    }
    rank.barrier();
}

#[test]
#[ignore = "needs a GPU"]
fn nine_tenths_are_freed_and_graphs_replay_afterwards() {
    GpuJob::alone(3).run(|rank| suspend_and_resume(&rank, true));
    GpuJob::alone(3).hosts(&[0, 0, 1]).run(|rank| suspend_and_resume(&rank, true));
    GpuJob::alone(3).hosts(&[0, 0, 1]).over_plugin("").run(|rank| {
        suspend_and_resume(&rank, true);
        crate::plugin::assert_slots(true);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn one_rank_and_ranks_without_peer_access_suspend_too() {
    GpuJob::new(1).run(|rank| suspend_and_resume(&rank, false));
    GpuJob::new(2).env("NCCL_P2P_DISABLE", "1").run(|rank| suspend_and_resume(&rank, false));
}

#[test]
#[ignore = "needs a GPU"]
fn messages_and_signals_that_were_not_received_outlast_a_suspension() {
    let jobs: [fn() -> GpuJob; 2] =
        [|| GpuJob::new(2), || GpuJob::on_hosts(&[1, 1]).over_plugin("")];
    for job in jobs {
        job().run(|rank| {
            let (peer, memory) = (1 - rank.rank, Memory::new(Kind::Shareable, 4096));
            let window = rank.window(&memory);
            let message = |kind, at| {
                let call = Call::new(kind, DataType::U8, Counts::Even(100)).with_root(peer);
                let buffers = RawBuffers::in_place(memory.start.wrapping_add(at), &call, rank.rank);
                (call, buffers)
            };
            let [send, receive] =
                [message(Collective::Send, 0), message(Collective::Receive, 1024)];
            // Only after a first receive can a send end before its own.
            rank.run(&[send.clone(), receive.clone()]).unwrap();
            memory.write(0, &pattern(rank.rank, 100));
            rank.enqueue(&[send]).unwrap();
            rank.one_sided(&[put(memory.start, 100, peer, &window, 2048)]).unwrap();
            let calls = rank.comm.statistics().unwrap().of(Collective::Send).calls;
            rank.comm.suspend().unwrap();

            assert!(rank.comm.statistics().unwrap().of(Collective::Send).calls >= calls);
            let refusals = [
                rank.enqueue(std::slice::from_ref(&receive)),
                rank.one_sided(&[wait(peer, 1)]),
                rank.comm.suspend(),
            ];
            for error in refusals.map(Result::unwrap_err) {
                assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
                assert!(error.to_string().contains("is suspended"), "{error}");
            }
            rank.comm.resume().unwrap();
            assert_eq!(rank.comm.resume().unwrap_err().kind(), ErrorKind::InvalidArgument);
            rank.one_sided(&[wait(peer, 1)]).unwrap();
            rank.run(&[receive]).unwrap();
            [1024, 2048]
                .into_iter()
                .for_each(|at| assert_eq!(memory.read(at, 100), pattern(peer, 100)));
            rank.barrier();
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn without_room_all_ranks_stay_suspended_and_can_try_again() {
    GpuJob::alone(2).run(|parent| {
        let rank = parent.with(|_| {});
        rank.comm.suspend().unwrap();
        let (mut hoard, mut bytes) = (Vec::new(), 1_usize << 37);
        while rank.rank == 1 && bytes >= 2 << 20 {
            let mut start = 0_usize;
            match driver::call("cuMemAlloc_v2", &[&raw mut start as usize, bytes]) {
                0 => hoard.push(start),
                _ => bytes /= 2,
            }
        }
        let error = rank.comm.resume().unwrap_err();
        assert!(error.to_string().contains("cannot get its memory back"), "{error}");
        assert!(rank.comm.memory_usage().is_suspended && rank.comm.check().is_ok());
        hoard.into_iter().for_each(|start| cuda!(cuMemFree_v2(start)));
        rank.comm.resume().unwrap();
        rank.sweep(1, 13, 64 << 10, Kind::Plain);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_suspension_against_a_collective_or_a_lost_rank_is_an_error() {
    GpuJob::new(2).run(|parent| {
        let rank = parent.with(|_| {});
        let barrier = || rank.run(&[(Call::barrier(), RawBuffers::NONE)]);
        let error = if rank.rank == 0 { rank.comm.suspend() } else { barrier() }.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert!(error.to_string().contains("suspend"), "{error}");

        let rank = parent.with(|_| {});
        rank.comm.suspend().unwrap();
        if rank.rank == 0 {
            let error = rank.comm.resume().unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
        }
        drop(rank);
        parent.barrier();
    });
}
