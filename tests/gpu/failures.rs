//! Mismatches, deaths and aborts end in errors, and the streams drain.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake};
use std::thread;
use std::time::Duration;

use ccl::gpu::{GpuBuffer, Stream};
use ccl::raw::{Call, Collective, RawBuffers};
use ccl::{DataType, ErrorKind, Op};
use nix::sys::signal::Signal;

use crate::driver::{self, Graph, Kind};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::streams::hold;
use crate::support::reference::Case;

const SMALL: usize = 1024;
const LARGE: usize = 2 << 20;

/// How a call gets onto its stream.
#[derive(Clone, Copy)]
enum Start {
    Eagerly,
    InGraph,
}

impl Start {
    /// The graph, if there is one, is to be kept until the call has ended.
    fn enqueue(
        self,
        rank: &Rank,
        groups: &[Vec<(Call, RawBuffers)>],
    ) -> ccl::Result<Option<Graph>> {
        let enqueue = || groups.iter().try_for_each(|group| rank.enqueue(group));
        let Self::InGraph = self else { return enqueue().map(|()| None) };
        let mut outcome = Ok(());
        let graph = Graph::capture(rank.stream, || outcome = enqueue());
        outcome?;
        graph.replay(rank.stream);
        Ok(Some(graph))
    }

    fn run(self, rank: &Rank, case: Case) -> ccl::Result<()> {
        let batch = Batch::new(&[case], rank.rank, Kind::Plain);
        let _graph = self.enqueue(rank, &batch.groups())?;
        rank.finish().inspect(|()| batch.check())
    }
}

/// All ranks on one host, and each on a host of its own: over TCP, and over a plugin.
fn jobs(ranks: usize) -> impl Iterator<Item = (GpuJob, Start)> {
    let apart = move || GpuJob::on_hosts(&vec![1; ranks]);
    (0..4).map(move |index| match index {
        0 => (GpuJob::new(ranks), Start::Eagerly),
        1 => (apart(), Start::Eagerly),
        2 => (apart().over_plugin(""), Start::Eagerly),
        _ => (apart().over_plugin(""), Start::InGraph),
    })
}

