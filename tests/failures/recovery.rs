//! Shrink and grow.

use std::env;
use std::time::Duration;

use ccl::ErrorKind::{Aborted, InvalidArgument, Mismatch, PeerLost, Timeout};
use ccl::{Builder, Communicator, UniqueId};

use crate::support::Ranks;
use crate::{await_failure, die, expect, freeze, jobs, join, succeed, sum, sum_until_failure};

/// Shrinks until a sum succeeds among `size` ranks, and returns their original ranks.
fn shrink_to(mut comm: Communicator, size: usize) -> Vec<usize> {
    let mut ranks: Vec<_> = (0..comm.size()).collect();
    loop {
        comm = comm.shrink().unwrap();
        ranks = comm.parent_ranks().iter().map(|rank| ranks[*rank]).collect();
        if comm.size() == size {
            sum(&comm, 1000).unwrap();
            return ranks;
        }
        await_failure(&comm);
    }
}

#[test]
fn survivors_agree_though_rank_0_dies_meanwhile() {
    for (job, pause) in [0, 1, 3].into_iter().flat_map(|pause| jobs(6).zip([pause; 2])) {
        let body = |rank| {
            let comm = join();
            if comm.barrier().is_ok() && rank == 3 {
                die();
            }
            // What this leaves in the links must not be taken for new messages.
            sum_until_failure(&comm, 1000);
            if rank == 0 {
                std::thread::spawn(move || (comm.shrink(), crate::hang()));
                std::thread::sleep(Duration::from_millis(pause));
                die();
            }
            assert_eq!(shrink_to(comm, 4), [1, 2, 4, 5]);
        };
        job.supervise(body, |job| drop(succeed(job, [1, 2, 4, 5])));
    }
}

#[test]
fn a_revoked_communicator_can_be_split_and_shrunk() {
    Ranks::new(3).run(|rank| {
        let comm = join();
        if rank == 0 {
            comm.revoke();
        }
        expect(comm.barrier(), Aborted, &["rank 0 revoked"]);
        comm.revoke();
        sum(&comm.split(Some(0), 0).unwrap().unwrap(), 1).unwrap();
        let child = comm.shrink().unwrap();
        assert_eq!(child.parent_ranks(), [0, 1, 2]);
        expect(comm.shrink(), InvalidArgument, &["already gone on"]);
        sum(&child, 1).unwrap();
    });
}

#[test]
fn excluded_ranks_may_be_running_frozen_or_dead() {
    for job in jobs(5) {
        let body = |rank| {
            let comm = join();
            for bad in [&[][..], &[rank], &[5]] {
                expect(comm.shrink_excluding(bad), InvalidArgument, &["exclude"]);
            }
            // The parent stays usable, and can be shrunk in the same way again.
            for _ in 0..2 {
                if rank != 0 {
                    sum(&comm.shrink_excluding(&[0]).unwrap(), 10).unwrap();
                }
                sum(&comm, 10).unwrap();
            }
            match (comm.barrier(), rank) {
                (_, 0) => die(),
                (_, 3) => return freeze(),
                _ => await_failure(&comm),
            };
            expect(comm.shrink_excluding(&[3]), PeerLost, &["rank 0"]);
            let child = comm.shrink_excluding(&[3, 0, 3]).unwrap();
            assert_eq!(child.parent_ranks(), [1, 2, 4]);
            sum(&child, 10).unwrap();
        };
        job.supervise(body, |job| drop(succeed(job, [1, 2, 4])));
    }
}

#[test]
fn different_lists_are_an_error() {
    let body = |rank: usize| {
        let comm = join();
        if rank >= 2 {
            return drop(await_failure(&comm));
        }
        let error = comm.shrink_excluding(&[2, 3][..2 - rank]).unwrap_err();
        assert!(comm.check().is_err(), "{error}");
        expect(comm.check(), Mismatch, &["exclude different ranks"]);
    };
    Ranks::new(4).run(body);
}

/// Ranks 0 and 1 start a job of their own, and the others join it later.
fn start_with_two(ranks: Ranks) -> Ranks {
    ranks.rank_env(0, "CCL_WORLD_SIZE", "2").rank_env(1, "CCL_WORLD_SIZE", "2")
}

/// Passes an id from rank 1 to the new ranks, through a file beside the job's own.
fn share_id(rank: usize, name: &str) -> Option<UniqueId> {
    let path = format!("{}.{name}", &env::var("CCL_ROOT").unwrap()["file:".len()..]);
    let read = || std::fs::read(&path).ok()?.try_into().ok().map(UniqueId::from_bytes);
    match rank {
        0 => None,
        1 => Some(UniqueId::new().unwrap())
            .inspect(|id| std::fs::write(&path, id.to_bytes()).unwrap()),
        _ => Some(crate::eventually(read)),
    }
}

#[test]
fn new_ranks_join_through_an_id_that_one_member_has() {
    for job in jobs(4) {
        start_with_two(job).run(|rank| {
            let parent = (rank < 2).then(join);
            let id = share_id(rank, "id");
            let comm = match &parent {
                Some(parent) => {
                    expect(parent.grow(2, id), InvalidArgument, &["cannot grow"]);
                    parent.grow(4, id)
                }
                None => Builder::new().unique_id(id.unwrap()).build(),
            };
            let comm = comm.unwrap();
            assert_eq!((comm.rank(), comm.size()), (rank, 4));
            sum(&comm, 1000).unwrap();
            parent.iter().for_each(|parent| sum(parent, 1).unwrap());
        });
    }
}

#[test]
fn a_new_rank_that_never_comes_is_named_and_the_parent_goes_on() {
    Ranks::new(2).run(|_| {
        let comm = join();
        let child = comm.child().configure(|it| it.timeout = Some(Duration::from_secs(1)));
        expect(child.grow(3, None), Timeout, &["rank 2", "did not join"]);
        sum(&comm, 1).unwrap();
    });
}

#[test]
fn a_death_ends_a_grow_on_all_members() {
    let body = |rank| {
        let comm = join();
        if rank == 0 {
            std::thread::spawn(move || comm.grow(4, None));
            std::thread::sleep(Duration::from_millis(50));
            die();
        }
        assert_eq!(expect(comm.grow(4, None), PeerLost, &[]).peer(), Some(0));
        assert_eq!(shrink_to(comm, 2), [1, 2]);
    };
    Ranks::new(3).supervise(body, |job| drop(succeed(job, [1, 2])));
}
