//! Every call against the reference model, on each path.

use ccl::planning::Algorithm;
use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{DataType, Op};

use crate::driver::{Kind, Memory};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::support::reference::{self, Case};

fn small_and_large(rank: &Rank, seed: u64, kind: Kind) {
    rank.sweep(seed, sized(260, 13), 16 << 10, kind);
    rank.sweep(seed + 1, sized(130, 13), 1 << 20, kind);
    rank.sweep(seed + 2, sized(13, 0), 24 << 20, kind);
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_is_right_at_each_rank_count() {
    for &ranks in sized(&[1, 2, 3, 4, 9, 17][..], &[1, 2, 3, 9]) {
        GpuJob::new(ranks).run(|rank| small_and_large(&rank, 10, Kind::Plain));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_is_right_with_default_settings() {
    for &ranks in sized(&[2, 8][..], &[8]) {
        GpuJob::alone(ranks).run(|rank| {
            small_and_large(&rank, 20, Kind::Plain);
            rank.sweep(23, sized(52, 0), 8 << 20, Kind::Shareable);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_type_and_operator_is_right_in_each_kernel() {
    GpuJob::new(3).run(|rank| {
        let ring = rank.with_algorithm(Algorithm::Ring);
        let interpreted = rank.with_algorithm(Algorithm::Binomial);
        for (rank, seed, bytes) in [
            (&rank, 30, 4 << 10),
            (&rank, 31, 1 << 20),
            (&interpreted, 32, 64 << 10),
            (&ring, 33, 16 << 10),
            (&ring, 34, sized(4 << 20, 1 << 20)),
        ] {
            let cases = reference::every_reduction(seed, rank.size, bytes);
            // The step shares no factor with the counts of types and operators.
            let share: Vec<_> = cases.into_iter().step_by(sized(1, 5)).collect();
            rank.check(&share, Kind::Plain);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_may_start_at_any_byte() {
    GpuJob::new(2).run(|rank| {
        let pattern = |factor, count| (0..count).map(move |at| (at % 83 * factor) as u8);
        let count = 150_001;
        let memory = Memory::new(Kind::Shareable, 2 * count + 96);
        for step in 0..16 {
            // Each end of each buffer gets to every place in a vector.
            let count = count - 2 * step;
            let (from, to) = ((step + rank.rank) % 16, 150_048 + 3 * step % 16);
            let mut expected = vec![0xEE; memory.bytes];
            expected.splice(from..from + count, pattern(rank.rank + 1, count));
            memory.write(0, &expected);
            let [input, output] = [from, to].map(|at| memory.start.wrapping_add(at));
            let call = Call::new(Collective::AllReduce, DataType::U8, Counts::Even(count));
            rank.run(&[(call.with_op(Op::Sum), RawBuffers { input, output })]).unwrap();
            expected.splice(to..to + count, pattern(3, count));
            assert!(memory.read(0, memory.bytes) == expected, "from {from} to {to}");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_interpreter_runs_every_algorithm() {
    GpuJob::new(5).on_two_emulated_gpus().run(|rank| {
        for (algorithm, seed) in Algorithm::all().zip(40..) {
            if !matches!(algorithm, Algorithm::TwoLevel(..)) {
                let rank = rank.with_algorithm(algorithm);
                rank.sweep(seed, sized(52, 13), sized(4 << 20, 256 << 10), Kind::Plain);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_without_peer_access_go_through_host_memory() {
    GpuJob::new(3).env("NCCL_P2P_DISABLE", "1").run(|rank| {
        assert_eq!(rank.comm.transport_to((rank.rank + 1) % rank.size), Some("shm"));
        small_and_large(&rank, 50, Kind::Plain);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_memory_works_also_where_ranks_differ() {
    use Kind::*;
    const KINDS: [Kind; 6] = [Plain, Shareable, Expandable, Unshareable, Pinned, Managed];
    GpuJob::new(3).run(|rank| {
        for (index, seed) in (0..KINDS.len()).zip(60..) {
            for kind in [KINDS[index], KINDS[(index + rank.rank) % KINDS.len()]] {
                let cases =
                    reference::sweep(seed, rank.size, sized(13, 3), sized(4 << 20, 1 << 20));
                let batch = Batch::new(&cases, rank.rank, kind);
                // Peers map buffers some time after they first see them.
                for _ in 0..sized(4, 2) {
                    batch.load();
                    batch.run(&rank);
                }
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn registered_buffers_work_also_where_only_some_ranks_register() {
    GpuJob::new(3).run(|rank| {
        let mut cases = reference::sweep(80, rank.size, sized(26, 13), sized(8 << 20, 1 << 20));
        cases.push(rank.all_reduce(81, sized(8 << 20, 1 << 20)));
        let batch = Batch::new(&cases, rank.rank, Kind::Plain);
        let register = || unsafe { rank.comm.register(batch.memory.start, batch.memory.bytes) };
        let mut registration = Some(register().unwrap());
        for round in 0..3 {
            if round == 2 && rank.rank == 1 {
                registration = None;
            }
            batch.load();
            batch.run(&rank);
        }
        drop(registration);
        rank.barrier();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_group_holds_many_collectives_and_messages() {
    GpuJob::new(3).run(|rank| {
        let mut cases = reference::sweep(70, rank.size, 13, 256 << 10);
        for index in 0..sized(150, 50) {
            let bytes = if index % 25 == 0 { 1_500_000 } else { index * 52 };
            let message = rank.all_reduce(index as u64, bytes);
            cases.push(Case { collective: Collective::Send, root: index % rank.size, ..message });
        }
        let batch = Batch::new(&cases, rank.rank, Kind::Plain);
        let mut group = batch.groups().concat();
        // Messages must make progress even if all the sends come first.
        group.sort_by_key(|(call, _)| call.collective == Collective::Receive);
        rank.run(&group).unwrap();
        batch.check();
    });
}

#[test]
#[ignore = "needs a GPU with 20 GiB of free memory"]
fn counts_and_offsets_above_32_bits_work() {
    const HUGE: usize = (1 << 32) + 4099;
    const TAIL: usize = 70_001;
    // 2^32 is no multiple of the period, so an offset that lost its upper bits shows.
    let pattern = |at: usize, factor: usize| {
        (at..at + TAIL).map(|at| (at % 251 * factor) as u8).collect::<Vec<_>>()
    };
    let places = [0, (1 << 31) - 9, HUGE - TAIL, HUGE];
    GpuJob::alone(2).run(|fused| {
        let interpreted = fused.with_algorithm(Algorithm::Ring);
        for (rank, kind) in
            [(&fused, Kind::Plain), (&fused, Kind::Shareable), (&interpreted, Kind::Plain)]
        {
            let memory = Memory::new(kind, HUGE + TAIL);
            let step = |call: Call, expected: [[usize; 4]; 2]| {
                places.iter().for_each(|&at| memory.write(at, &pattern(at, rank.rank + 1)));
                let buffers = RawBuffers::in_place(memory.start, &call, rank.rank);
                rank.run(&[(call.clone(), buffers)]).unwrap();
                for (at, factor) in places.into_iter().zip(expected[rank.rank]) {
                    assert!(
                        memory.read(at, TAIL) == pattern(at, factor),
                        "{call:?} is wrong from {at} on"
                    );
                }
            };
            let call =
                |collective, counts| Call::new(collective, DataType::U8, counts).with_op(Op::Sum);
            let (all, uneven) = (Counts::Even(HUGE + TAIL), Counts::per_rank(&[HUGE, TAIL]));
            step(call(Collective::AllReduce, all.clone()), [[3; 4]; 2]);
            step(call(Collective::Broadcast, all.clone()).with_root(1), [[2; 4]; 2]);
            step(call(Collective::AllGather, uneven.clone()), [[1, 1, 1, 2]; 2]);
            step(call(Collective::ReduceScatter, uneven), [[3, 3, 3, 1], [2, 2, 2, 3]]);
            let way = [Collective::Send, Collective::Receive][rank.rank];
            step(call(way, all).with_root(1 - rank.rank), [[1; 4]; 2]);
        }
    });
}