fn run_once(rank: &Rank, case: Case) -> ccl::Result<()> {
    Start::Eagerly.run(rank, case)
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_disagree_get_an_error_that_says_how() {
    type Change = fn(Case) -> Case;
    let changes: [(usize, Collective, Change, &str); 7] = [
        (SMALL, Collective::AllReduce, |case| Case { count: case.count + 1, ..case }, "257"),
        (SMALL, Collective::AllReduce, |case| Case { count: LARGE / 4, ..case }, "524288"),
        (LARGE, Collective::AllReduce, |case| Case { op: "max", ..case }, "max"),
        (SMALL, Collective::AllGather, |case| Case { data_type: DataType::I32, ..case }, "int32"),
        (
            SMALL,
            Collective::AllReduce,
            |case| Case { collective: Collective::AllToAll, ..case },
            "all_to_all",
        ),
        (SMALL, Collective::Broadcast, |case| Case { root: 0, ..case }, "root"),
        (SMALL, Collective::Send, |case| Case { count: 77, ..case }, "77"),
    ];
    for (job, start) in jobs(2) {
        job.run(|parent| {
            for (bytes, collective, change, word) in changes {
                let rank = parent.with(|_| {});
                let case = Case { collective, root: 1, ..rank.all_reduce(1, bytes) };
                let first = start.run(&rank, if rank.rank == 0 { change(case) } else { case });
                // A rank that only sends may finish, and learns on its next call.
                let error =
                    first.and_then(|()| start.run(&rank, rank.all_reduce(2, SMALL))).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
                assert!(error.to_string().contains(word), "{word}: {error}");
                parent.barrier();
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_pick_different_protocols_or_lengths_on_a_used_link_get_an_error() {
    // Lines against fewer lines and against plain data, and one queue against several.
    let sizes = [[SMALL, SMALL / 8], [SMALL, 64 << 10], [64 << 10, LARGE / 2]];
    for (job, start) in jobs(2).skip(2) {
        job.run(|parent| {
            for collective in [Collective::AllReduce, Collective::Send] {
                for bytes in sizes {
                    let rank = parent.with(|_| {});
                    let case = |bytes| Case { collective, root: 1, ..rank.all_reduce(1, bytes) };
                    // Once every slot has held lines, a kernel reads them before their header.
                    rank.check(&vec![case(SMALL); 5], Kind::Plain);
                    parent.barrier();
                    let error = start.run(&rank, case(bytes[rank.rank])).unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
                    let names =
                        |bytes: &usize| error.to_string().contains(&(bytes / 4).to_string());
                    assert!(bytes.iter().all(names), "{bytes:?}: {error}");
                    parent.barrier();
                }
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_name_a_dead_rank_and_go_on_without_it() {
    let body = |rank: Rank, start: Start| {
        rank.sweep(1, 1, LARGE, Kind::Plain);
        let batch = Batch::new(
            &[rank.all_reduce(2, SMALL), rank.all_reduce(3, LARGE)],
            rank.rank,
            Kind::Plain,
        );
        rank.barrier();
        // The victim is idle: MPS does not survive the death of a process with a running kernel.
        if rank.rank == 1 {
            println!("ready");
            thread::sleep(Duration::MAX);
        }
        let _graph = start.enqueue(&rank, &batch.groups()).unwrap();
        println!("ready");
        let error = rank.finish().unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
        let shrunk = Rank::of(rank.comm.shrink().unwrap());
        assert_eq!(shrunk.size, 2);
        shrunk.sweep(4, 13, sized(LARGE, 64 << 10), Kind::Plain);
    };
    for (job, start) in jobs(3) {
        job.supervise(
            |rank| body(rank, start),
            |job| {
                (0..3).for_each(|rank| job[rank].wait_for("ready"));
                job[1].signal(Signal::SIGKILL);
                for rank in [0, 2] {
                    job[rank].wait().success();
                }
            },
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn abort_from_another_thread_frees_the_stream_with_no_help() {
    for (job, start) in jobs(2) {
        job.run(|parent| {
            for (collective, bytes) in [
                (Collective::AllReduce, SMALL),
                (Collective::AllReduce, LARGE),
                (Collective::Send, LARGE),
            ] {
                let rank = parent.with(|_| {});
                let case = Case { collective, root: 1, ..rank.all_reduce(1, bytes) };
                let batch = Batch::new(&[case], rank.rank, Kind::Plain);
                batch.run(&rank);
                // The abort would also fail a peer that is still in that call.
                parent.barrier();
                if rank.rank == 0 {
                    let _graphs = [(); 2].map(|()| start.enqueue(&rank, &batch.groups()).unwrap());
                    thread::scope(|scope| {
                        scope.spawn(|| {
                            thread::sleep(Duration::from_millis(30));
                            rank.comm.abort();
                        });
                        assert_eq!(rank.finish().unwrap_err().kind(), ErrorKind::Aborted);
                    });
                    assert_eq!(
                        rank.enqueue(&batch.groups()[0]).unwrap_err().kind(),
                        ErrorKind::Aborted
                    );
                }
                parent.barrier();
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_late_rank_is_an_error_only_past_a_timeout() {
    GpuJob::new(2).run(|patient| {
        let hasty = patient.with(|settings| settings.timeout = Some(Duration::from_secs(1)));
        if patient.rank == 0 {
            let error = run_once(&hasty, hasty.all_reduce(1, SMALL)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
            assert!(error.to_string().contains("rank 1"), "{error}");
        }
        run_once(&patient, patient.all_reduce(2, SMALL)).unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_late_rank_leaves_the_buffer_of_one_that_gave_up_alone() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    GpuJob::new(2).run(|parent| {
        let rank = parent.with(|settings| settings.timeout = Some(Duration::from_secs(1)));
        let batch = Batch::new(&[rank.all_reduce(1, LARGE)], rank.rank, Kind::Shareable);
        // This waits until the peer can write the buffer.
        let _mapped =
            unsafe { rank.comm.register(batch.memory.start, batch.memory.bytes) }.unwrap();
        parent.barrier();
        if rank.rank == 0 {
            rank.run(&batch.groups()[0]).unwrap_err();
            parent.barrier();
        } else {
            parent.enqueue(&[(Call::barrier(), RawBuffers::NONE)]).unwrap();
            hold(rank.stream, &RELEASED);
            let started = rank.enqueue(&batch.groups()[0]);
            parent.finish().unwrap();
            RELEASED.store(true, Ordering::Release);
            started.and(rank.finish()).unwrap_err();
        }
        parent.barrier();
        assert!(rank.rank == 1 || batch.is_untouched(), "a peer wrote after the call had ended");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_held_stream_stays_busy_until_abort() {
    GpuJob::new(2).run(|rank| {
        rank.comm.hold_streams_on_failure();
        let batch = Batch::new(&[rank.all_reduce(1, SMALL << rank.rank)], rank.rank, Kind::Plain);
        batch.enqueue(&rank);
        while rank.comm.check().is_ok() {
            thread::sleep(Duration::from_millis(5));
        }
        thread::sleep(Duration::from_millis(200));
        assert!(!driver::is_idle(rank.stream), "a client would take this for success");
        rank.comm.abort();
        rank.finish().unwrap_err();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_safe_call_on_a_held_stream_gives_its_error() {
    GpuJob::new(2).run(|rank| {
        rank.comm.hold_streams_on_failure();
        let stream = Stream::new(rank.comm.device()).unwrap();
        let data = GpuBuffer::<f32>::zeroed(rank.comm.device(), 1 + rank.rank).unwrap();
        let pending = rank.comm.all_reduce(data, Op::Sum, &stream).unwrap();
        let outcome = if rank.rank == 0 { pending.wait() } else { block_on(pending) };
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
        assert!(!rank.comm.is_idle().unwrap());
        rank.comm.abort();
        stream.synchronize().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_rank_sent_before_it_left_is_delivered() {
    jobs(2).for_each(|(job, start)| job.run(|rank| send_and_leave(rank, start, drop)));
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_rank_sent_before_it_called_exit_is_delivered() {
    for (job, start) in jobs(2).skip(1) {
        job.run(|rank| send_and_leave(rank, start, |_| std::process::exit(0)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_send_that_a_plugin_accepted_early_waits_for_its_late_receiver() {
    let leaves: [fn(Rank); 2] = [drop, |_| std::process::exit(0)];
    for leave in leaves {
        GpuJob::on_hosts(&[1, 1]).over_plugin("eager").run(|rank| {
            // On a link's first use no receive is posted, and this overfills the plugin's socket.
            let case =
                Case { collective: Collective::Send, root: 1, ..rank.all_reduce(1, 1 << 20) };
            let batch = Batch::new(&[case], rank.rank, Kind::Plain);
            if rank.rank == 1 {
                thread::sleep(Duration::from_secs(4));
            }
            rank.run(&[batch.groups()[0][rank.rank].clone()]).unwrap();
            if rank.rank == 0 { leave(rank) } else { batch.check() }
        });
    }
}

/// Rank 0 leaves as soon as its kernel has ended. On a direct link, that is before its peer's call.
fn send_and_leave(rank: Rank, start: Start, leave: fn(Rank)) {
    // These fit the receives that are posted ahead, but not the buffer of the plugin's socket.
    let cases = [(1, 384 << 10), (2, 128 << 10), (3, 128 << 10)].map(|(seed, bytes)| Case {
        collective: Collective::Send,
        root: 1,
        ..rank.all_reduce(seed, bytes)
    });
    let batch = Batch::new(&cases, rank.rank, Kind::Plain);
    let one_way: Vec<_> = batch.groups().iter().map(|both| vec![both[rank.rank].clone()]).collect();
    batch.run(&rank);
    batch.load();
    if rank.rank == 1 && rank.comm.transport_to(0) == Some("nccl-net") {
        // That is longer than a rank that leaves waits without a warning.
        thread::sleep(Duration::from_millis(1500));
    }
    let graph = start.enqueue(&rank, &one_way).unwrap();
    rank.finish().unwrap();
    drop(graph);
    if rank.rank == 0 {
        return leave(rank);
    }
    batch.check();
    let error = rank.run(&one_way[0]).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(0)), "{error}");
}
