//! Ranks that disagree about a call, or wait for each other.

use std::thread::sleep;
use std::time::Duration;

use ccl::ErrorKind::Mismatch;
use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{Communicator, DataType, Op, Result};

use crate::support::Ranks;
use crate::{await_failure, copies, expect, jobs, join, on_one_thread, side_by_side, sum};

/// Makes a call on which the `odd` rank differs, and the words that each rank's error must have.
type Case = (fn(&Communicator, bool) -> Result<()>, [&'static str; 2]);

const CASES: &[Case] = &[
    (|comm, odd| if odd { comm.barrier() } else { sum(comm, 4) }, ["barrier #2", "all_reduce #2"]),
    (|comm, odd| sum(comm, if odd { 5 } else { 4 }), ["#2 (5 x", "#2 (4 x"]),
    (|comm, odd| sum(comm, if odd { 0 } else { 4 }), ["#2 (0 x", "#2 (4 x"]),
    // These two run by different algorithms, so they wait on different links.
    (|comm, odd| sum(comm, if odd { 1 << 20 } else { 1 }), ["#2 (1048576 x", "#2 (1 x"]),
    (
        |comm, odd| if odd { comm.all_reduce(&mut [0_f32], Op::Sum) } else { sum(comm, 1) },
        ["1 x float", "1 x uint32"],
    ),
    (
        |comm, odd| if odd { comm.all_reduce(&mut [0_u32], Op::Max) } else { sum(comm, 1) },
        ["max", "sum"],
    ),
    // No rank sends.
    (|comm, odd| comm.broadcast(&mut [0_u8], if odd { 0 } else { 1 }), ["root 0", "root 1"]),
    // The roots finish at once, and rank 2 may get what it asked for.
    (|comm, odd| comm.broadcast(&mut [0_u8], if odd { 1 } else { 0 }), ["root 0", "root 1"]),
    (
        |comm, odd| match comm.rank() {
            0 => comm.send(&[7_u8; 3], 1),
            _ if odd => comm.receive(&mut [0_u8; 2], 0).map(|()| panic!("it took the message")),
            _ => Ok(()),
        },
        ["#1 (3 x uint8", "#1 (2 x uint8"],
    ),
];

#[test]
fn every_rank_learns_what_each_side_asked_for() {
    Ranks::new(3).run(|rank| {
        let world = join();
        let trials: Vec<_> =
            CASES.iter().flat_map(|case| copies(&world).map(|comm| (comm, case))).collect();
        trials.iter().for_each(|(comm, _)| sum(comm, 1).unwrap());
        world.barrier().unwrap();
        side_by_side(&trials, |(comm, (call, words))| {
            let result = call(comm, rank == 1).and_then(|()| Err::<(), _>(await_failure(comm)));
            let error = expect(result, Mismatch, words);
            assert_eq!(comm.barrier().unwrap_err().problem(), error.problem());
        });
        world.barrier().unwrap();
    });
}

#[test]
fn ranks_that_wait_for_each_other_are_told_so() {
    // With one thread, no other could make the missing call.
    for job in jobs(3) {
        job.env("CCL_PEER_TIMEOUT", "1000").run(|rank| {
            on_one_thread(|| {
                let comm = join();
                let result = if rank == 0 { comm.receive(&mut [0_u8], 2) } else { comm.barrier() };
                let words =
                    ["wait for each other", "rank 0 is in receive", "rank 2 is in barrier #1"];
                expect(result, Mismatch, &words);
            })
        });
    }
}

/// Starts `calls` collectives behind whatever is unfinished, and waits for all.
fn many_barriers(comm: &Communicator, first: &[(Call, RawBuffers)], calls: usize) -> Result<()> {
    let mut group = first.to_vec();
    group.resize(first.len() + calls, (Call::barrier(), RawBuffers::NONE));
    // SAFETY: the callers' buffers outlive this call.
    unsafe { comm.run_raw(&group) }
}

#[test]
fn a_stalled_call_is_seen_behind_any_number_of_others() {
    Ranks::new(2).env("CCL_PEER_TIMEOUT", "1000").run(|rank| {
        on_one_thread(|| {
            let [shm, tcp] = copies(&join());
            let mut byte = 0;
            let buffers = RawBuffers { input: &raw const byte, output: &raw mut byte };
            let from_peer = |collective| {
                [(
                    Call::new(collective, DataType::U8, Counts::Even(1)).with_root(1 - rank),
                    buffers,
                )]
            };
            let result = many_barriers(&shm, &from_peer(Collective::Broadcast), 5000);
            expect(result, Mismatch, &["root 0", "root 1"]);
            let result = many_barriers(&tcp, &from_peer(Collective::Receive), 500);
            expect(result, Mismatch, &["wait for each other", "receive"]);
        })
    });
}

#[test]
fn communicators_in_different_orders_name_the_calls() {
    Ranks::new(3).env("CCL_PEER_TIMEOUT", "1000").run(|rank| {
        on_one_thread(|| {
            let [shm, tcp] = copies(&join());
            let (first, second) = if rank == 1 { (&shm, &tcp) } else { (&tcp, &shm) };
            let result = if rank == 1 { first.barrier() } else { sum(first, 1) };
            // A rank may see the others exit before the deadlock report reaches this communicator.
            let error = Some(result.unwrap_err()).filter(|error| error.kind() == Mismatch);
            let error = Err::<(), _>(error.unwrap_or_else(|| await_failure(second)));
            expect(error, Mismatch, &["wait for each other", "barrier #1", "all_reduce #1"]);
        })
    });
}

#[test]
fn among_threads_a_cycle_counts_after_the_peer_timeout() {
    Ranks::new(2).env("CCL_PEER_TIMEOUT", "2").run(|rank| {
        side_by_side(copies(&join()), |comm| {
            let mine = comm.split(Some(0), 0).unwrap().unwrap();
            expect(mine.receive(&mut [0_u8], 1 - rank), Mismatch, &["wait for each other"]);
        });
    });
}

#[test]
fn communicators_on_their_own_threads_finish_in_any_order() {
    Ranks::new(2).run(|rank| {
        let [shm, tcp] = copies(&join());
        let (first, second) = if rank == 0 { (&shm, &tcp) } else { (&tcp, &shm) };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // Long enough for the watchdog to have looked for a cycle.
                sleep(Duration::from_millis(1500));
                sum(second, 1000).unwrap();
            });
            sum(first, 1000).unwrap();
        });
    });
}
