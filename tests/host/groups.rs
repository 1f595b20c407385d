//! Groups, sends and receives, and barriers.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use ccl::{Communicator, Op, Request};

use crate::SEVERAL_CHUNKS;
use crate::support::Ranks;
use crate::support::host::{run_group, threads};
use crate::support::reference::{KINDS, sweep};
use crate::support::values::Random;

fn run_random_groups(comm: &Communicator) {
    let mut random = Random::new(&[5]);
    let cases = sweep(5, comm.size(), 6 * KINDS.len(), SEVERAL_CHUNKS / 2);
    for _ in 0..20 {
        let len = random.below(7);
        let group: Vec<_> = (0..len).map(|_| cases[random.below(cases.len())].clone()).collect();
        run_group(comm, &group);
    }
}

#[test]
fn groups_mix_any_calls() {
    for ranks in [1, 2, 3, 5] {
        threads(ranks, run_random_groups);
    }
    Ranks::new(4).run(|_| run_random_groups(&Communicator::from_env().unwrap()));
}

/// Bytes that say who sent them to whom.
fn message(from: usize, to: usize, len: usize) -> Vec<u8> {
    let mut bytes = (0..251)
        .map(|at| (at + 16 * from + to) as u8)
        .collect::<Vec<_>>()
        .repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[test]
fn a_group_of_large_sends_before_its_receives_cannot_deadlock() {
    threads(4, |comm| {
        let (rank, peers) = (comm.rank(), 0..comm.size());
        let len = |from: usize, to: usize| SEVERAL_CHUNKS / (1 + from) + to;
        let sent: Vec<_> = peers.clone().map(|to| message(rank, to, len(rank, to))).collect();
        let mut received: Vec<_> = peers.map(|from| vec![0_u8; len(from, rank)]).collect();
        let sends = sent.iter().enumerate().map(|(to, data)| Request::send(data, to));
        let receives =
            received.iter_mut().enumerate().rev().map(|(from, data)| Request::receive(data, from));
        comm.group(sends.chain(receives)).unwrap();
        for (from, data) in received.iter().enumerate() {
            assert!(*data == message(from, rank, len(from, rank)), "from {from} to {rank}");
        }
    });
}

#[test]
fn messages_between_two_ranks_keep_their_order_however_they_are_grouped() {
    let lens = [5, 0, SEVERAL_CHUNKS, 1, 70_000, 104, 105, 0, 4096];
    let messages: Vec<_> =
        lens.iter().enumerate().map(|(index, &len)| message(index, 0, len)).collect();
    for (group_sends, group_receives) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        threads(3, |comm| {
            let mut received = lens.map(|len| vec![0_u8; len]);
            match comm.rank() {
                2 if group_sends => {
                    comm.group(messages.iter().map(|data| Request::send(data, 0))).unwrap()
                }
                2 => messages.iter().for_each(|data| comm.send(data, 0).unwrap()),
                0 if group_receives => {
                    comm.group(received.iter_mut().map(|data| Request::receive(data, 2))).unwrap()
                }
                0 => received.iter_mut().for_each(|data| comm.receive(data, 2).unwrap()),
                _ => {}
            }
            assert!(comm.rank() != 0 || received[..] == messages[..]);
            // Rank 1 took no part, which must not put it out of step.
            crate::assert_usable(comm);
        });
    }
}

#[test]
fn a_group_takes_requests_of_different_types() {
    threads(3, |comm| {
        let rank = comm.rank() as i32;
        let (mut sums, mut maxima, mut everyone) = ([rank; 3], [rank as f32; 5], [0; 3]);
        let own = [rank * 10];
        comm.group([
            Request::all_reduce(&mut sums[..], Op::Sum),
            Request::all_reduce(&mut maxima[..], Op::Max),
            Request::all_gather((&own[..], &mut everyone[..])),
        ])
        .unwrap();
        assert_eq!((sums, maxima, everyone), ([3; 3], [2.0; 5], [0, 10, 20]));
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    for ranks in 1..=8 {
        let entered = AtomicUsize::new(0);
        threads(ranks, |comm| {
            for round in 1..=4 * ranks {
                if round % ranks == comm.rank() {
                    thread::sleep(std::time::Duration::from_millis(2));
                }
                entered.fetch_add(1, SeqCst);
                comm.barrier().unwrap();
                assert!(entered.load(SeqCst) >= round * ranks, "in round {round}");
            }
        });
    }
}

#[test]
fn a_root_that_runs_ahead_is_held_back_and_loses_nothing() {
    threads(3, |comm| {
        if comm.rank() == 1 {
            thread::sleep(std::time::Duration::from_millis(50));
        }
        for round in 0..5000_u32 {
            let mut value = [if comm.rank() == 0 { round } else { u32::MAX }];
            comm.broadcast(&mut value[..], 0).unwrap();
            assert_eq!(value, [round]);
        }
    });
}
