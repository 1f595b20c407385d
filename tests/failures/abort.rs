//! Abort and drop need no peer.

use std::thread::{scope, sleep};
use std::time::Duration;

use ccl::ErrorKind::{Aborted, PeerLost};
use ccl::{Builder, Communicator, Result, UniqueId};

use crate::support::Ranks;
use crate::{await_failure, expect, freeze, jobs, join, succeed, sum};

/// Aborts from another thread until `call` returns, so that one abort finds it blocked.
fn abort_during<T: Send>(comm: &Communicator, call: impl FnOnce() -> T + Send) -> T {
    scope(|scope| {
        let caller = scope.spawn(call);
        while !caller.is_finished() {
            sleep(Duration::from_millis(30));
            comm.abort();
        }
        caller.join().unwrap()
    })
}

#[test]
fn abort_ends_every_kind_of_wait_while_the_peer_is_frozen() {
    const CALLS: [fn(&Communicator) -> Result<()>; 7] = [
        |comm| sum(comm, 1),
        |comm| comm.send(&vec![0_u8; 64 << 20], 1),
        |comm| comm.receive(&mut [0_u8], 1),
        |comm| comm.split(Some(0), 0).map(drop),
        |comm| comm.shrink().map(drop),
        |comm| comm.shrink_excluding(&[2]).map(drop),
        |comm| comm.grow(4, Some(UniqueId::new()?)).map(drop),
    ];
    for job in jobs(3) {
        let body = |rank| {
            let world = join();
            let comms = CALLS.map(|_| world.split(Some(0), 0).unwrap().unwrap());
            if rank > 0 {
                return freeze();
            }
            for (comm, call) in comms.into_iter().zip(CALLS) {
                expect(abort_during(&comm, || call(&comm)), Aborted, &["rank 0 aborted"]);
            }
        };
        job.env("CCL_PEER_TIMEOUT", "1000").supervise(body, |job| drop(succeed(job, [0])));
    }
}

#[test]
fn peers_learn_who_aborted_and_can_shrink() {
    for job in jobs(3) {
        job.run(|rank| {
            let comm = join();
            if rank == 1 {
                comm.abort();
                return drop(expect(comm.barrier(), Aborted, &["rank 1 aborted"]));
            }
            expect(Err::<(), _>(await_failure(&comm)), PeerLost, &["rank 1 aborted"]);
            assert_eq!(comm.shrink().unwrap().parent_ranks(), [0, 2]);
        });
    }
}

#[test]
fn a_set_up_can_be_cancelled_and_tried_again() {
    Ranks::new(2).run(|rank| {
        let folder = tempfile::tempdir().unwrap();
        let builder = Builder::new().file(folder.path().join("nobody comes"));
        let canceller = builder.canceller();
        let result = scope(|scope| {
            let building = scope.spawn(|| builder.build());
            sleep(Duration::from_millis(30 * rank as u64));
            canceller.cancel();
            building.join().unwrap()
        });
        expect(result, Aborted, &["set-up was aborted"]);
        sum(&join(), 1).unwrap();
    });
}
