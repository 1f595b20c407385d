//! Calls that do not block, over shared memory and TCP.

use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};

use ccl::{Communicator, ErrorKind, Op, Request};
use nix::poll::{PollFd, PollFlags, poll};

use crate::support::DEADLINE;
use crate::support::host::{placed, threads, threads_with};
use crate::{SEVERAL_CHUNKS, assert_usable};

pub struct Signal(pub Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls only when woken. `when_pending` runs after the first poll that is not ready.
pub fn block_on<F: Future>(future: F, when_pending: impl FnOnce()) -> (F::Output, usize) {
    let (sender, woken) = channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    let (mut future, mut when_pending) = (pin!(future), Some(when_pending));
    for polls in 1.. {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (output, polls);
        }
        when_pending.take().into_iter().for_each(|run| run());
        woken.recv_timeout(DEADLINE).expect("no wake-up came");
    }
    unreachable!()
}

pub fn on_both_transports(body: impl Fn(&Communicator) + Sync) {
    for hosts in ["00", "01"] {
        threads_with(2, placed(hosts, None), &body);
    }
}

#[test]
fn a_future_is_woken_once_when_its_call_has_ended() {
    let is_pending = Barrier::new(2);
    on_both_transports(|comm| {
        let data = vec![comm.rank() as u8 + 1; SEVERAL_CHUNKS];
        let sums = if comm.rank() == 0 {
            let (sums, polls) =
                block_on(comm.start_all_reduce(data, Op::Sum), || _ = is_pending.wait());
            assert_eq!(polls, 2);
            sums
        } else {
            is_pending.wait();
            comm.start_all_reduce(data, Op::Sum).wait()
        };
        assert!(sums.unwrap().iter().all(|sum| *sum == 3));
    });
}

#[test]
fn many_are_in_flight_beside_blocking_calls_and_end_in_any_order() {
    on_both_transports(|comm| {
        let peer = 1 - comm.rank();
        let message = comm.start(vec![0_u32; 100_000], |data| Request::receive(data, peer));
        let sums: Vec<_> = (0..200_u64).map(|at| comm.start_all_reduce([at; 3], Op::Sum)).collect();
        assert_usable(comm);
        comm.send(&vec![comm.rank() as u32; 100_000], peer).unwrap();
        for (at, sum) in sums.into_iter().enumerate().rev() {
            assert_eq!(block_on(sum, || ()).0.unwrap(), [2 * at as u64; 3]);
        }
        assert!(block_on(message, || ()).0.unwrap().iter().all(|from| *from == peer as u32));
    });
}

#[test]
fn a_dropped_call_goes_on_and_then_frees_its_buffers() {
    let is_dropped = Barrier::new(2);
    on_both_transports(|comm| {
        let mut data = vec![comm.rank() as u8 + 1; SEVERAL_CHUNKS];
        if comm.rank() == 0 {
            let (token, freed) = channel::<()>();
            drop(comm.start((data, token), |(data, _)| Request::all_reduce(data, Op::Sum)));
            assert_eq!(freed.try_recv(), Err(std::sync::mpsc::TryRecvError::Empty));
            is_dropped.wait();
            assert_eq!(
                freed.recv_timeout(DEADLINE),
                Err(std::sync::mpsc::RecvTimeoutError::Disconnected)
            );
        } else {
            is_dropped.wait();
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|sum| *sum == 3));
        }
    });
}

#[test]
fn a_leaked_call_advances_with_later_ones() {
    on_both_transports(|comm| {
        let pending = comm.start_all_reduce(vec![comm.rank() as u8 + 1; SEVERAL_CHUNKS], Op::Sum);
        match comm.rank() {
            0 => std::mem::forget(pending),
            _ => assert!(pending.wait().unwrap().iter().all(|sum| *sum == 3)),
        }
        assert_usable(comm);
    });
}

#[test]
fn dropping_the_communicator_frees_the_buffers_of_calls_that_never_end() {
    let (token, freed) = channel::<()>();
    let is_started = Barrier::new(2);
    threads(2, |comm| {
        if comm.rank() == 0 {
            drop(comm.start(([0_u8], token.clone()), |(data, _)| Request::receive(data, 1)));
        }
        is_started.wait();
    });
    drop(token);
    assert_eq!(freed.recv_timeout(DEADLINE), Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn an_event_loop_drives_calls_by_descriptors() {
    on_both_transports(|comm| {
        let pending = comm.start_all_reduce(vec![comm.rank() as u8 + 1; SEVERAL_CHUNKS], Op::Sum);
        while !pending.is_done() {
            if let Some(descriptors) = comm.descriptors().unwrap() {
                // SAFETY: the communicator keeps them open.
                let watch =
                    |fd| PollFd::new(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::POLLIN);
                let mut watched: Vec<_> = descriptors.into_iter().map(watch).collect();
                assert!(poll(&mut watched, u16::MAX).unwrap() > 0, "no wake-up came");
            }
            comm.progress().unwrap();
        }
        assert!(pending.wait().unwrap().iter().all(|sum| *sum == 3));
    });
}

#[test]
fn a_refused_call_gives_its_buffers_back() {
    threads(2, |comm| {
        let mut pending = comm.start(vec![7_u8; 3], |data| Request::broadcast(data, 2));
        assert_eq!(block_on(&mut pending, || ()).0.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(pending.finish().0, [7; 3]);
        assert_usable(comm);
    });
}

#[test]
fn a_failure_wakes_a_future() {
    let is_pending = Barrier::new(2);
    on_both_transports(|comm| {
        if comm.rank() == 0 {
            let (outcome, _) =
                block_on(comm.start_all_reduce([1_u8], Op::Sum), || _ = is_pending.wait());
            let error = outcome.unwrap_err();
            assert!(error.problem().contains("rank 1 aborted"), "{error}");
        } else {
            is_pending.wait();
            comm.abort();
        }
    });
}

#[test]
fn an_event_loop_gets_no_descriptors_while_the_thread_takes_their_events() {
    let has_asked = Barrier::new(2);
    let answers = threads(2, |comm| {
        let peer = 1 - comm.rank();
        drop(comm.start([0_u8], |data| Request::receive(data, peer)));
        let descriptors = comm.descriptors();
        has_asked.wait();
        descriptors
    });
    assert_eq!(answers, [Ok(None), Ok(None)]);
}

#[test]
fn futures_are_woken_after_a_buffer_has_panicked_in_its_drop() {
    struct Panics([u8; 1]);

    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }

    let step = Barrier::new(2);
    threads(2, |comm| {
        if comm.rank() == 0 {
            let (token, freed) = channel::<()>();
            drop(comm.start((Panics([0]), token), |(data, _)| Request::receive(&mut data.0, 1)));
            step.wait();
            assert!(freed.recv().is_err());
            let second = comm.start([0_u8], |data| Request::receive(data, 1));
            assert_eq!(block_on(second, || _ = step.wait()).0.unwrap(), [2]);
        } else {
            for message in [1_u8, 2] {
                step.wait();
                comm.send(&[message], 0).unwrap();
            }
        }
    });
}
