//! Detached calls, and waits with a timeout.

use std::sync::mpsc::channel;
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use ccl::{Builder, Communicator, ErrorKind, Handle, Op, Request, Result, Settings};

use crate::pending::{Signal, block_on, on_both_transports};
use crate::support::DEADLINE;
use crate::support::host::{threads, threads_with};
use crate::{SEVERAL_CHUNKS, assert_usable, eventually};

const SLICE: Duration = Duration::from_micros(200);

fn receive(comm: &Communicator, peer: usize) -> Handle<[u8; 1]> {
    comm.start([0], |data| Request::receive(data, peer)).detach()
}

fn owned_pair() -> (Communicator, Communicator) {
    let mut builders = Builder::local(2).unwrap();
    let second = builders.pop().unwrap();
    let second = thread::spawn(|| second.build().unwrap());
    (builders.pop().unwrap().build().unwrap(), second.join().unwrap())
}

#[test]
fn a_detached_call_ends_while_its_caller_does_nothing() {
    on_both_transports(|comm| {
        // Calls that are waited for at once put the progress thread on standby.
        for _ in 0..50 {
            assert_eq!(comm.start_all_reduce([1_u8], Op::Sum).detach().wait().unwrap(), [2]);
        }
        let sums = comm.start_all_reduce(vec![1.0_f32; 1 << 20], Op::Sum).detach();
        eventually(|| comm.recent_calls().iter().all(|call| call.is_finished()) && sums.is_done());
        assert!(sums.wait().unwrap().iter().all(|sum| *sum == 2.0));
    });
}

#[test]
fn one_struct_holds_a_communicator_and_its_calls() {
    struct Ddp {
        comm: Communicator,
        inflight: Vec<Handle<Vec<f32>>>,
    }

    impl Ddp {
        fn push(&mut self, bucket: Vec<f32>) {
            self.inflight.push(self.comm.start_all_reduce(bucket, Op::Avg).detach());
        }

        fn finish(&mut self) -> Result<Vec<Vec<f32>>> {
            self.inflight.drain(..).map(Handle::wait).collect()
        }
    }

    let ranks = <[_; 2]>::from(owned_pair()).map(|comm| {
        let mut ddp = Ddp { comm, inflight: Vec::new() };
        (0..4).for_each(|at| ddp.push(vec![(at + 2 * ddp.comm.rank()) as f32; 200_000]));
        thread::spawn(move || ddp.finish().unwrap())
    });
    let expected: Vec<_> = (1..5).map(|mean| vec![mean as f32; 200_000]).collect();
    assert!(ranks.into_iter().all(|rank| rank.join().unwrap() == expected));
}

#[test]
fn a_call_goes_on_after_a_wait_has_timed_out() {
    let has_waited = Barrier::new(2);
    on_both_transports(|comm| {
        let start = || comm.start_all_reduce(vec![1_u8; SEVERAL_CHUNKS], Op::Sum);
        if comm.rank() == 1 {
            has_waited.wait();
            return (0..2).for_each(|_| drop(start().wait().unwrap()));
        }
        let (pending, handle) = (start(), start().detach());
        for timeout in [Duration::ZERO, SLICE, Duration::from_millis(10)] {
            assert_eq!(pending.wait_timeout(timeout), Ok(false));
            assert_eq!(handle.wait_timeout(timeout), Ok(false));
        }
        has_waited.wait();
        assert_eq!(pending.wait_timeout(Duration::MAX), Ok(true));
        eventually(|| handle.wait_timeout(Duration::ZERO).unwrap());
        for sums in [pending.wait(), block_on(handle, || ()).0] {
            assert!(sums.unwrap().iter().all(|sum| *sum == 2));
        }
    });
}

