//! Ranks that die, finish early, freeze or are cut off.

use std::mem;
use std::thread::sleep;
use std::time::Duration;

use ccl::ErrorKind::PeerLost;
use nix::sys::signal::Signal;

use crate::support::{Hosts, Ranks};
use crate::{await_failure, copies, die, expect, freeze, hang, jobs, join, side_by_side, succeed};
use crate::{sum, sum_until_failure};

#[test]
fn every_survivor_names_the_rank_that_died() {
    let trials = [(7, 1, 3), (4, 1 << 18, 0)];
    for (job, (size, count, victim)) in trials.into_iter().flat_map(|it| jobs(it.0).zip([it; 2])) {
        let body = |_| {
            let comm = join();
            sum(&comm, count).unwrap();
            println!("ready");
            let error = Err::<(), _>(sum_until_failure(&comm, count));
            let error = expect(error, PeerLost, &[&format!("rank {victim} died")]);
            assert_eq!(error.peer(), Some(victim));
        };
        job.supervise(body, |job| {
            (0..size).for_each(|rank| job[rank].wait_for("ready"));
            job[victim].signal(Signal::SIGKILL);
            succeed(job, (0..size).filter(|rank| *rank != victim));
        });
    }
}

#[test]
fn a_rank_that_makes_no_call_learns_of_a_death() {
    let body = |rank| {
        let comm = join();
        if comm.barrier().is_ok() && rank == 1 {
            die();
        }
        assert_eq!(await_failure(&comm).peer(), Some(1));
    };
    Ranks::new(3).supervise(body, |job| drop(succeed(job, [0, 2])));
}

#[test]
fn a_setting_ends_a_program_that_never_asks() {
    let body = |rank| {
        let comm = join();
        let mut word = [0_u8];
        if rank == 1 {
            comm.receive(&mut word, 0).unwrap();
            die();
        }
        comm.send(&word, 1).unwrap();
        hang();
    };
    Ranks::new(2).env("CCL_EXIT_ON_FAILURE", "1").supervise(body, |job| {
        let exit = job[0].wait();
        assert_eq!(exit.status.code(), Some(70), "{exit}");
        for words in ["rank 1 died", "send of message #1 (1 x uint8) to rank 1"] {
            assert!(exit.stderr.contains(words), "{exit}");
        }
    });
}

#[test]
fn a_rank_that_finishes_early_fails_only_calls_that_need_it() {
    for (job, destroys) in [false, true].into_iter().flat_map(|it| jobs(3).zip([it; 2])) {
        let body = |rank| {
            let comm = join();
            // A first message over TCP waits for its receiver, which is about to freeze.
            match rank {
                0 => comm.receive(&mut [0_u8], 2).unwrap(),
                2 => comm.send(&[0_u8], 0).unwrap(),
                _ => {}
            }
            if rank == 2 {
                comm.send(&[7_u32; 100], 0).unwrap();
                return if destroys { drop(comm) } else { mem::forget(comm) };
            }
            let mut data = [0_u32; 100];
            if rank == 0 {
                println!("waiting");
                freeze();
                comm.receive(&mut data, 2).unwrap();
                comm.send(&data, 1).unwrap();
                comm.receive(&mut data, 1).unwrap();
            } else {
                comm.receive(&mut data, 0).unwrap();
                comm.send(&data, 0).unwrap();
            }
            assert_eq!(data, [7; 100]);
            if rank == 0 {
                sum(&comm, 1).unwrap_err();
            }
            let error = Err::<(), _>(await_failure(&comm));
            expect(error, PeerLost, &["rank 2 exited or destroyed its communicator"]);
        };
        job.supervise(body, |job| {
            job[0].wait_for("waiting");
            succeed(job, [2]);
            crate::eventually(|| {
                job[0].signal(Signal::SIGCONT);
                job[0].status()
            });
            job.expect_success();
        });
    }
}

#[test]
fn a_frozen_rank_is_given_up_and_may_not_go_on() {
    let body = |rank| {
        let comms = copies(&join());
        comms.iter().for_each(|comm| sum(comm, 1).unwrap());
        if rank == 1 {
            freeze();
        }
        side_by_side(comms, |comm| {
            let error = Err::<(), _>(sum_until_failure(&comm, 1));
            if rank == 1 {
                expect(comm.shrink(), PeerLost, &["rank 1", "gave it up"]);
            } else {
                expect(error, PeerLost, &["rank 1 has been silent", "CCL_PEER_TIMEOUT"]);
                sum(&comm.shrink().unwrap(), 100).unwrap();
            }
        });
    };
    Ranks::new(3).env("CCL_PEER_TIMEOUT", "2").supervise(body, |job| {
        succeed(job, [0, 2]);
        job[1].signal(Signal::SIGCONT);
        job.expect_success();
    });
}

#[test]
#[ignore = "needs root"]
fn after_a_partition_only_one_side_goes_on() {
    // The larger side, and then the one with the lowest rank.
    for (placement, winner) in [(&[0, 1, 1, 0, 1][..], 1), (&[0, 1, 1, 0], 0)] {
        let hosts = Hosts::new(2);
        let body = |rank: usize| {
            let comm = join();
            sum(&comm, 1).unwrap();
            println!("ready");
            let error = expect(Err::<(), _>(sum_until_failure(&comm, 1)), PeerLost, &["silent"]);
            assert_ne!(placement[error.peer().unwrap()], placement[rank]);
            if placement[rank] == winner {
                let comm = comm.shrink().unwrap();
                assert!(comm.parent_ranks().iter().all(|rank| placement[*rank] == winner));
                assert_eq!(comm.size(), placement.len().div_ceil(2));
                sum(&comm, 100).unwrap();
            } else {
                expect(comm.shrink(), PeerLost, &["may not go on"]);
            }
        };
        hosts.ranks(placement).env("CCL_PEER_TIMEOUT", "2").supervise(body, |job| {
            (0..placement.len()).for_each(|rank| job[rank].wait_for("ready"));
            hosts.cut("eth0", 1);
            job.expect_success();
        });
    }
}

#[test]
fn a_job_that_is_suspended_as_a_whole_goes_on() {
    let body = |_| {
        let comm = join();
        println!("ready");
        // Sleeps run on while a process is stopped, so the second lets the peer timeout be checked.
        [2500, 500].map(Duration::from_millis).into_iter().for_each(sleep);
        sum(&comm, 1).unwrap();
    };
    Ranks::new(2).env("CCL_PEER_TIMEOUT", "2").supervise(body, |job| {
        (0..2).for_each(|rank| job[rank].wait_for("ready"));
        (0..2).for_each(|rank| job[rank].signal(Signal::SIGSTOP));
        sleep(Duration::from_millis(2500));
        (0..2).for_each(|rank| job[rank].signal(Signal::SIGCONT));
        job.expect_success();
    });
}
