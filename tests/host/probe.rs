//! Asking whether a message waits.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use ccl::{ErrorKind, Request};

use crate::pending::on_both_transports;
use crate::support::host::{placed, threads, threads_with};
use crate::{SEVERAL_CHUNKS, assert_usable, eventually};

#[test]
fn a_probe_finds_each_message_and_leaves_it_to_its_receive() {
    let is_empty = Barrier::new(2);
    on_both_transports(|comm| {
        for len in [16, 0, 100_000, SEVERAL_CHUNKS] {
            let message: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
            if comm.rank() == 1 {
                is_empty.wait();
                comm.send(&message, 0).unwrap();
                continue;
            }
            assert_eq!(comm.probe(1), Ok(false));
            is_empty.wait();
            eventually(|| comm.probe(1).unwrap());
            assert_eq!(comm.probe(1), Ok(true));
            let mut received = vec![0; len];
            comm.receive(&mut received, 1).unwrap();
            assert!(received == message);
        }
        assert_usable(comm);
    });
}

#[test]
fn a_probe_skips_collectives_and_the_messages_of_started_receives() {
    let step = Barrier::new(2);
    on_both_transports(|comm| {
        if comm.rank() == 1 {
            let barrier = comm.start((), |()| Request::barrier()).detach();
            step.wait();
            comm.send(&[1_u8], 0).unwrap();
            step.wait();
            comm.send(&[2_u8], 0).unwrap();
            return barrier.wait().unwrap();
        }
        let first = comm.start([0_u8], |data| Request::receive(data, 1));
        step.wait();
        eventually(|| {
            assert_eq!(comm.probe(1), Ok(false));
            first.is_done()
        });
        step.wait();
        eventually(|| comm.probe(1).unwrap());
        let second = comm.start([0_u8], |data| Request::receive(data, 1));
        assert_eq!((first.wait(), second.wait()), (Ok([1]), Ok([2])));
        comm.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_has_left_is_no_failure() {
    threads_with(5, placed("00011", None), |comm| match comm.rank() {
        0 => {
            // Ranks 1 and 3 have sent something, and the others have never opened a link.
            for peer in [1, 3] {
                eventually(|| comm.probe(peer).unwrap());
                comm.receive(&mut [0_u8; 16], peer).unwrap();
            }
            let start = Instant::now();
            eventually(|| {
                (1..5).for_each(|peer| assert_eq!(comm.probe(peer), Ok(false)));
                start.elapsed() > Duration::from_millis(250)
            });
        }
        1 | 3 => comm.send(&[0_u8; 16], 0).unwrap(),
        _ => {}
    });
}

#[test]
fn a_probe_refuses_a_bad_rank_and_reports_a_failure() {
    let is_checked = Barrier::new(2);
    threads(2, |comm| {
        assert_eq!(comm.probe(2).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(comm.probe(comm.rank()), Ok(false));
        assert_usable(comm);
        is_checked.wait();
        if comm.rank() == 1 {
            comm.abort();
        }
        eventually(|| comm.probe(1 - comm.rank()).is_err());
        assert!(comm.probe(0).unwrap_err().problem().contains("rank 1 aborted"));
    });
}