#[test]
fn waiting_threads_end_a_call_and_every_waker_fires() {
    let is_polled = Barrier::new(2);
    on_both_transports(|comm| {
        if comm.rank() == 1 {
            is_polled.wait();
            return comm.send(&[7_u8], 0).unwrap();
        }
        let (handle, (sender, woken)) = (receive(comm, 1), channel());
        let wakers = [(); 2].map(|()| Waker::from(Arc::new(Signal(sender.clone()))));
        let poll = |waker| handle.poll_done(&mut Context::from_waker(waker));
        assert!(wakers.iter().all(|waker| poll(waker).is_pending()));
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| assert_eq!(handle.wait_timeout(DEADLINE), Ok(true)));
            }
            is_polled.wait();
        });
        wakers.iter().for_each(|_| woken.recv_timeout(DEADLINE).unwrap());
        assert_eq!(poll(&wakers[0]), Poll::Ready(Ok(())));
        assert_eq!(handle.wait().unwrap(), [7]);
    });
}

#[test]
fn a_future_is_woken_while_another_thread_blocks_in_a_call() {
    let is_pending = Barrier::new(2);
    on_both_transports(|comm| {
        if comm.rank() == 1 {
            is_pending.wait();
            comm.send(&[7_u8], 0).unwrap();
            is_pending.wait();
            return comm.barrier().unwrap();
        }
        let handle = receive(comm, 1);
        thread::scope(|scope| {
            scope.spawn(|| comm.barrier().unwrap());
            eventually(|| comm.recent_calls().len() == 2);
            assert_eq!(block_on(handle, || _ = is_pending.wait()).0.unwrap(), [7]);
            is_pending.wait();
        });
    });
}

#[test]
fn a_dropped_or_leaked_handle_goes_on() {
    on_both_transports(|comm| {
        let (token, freed) = channel::<()>();
        let data = || vec![1_u8; SEVERAL_CHUNKS];
        std::mem::forget(comm.start_all_reduce(data(), Op::Sum).detach());
        drop(comm.start((data(), token), |(data, _)| Request::all_reduce(data, Op::Sum)).detach());
        assert!(freed.recv().is_err());
        assert_usable(comm);
    });
}

#[test]
fn dropping_the_communicator_ends_its_handles_and_closes_its_links() {
    let (comm, peer) = owned_pair();
    let [waited, awaited, tested] = [(); 3].map(|()| receive(&comm, 1));
    let waited = thread::spawn(|| waited.wait());
    let awaited = block_on(awaited, || drop(comm)).0;
    assert!(tested.is_done());
    assert_eq!(peer.receive(&mut [0_u8], 0).unwrap_err().kind(), ErrorKind::PeerLost);
    for error in [waited.join().unwrap(), awaited, tested.wait()].map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Aborted);
        assert!(error.problem().contains("communicator was dropped"), "{error}");
    }
}

#[test]
fn a_handle_reports_a_refusal_or_a_failure_and_gives_its_buffers_back() {
    let is_started = Barrier::new(2);
    threads(2, |comm| {
        let refused = comm.start([7_u8], |data| Request::broadcast(data, 2)).detach();
        assert_eq!(refused.wait_timeout(SLICE).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(refused.finish().0, [7]);
        let failed = receive(comm, 1 - comm.rank());
        is_started.wait();
        if comm.rank() == 1 {
            comm.abort();
        }
        eventually(|| failed.is_done());
        let error = failed.finish().1.unwrap_err();
        assert!(error.problem().contains("rank 1 aborted"), "{error}");
    });
}

#[test]
fn the_timeout_setting_ends_a_call_that_is_waited_for_in_slices() {
    let has_failed = Barrier::new(2);
    for (detaches, slice) in [(false, Duration::ZERO), (false, SLICE), (true, SLICE)] {
        let shorten = |rank, settings: &mut Settings| {
            if rank == 0 {
                settings.timeout = Some(Duration::from_millis(300));
            }
        };
        threads_with(2, shorten, |comm| {
            if comm.rank() == 0 {
                let pending = comm.start_all_reduce([1_u8], Op::Sum);
                let wait: Box<dyn Fn() -> Result<bool>> = if detaches {
                    let handle = pending.detach();
                    Box::new(move || handle.wait_timeout(slice))
                } else {
                    Box::new(move || pending.wait_timeout(slice))
                };
                eventually(|| wait().is_err());
                assert_eq!(wait().unwrap_err().kind(), ErrorKind::Timeout);
            }
            has_failed.wait();
        });
    }
}
