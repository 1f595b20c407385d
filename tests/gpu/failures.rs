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

use crate::driver::{self, Kind};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::streams::hold;
use crate::support::reference::Case;

const SMALL: usize = 1024;
const LARGE: usize = 2 << 20;

/// All ranks on one host, and each on a host of its own.
fn jobs(ranks: usize) -> impl Iterator<Item = GpuJob> {
    [0, 1].into_iter().map(move |step| {
        GpuJob::new(ranks).hosts(&(0..ranks).map(|rank| rank * step).collect::<Vec<_>>())
    })
}

fn run_once(rank: &Rank, case: Case) -> ccl::Result<()> {
    let batch = Batch::new(&[case], rank.rank, Kind::Plain);
    rank.run(&batch.groups()[0]).inspect(|()| batch.check())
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
    for job in jobs(2) {
        job.run(|parent| {
            for (bytes, collective, change, word) in changes {
                let rank = parent.with(|_| {});
                let case = Case { collective, root: 1, ..rank.all_reduce(1, bytes) };
                let first = run_once(&rank, if rank.rank == 0 { change(case) } else { case });
                // A rank that only sends may finish, and learns on its next call.
                let error =
                    first.and_then(|()| run_once(&rank, rank.all_reduce(2, SMALL))).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
                assert!(error.to_string().contains(word), "{word}: {error}");
                parent.barrier();
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn survivors_name_a_dead_rank_and_go_on_without_it() {
    let body = |rank: Rank| {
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
        batch.enqueue(&rank);
        println!("ready");
        let error = rank.finish().unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1)), "{error}");
        let shrunk = Rank::of(rank.comm.shrink().unwrap());
        assert_eq!(shrunk.size, 2);
        shrunk.sweep(4, 13, sized(LARGE, 64 << 10), Kind::Plain);
    };
    for job in jobs(3) {
        job.supervise(body, |job| {
            (0..3).for_each(|rank| job[rank].wait_for("ready"));
            job[1].signal(Signal::SIGKILL);
            for rank in [0, 2] {
                job[rank].wait().success();
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn abort_from_another_thread_frees_the_stream_with_no_help() {
    for job in jobs(2) {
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
                if rank.rank == 0 {
                    batch.enqueue(&rank);
                    batch.enqueue(&rank);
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
    for job in jobs(2) {
        job.run(|rank| {
            let case = Case { collective: Collective::Broadcast, ..rank.all_reduce(1, SMALL) };
            run_once(&rank, case.clone()).unwrap();
            run_once(&rank, Case { seed: 2, ..case.clone() }).unwrap();
            if rank.rank == 1 {
                let error = run_once(&rank, case).unwrap_err();
                assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(0)), "{error}");
            }
        });
    }
}
