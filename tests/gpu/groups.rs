//! Collectives that share a launch.

use ccl::raw::{Call, Collective, Counts, RawBuffers};
use ccl::{DataType, ErrorKind, Op};

use crate::driver::{self, Graph, Kind, Memory};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::support::reference::{self, Case};

/// Random collectives of every kind that can share a launch.
fn even_collectives(rank: &Rank, seed: u64, calls: usize, most_bytes: usize) -> Vec<Case> {
    let cases = reference::sweep(seed, rank.size, 2 * calls, most_bytes).into_iter();
    cases.filter(|it| !it.uneven && it.collective != Collective::Send).take(calls).collect()
}

/// Only the emulated GPU says what was launched.
#[track_caller]
fn assert_launched(expected: &[&str]) {
    if let Some(launches) = driver::emulated_launches() {
        let kernels = launches.iter().map(|it| &it.0).filter(|it| *it != "ccl_await_peers");
        assert_eq!(kernels.collect::<Vec<_>>(), expected);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn mixed_collectives_share_a_launch_also_in_a_graph() {
    for &ranks in sized(&[2, 3, 8, 12][..], &[2, 3, 9]) {
        GpuJob::new(ranks).run(|rank| {
            let large = (sized(64, 12), sized(4 << 20, 512 << 10));
            for ((calls, most_bytes), seed) in [(8, 300), (64, 2 << 10), large].into_iter().zip(1..)
            {
                let cases = even_collectives(&rank, seed, calls, most_bytes);
                let batch = Batch::new(&cases, rank.rank, Kind::Plain);
                let group = batch.groups().concat();
                driver::emulated_launches();
                rank.run(&group).unwrap();
                assert_launched(&["ccl_group"]);
                batch.check();

                let graph = Graph::capture(rank.stream, || rank.enqueue(&group).unwrap());
                for _ in 0..sized(3, 1) {
                    batch.load();
                    graph.replay(rank.stream);
                    rank.finish().unwrap();
                    batch.check();
                }
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn long_groups_take_several_launches_on_every_path() {
    for (name, value) in
        [("NCCL_PROTO", "LL,Simple"), ("NCCL_PROTO", "Simple"), ("NCCL_P2P_DISABLE", "1")]
    {
        GpuJob::new(3).env(name, value).run(|rank| {
            let cases = even_collectives(&rank, 4, 70, sized(64 << 10, 3 << 10));
            let batch = Batch::new(&cases, rank.rank, Kind::Plain);
            driver::emulated_launches();
            rank.run(&batch.groups().concat()).unwrap();
            batch.check();
            assert!(driver::emulated_launches().is_none_or(|it| (2..=5).contains(&it.len())));
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_may_group_the_same_calls_differently() {
    GpuJob::new(3).run(|rank| {
        for (seed, most_bytes) in [(5, 2 << 10), (6, sized(4 << 20, 512 << 10))] {
            let cases = even_collectives(&rank, seed, 12, most_bytes);
            let batch = Batch::new(&cases, rank.rank, Kind::Shareable);
            for lengths in [[12, 1, 12], [12, 6, 4], [3, 3, 3]] {
                batch.load();
                let calls = batch.groups().concat();
                calls.chunks(lengths[rank.rank]).for_each(|group| rank.enqueue(group).unwrap());
                rank.finish().unwrap();
                batch.check();
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_sees_what_earlier_calls_of_its_group_wrote() {
    GpuJob::new(2).run(|rank| {
        for count in [100, 200_000] {
            let memory = Memory::new(Kind::Plain, 4 * count);
            memory.write(0, &[vec![1; count], vec![10; count]].concat());
            let sum = |from: usize, to: usize| {
                let call = Call::new(Collective::AllReduce, DataType::U8, Counts::Even(count));
                let [input, output] = [from, to].map(|it| memory.start.wrapping_add(it * count));
                (call.with_op(Op::Sum), RawBuffers { input, output })
            };
            // The second reads the first's output, the third overwrites the second's input, and
            // the fourth overwrites the third's output. Only the last two are independent.
            driver::emulated_launches();
            rank.run(&[sum(0, 2), sum(2, 3), sum(0, 2), sum(1, 2), sum(0, 0)]).unwrap();
            let alone = if count < 1000 { "ccl_ll" } else { "ccl_simple" };
            assert_launched(&[alone, alone, alone, "ccl_group"]);
            let expected = [2, 10, 20, 4].map(|value| vec![value; count]).concat();
            assert!(memory.read(0, 4 * count) == expected);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_mismatch_within_a_group_names_its_call() {
    GpuJob::new(3).run(|parent| {
        for bytes in [1 << 10, 256 << 10] {
            let rank = parent.with(|_| {});
            let mut cases: Vec<_> = (0..8).map(|seed| rank.all_reduce(seed, bytes)).collect();
            let agreed = Batch::new(&cases, rank.rank, Kind::Plain);
            rank.run(&agreed.groups().concat()).unwrap();
            parent.barrier();
            if rank.rank == 1 {
                cases[5].op = "max";
            }
            let batch = Batch::new(&cases, rank.rank, Kind::Plain);
            let error = rank.run(&batch.groups().concat()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            let text = error.to_string();
            assert!(text.contains("all_reduce #14") && text.contains("max"), "{error}");
            parent.barrier();
        }
    });
}
