//! Splits, shrinks and grows that wait for a rank, or that ranks disagree on.

use std::thread::sleep;
use std::time::Duration;

use ccl::ErrorKind::{Aborted, InvalidSetting, Mismatch, PeerLost, Timeout};
use ccl::{Communicator, Op, Result};

use crate::support::Ranks;
use crate::{await_failure, die, expect, hang, join, on_one_thread, succeed, sum};

#[test]
fn a_child_against_a_collective_names_both() {
    type Make = fn(&Communicator) -> Result<()>;
    let makers: [(Make, &str); 3] = [
        (|comm| comm.split(Some(0), 0).map(drop), "rank 0 is in split #1"),
        (|comm| comm.shrink_excluding(&[1]).map(drop), "rank 0 is in shrink #1"),
        (|comm| comm.grow(4, None).map(drop), "rank 0 is in grow #1"),
    ];
    Ranks::new(3).env("CCL_PEER_TIMEOUT", "1000").run(|rank| {
        on_one_thread(|| {
            let world = join();
            for (make, words) in makers {
                let comm = world.split(Some(0), 0).unwrap().unwrap();
                let result = if rank == 0 { make(&comm) } else { comm.barrier() };
                expect(result, Mismatch, &["wait for each other", words, "barrier #1"]);
                // A grow that fails waits for the votes of the ranks that are still there.
                drop(comm);
                world.barrier().unwrap();
            }
        })
    });
}

#[test]
fn a_split_against_a_grow_names_both() {
    Ranks::new(2).run(|rank| {
        let comm = join();
        let result =
            if rank == 0 { comm.split(None, 0).map(drop) } else { comm.grow(3, None).map(drop) };
        expect(result, Mismatch, &["asked to", "split", "grow"]);
    });
}

#[test]
fn a_split_that_a_revoke_ended_leaves_nothing_for_the_next() {
    Ranks::new(4).run(|rank| {
        let world = join();
        // The others are still in the split that rank 0 has finished, or wait in the next.
        for pause in [0, 0, 0, 0, 0, 200] {
            let comm = world.split(Some(0), 0).unwrap().unwrap();
            let mut outcome = comm.split(None, 0);
            if rank == 0 {
                outcome.unwrap();
                sleep(Duration::from_millis(pause));
            } else {
                while outcome.is_ok() {
                    outcome = comm.split(None, 0);
                }
                expect(outcome, Aborted, &["rank 0 revoked"]);
            }
            comm.revoke();
            let child = comm.split(Some(0), 0).unwrap().unwrap();
            assert_eq!(child.parent_ranks(), [0, 1, 2, 3]);
            sum(&child, 1).unwrap();
        }
    });
}

#[test]
fn a_revoke_may_come_at_any_moment_of_a_split() {
    let split_until_revoked = |comm: &Communicator| {
        let mut has_failed = [0u8];
        loop {
            match comm.split(Some(0), 0) {
                Ok(child) => {
                    child.unwrap().all_reduce(&mut has_failed, Op::Max).unwrap();
                    if has_failed == [1] {
                        return;
                    }
                }
                failed => {
                    expect(failed, Aborted, &["rank 0 revoked"]);
                    assert_eq!(std::mem::replace(&mut has_failed, [1]), [0]);
                    comm.revoke();
                }
            }
        }
    };
    Ranks::new(4).run(|rank| {
        let world = join();
        for round in 0..12 {
            let comm = world.split(Some(0), 0).unwrap().unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| split_until_revoked(&comm));
                if rank == 0 {
                    sleep(Duration::from_micros(200 * round));
                    comm.revoke();
                }
            });
        }
    });
}

