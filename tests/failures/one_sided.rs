//! Puts and waits whose peer dies, leaves or is late.

use std::thread::{scope, sleep};
use std::time::Duration;

use ccl::ErrorKind::{Aborted, PeerLost, Timeout};
use nix::sys::wait::{WaitStatus, waitpid};

use crate::support::Ranks;
use crate::support::one_sided::exchange;
use crate::{await_failure, die, expect, forked, freeze, jobs, join, succeed};

const MOMENT: Duration = Duration::from_millis(50);

#[test]
fn a_wait_names_a_dead_peer_with_or_without_a_link() {
    for ranks in jobs(3) {
        let body = |rank| {
            let comm = join();
            match rank {
                0 => comm.wait_signal(2, 0, 1).unwrap(),
                2 => comm.signal(0, 0).unwrap(),
                _ => {}
            }
            let synchronized = comm.barrier();
            if rank == 2 {
                sleep(MOMENT);
                die();
            }
            let waited = synchronized.and_then(|()| comm.wait_signal(2, 0, 1));
            assert_eq!(expect(waited, PeerLost, &["rank 2 "]).peer(), Some(2));
        };
        ranks.supervise(body, |job| drop(succeed(job, 0..2)));
    }
}

#[test]
fn what_a_peer_put_before_it_left_arrives_and_no_more() {
    for ranks in jobs(2) {
        ranks.run(|rank| {
            let comm = join();
            let (data, window) = (vec![3u8; 5 << 20], comm.window(5 << 20).unwrap());
            if rank == 1 {
                comm.put_signal(&data, 0, &window, 0, 0).unwrap();
                std::process::exit(0);
            }
            sleep(4 * MOMENT);
            let mut received = vec![0; data.len()];
            comm.wait_signal(1, 0, 1).unwrap();
            window.read(0, &mut received).unwrap();
            assert!(received == data);
            comm.check().unwrap();
            expect(comm.wait_signal(1, 0, 1), PeerLost, &["wait_signal", "rank 1 exited"]);
        });
    }
}

/// Of six ranks, 0 and 3 have no control link.
#[test]
fn a_call_names_a_peer_that_left_without_a_word() {
    for (peer, is_put) in [(1, false), (1, true), (3, false), (3, true)] {
        Ranks::new(2 * peer).run(|rank| {
            let comm = join();
            if rank == 0 {
                let window = comm.window(1).unwrap();
                let outcome = match is_put {
                    true => comm.put(&[1u8], peer, &window, 0),
                    false => comm.wait_signal(peer, 0, 1),
                };
                assert_eq!(expect(outcome, PeerLost, &["exited"]).peer(), Some(peer));
            } else if rank != peer {
                assert_eq!(await_failure(&comm).peer(), Some(peer));
            }
        });
    }
}

#[test]
fn a_put_to_a_window_that_never_comes_times_out() {
    let body = |rank| {
        let comm = join();
        if rank == 0 {
            let put = comm.put(&[1u8], 1, &comm.window(1).unwrap(), 0);
            expect(put, Timeout, &["put(", "rank 1 did not register window 0"]);
        }
        assert_eq!(await_failure(&comm).kind(), Timeout);
    };
    let ranks = Ranks::new(2).rank_env(0, "CCL_TIMEOUT", "2").env("CCL_LATE_WARNING", "0.1");
    ranks.supervise(body, |job| {
        job.expect_success();
        assert!(job[0].stderr().contains("for rank 1 to register window 0"), "{job}");
    });
}

#[test]
fn a_wait_times_out_while_another_peer_keeps_signalling() {
    Ranks::new(3).rank_env(0, "CCL_TIMEOUT", "2").run(|rank| {
        let comm = join();
        if rank == 0 {
            expect(comm.wait_signal(1, 0, 1), Timeout, &["rank 1"]);
        }
        while rank == 2 && comm.signal(0, 0).is_ok() {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert_eq!(await_failure(&comm).kind(), Timeout);
    });
}

#[test]
fn abort_ends_a_wait_a_first_put_and_a_put_that_is_stuck() {
    for ranks in jobs(2) {
        let body = |rank| {
            let comm = join();
            let data = vec![1u8; 32 << 20];
            let window = comm.window(data.len()).unwrap();
            if rank == 1 {
                comm.wait_signal(0, 0, 1).unwrap();
                return freeze();
            }
            let unknown = comm.window(1).unwrap();
            comm.put_signal(&[], 1, &window, 0, 0).unwrap();
            let puts = || std::iter::repeat_with(|| comm.put(&data, 1, &window, 0));
            scope(|scope| {
                scope.spawn(|| expect(comm.wait_signal(1, 0, 1), Aborted, &[]));
                scope.spawn(|| expect(comm.put(&[1u8], 1, &unknown, 0), Aborted, &[]));
                scope.spawn(|| expect(puts().find(Result::is_err).unwrap(), Aborted, &[]));
                sleep(4 * MOMENT);
                comm.abort();
            });
        };
        ranks.supervise(body, |job| drop(succeed(job, [0])));
    }
}

#[test]
fn a_long_wait_warns_and_goes_on() {
    let body = |rank| {
        let comm = join();
        if rank == 0 {
            return comm.wait_signal(1, 4, 1).unwrap();
        }
        freeze();
        comm.signal(0, 4).unwrap();
    };
    Ranks::new(2).env("CCL_LATE_WARNING", "0.1").supervise(body, |job| {
        job[0].wait_for("wait_signal(1 of signal 4 from rank 1) has waited");
        crate::eventually(|| {
            job[1].signal(nix::sys::signal::Signal::SIGCONT);
            job[0].status()
        });
        job.expect_success();
    });
}

#[test]
fn a_forked_child_that_drops_a_window_leaves_its_parents_alone() {
    for ranks in jobs(2) {
        ranks.run(|rank| {
            let comm = join();
            let window = comm.window(1).unwrap();
            comm.put(&[1u8], 1 - rank, &window, 0).unwrap();
            let mut both = Some((window, comm));
            let child = forked(|| drop(both.take()));
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            let (window, comm) = both.unwrap();
            comm.barrier().unwrap();
            comm.put(&[2], 1 - rank, &window, 0).unwrap();
            exchange(&comm, 10);
        });
    }
}