#[test]
fn a_revoked_communicator_whose_split_timed_out_can_only_shrink() {
    Ranks::new(3).run(|rank| {
        let world = join();
        let limit = Some(Duration::from_secs(2));
        let child = world.child().configure(|it| it.timeout = limit);
        let comm = child.split(Some(0), 0).unwrap().unwrap();
        comm.revoke();
        if rank != 2 {
            expect(comm.split(None, 0), Timeout, &["rank 2 did not"]);
        }
        world.barrier().unwrap();
        // This completes the split that the others gave up, which must not pass for their next.
        let outcome = comm.split(None, 0);
        world.barrier().unwrap();
        if rank != 2 {
            expect(outcome, Timeout, &["rank 2 did not"]);
        }
        sum(&comm.shrink().unwrap(), 1).unwrap();
    });
}

#[test]
fn a_rank_that_is_late_for_a_split_or_a_shrink_is_named() {
    let body = |rank| {
        let world = join();
        let limit = Some(Duration::from_secs(2));
        let [healthy, revoked] = [(); 2].map(|()| {
            world.child().configure(|it| it.timeout = limit).split(Some(0), 0).unwrap().unwrap()
        });
        world.barrier().unwrap();
        revoked.revoke();
        if rank == 1 {
            hang();
        }
        std::thread::scope(|scope| {
            let split = scope.spawn(|| healthy.split(Some(0), 0));
            let shrunk = (rank != 5).then(|| revoked.shrink_excluding(&[5]));
            for result in shrunk.into_iter().chain([split.join().unwrap().map(Option::unwrap)]) {
                assert_eq!(expect(result, Timeout, &["rank 1 did not"]).peer(), Some(1));
            }
        });
    };
    Ranks::new(6).env("CCL_LATE_WARNING", "0.3").supervise(body, |job| {
        succeed(job, [0, 2, 3, 4, 5]);
        let warning = "split #1 has waited for 0.3 s; rank 1 has not arrived";
        assert!(job.to_string().contains(warning), "{job}");
    });
}

#[test]
fn all_ranks_hear_that_lists_differ_and_can_try_again() {
    Ranks::new(6).run(|rank| {
        let world = join();
        for is_revoked in [false, true] {
            let comm = world.split(Some(0), 0).unwrap().unwrap();
            world.barrier().unwrap();
            if is_revoked {
                comm.revoke();
            }
            if rank == 3 {
                sleep(Duration::from_millis(500));
            }
            if rank != 5 {
                let result = comm.shrink_excluding(&[if rank == 1 { 4 } else { 5 }]);
                expect(result, Mismatch, &["exclude different ranks", "rank 4", "rank 5"]);
                sum(&comm.shrink_excluding(&[5]).unwrap(), 3).unwrap();
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_list_that_lacks_the_dead_rank_keeps_nobody_waiting() {
    let body = |rank| {
        let comm = join();
        if rank == 3 {
            die();
        }
        await_failure(&comm);
        if rank == 1 {
            expect(comm.shrink_excluding(&[2]), PeerLost, &["rank 3"]);
            hang();
        }
        expect(comm.shrink_excluding(&[3]), Mismatch, &["rank 1", "exclude different ranks"]);
    };
    Ranks::new(4).env("CCL_PEER_TIMEOUT", "2").supervise(body, |job| drop(succeed(job, [0, 2])));
}

#[test]
fn a_rank_that_excludes_while_the_others_agree_is_told_and_can_join_them() {
    Ranks::new(3).run(|rank| {
        let comm = join();
        if rank == 1 {
            expect(comm.shrink_excluding(&[2]), Mismatch, &["shrinks to the survivors"]);
        }
        let child = comm.shrink().unwrap();
        assert_eq!(child.size(), 3);
        sum(&child, 1).unwrap();
    });
}

#[test]
fn an_error_in_a_childs_set_up_has_the_parents_numbers() {
    Ranks::new(4).run(|rank| {
        let comm = join();
        let child = comm.child().configure(|it| it.reproducible = rank == 3);
        let result = child.split(Some(rank as u32 / 2), 0);
        if rank >= 2 {
            let error = expect(result, InvalidSetting, &["0 on rank 2", "1 on rank 3"]);
            assert!(error.peer().is_none_or(|peer| peer >= 2), "{error}");
        }
        comm.barrier().unwrap();
    });
}
