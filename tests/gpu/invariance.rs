//! Under the settings with which NCCL sums in one order, a row's result does not depend on its batch.

use std::collections::BTreeSet;

use ccl::raw::Collective;
use ccl::{DataType, Op};

use crate::driver::{Kind, Memory};
use crate::fixture::{GpuJob, Rank, sized};
use crate::support::batches::{Batches, FLOATS, REDUCTIONS, SGLANG, VLLM, Variables, choose, sums};

fn with(job: GpuJob, variables: Variables) -> GpuJob {
    variables.iter().fold(job, |job, (name, value)| job.env(name, value))
}

/// The different results of a row, in lone calls and in a group.
fn results(rank: &Rank, batches: &Batches, memory: &Memory) -> BTreeSet<Vec<u8>> {
    let calls = batches.calls(memory.start);
    let in_groups_of = |size| {
        memory.write(0, bytemuck::cast_slice(&batches.words));
        calls.chunks(size).for_each(|group| rank.enqueue(group).unwrap());
        rank.finish().unwrap();
        batches.results(&memory.read(0, memory.bytes))
    };
    [1, calls.len()].into_iter().flat_map(in_groups_of).collect()
}

fn assert_invariant(rank: &Rank, collectives: &[Collective], data_types: &[DataType]) {
    let sizes = [1, 3000, sized(100_000, 20_000), sized(5 << 20, 70_000)];
    for &collective in collectives {
        for (index, &data_type) in data_types.iter().enumerate() {
            let ops = sums(data_type).into_iter().cycle().skip(index + collective as usize);
            for kind in ops.take(sized(3, 1)).map(|op| (collective, data_type, op)) {
                let batches = Batches::new((rank.rank, rank.size), kind, &sizes);
                let memory = Memory::new(Kind::Plain, 8 * batches.words.len());
                let results = results(rank, &batches, &memory).len();
                assert!(results <= 1, "{kind:?} has {results} results");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_tree_gives_one_result_with_either_protocol_and_with_one_block() {
    with(GpuJob::new(4).on_one_gpu(), SGLANG).run(|rank| {
        assert_invariant(&rank, &[Collective::AllReduce], &FLOATS);
        let child = rank.with(|settings| {
            choose(VLLM, settings);
            settings.max_ctas = Some(1);
        });
        assert_invariant(&child, &REDUCTIONS, &FLOATS[..2]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_tree_gives_one_result_across_hosts_and_through_host_memory() {
    with(GpuJob::on_hosts(&[2, 2]), VLLM).run(|rank| {
        assert_invariant(&rank, &REDUCTIONS, &FLOATS[..2]);
    });
    for job in [GpuJob::on_hosts(&[2, 1, 2]).over_plugin(""), GpuJob::new(3)] {
        with(job.env("NCCL_P2P_DISABLE", "1"), SGLANG).run(|rank| {
            assert_invariant(&rank, &[Collective::AllReduce], &FLOATS[..2]);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn direct_access_gives_the_bits_of_staging() {
    with(GpuJob::new(4).on_one_gpu(), VLLM).run(|rank| {
        let kind = (Collective::AllReduce, DataType::BF16, Op::Avg);
        let batches = Batches::new((rank.rank, rank.size), kind, &[1, sized(16 << 20, 500_000)]);
        let memory = Memory::new(Kind::Plain, 8 * batches.words.len());
        let staged = results(&rank, &batches, &memory);
        assert_eq!((staged.len(), rank.comm.direct_access().unwrap().writes), (1, 0));
        let _registration = unsafe { rank.comm.register(memory.start, memory.bytes) }.unwrap();
        rank.repeat_until("registering had no effect", || {
            assert_eq!(results(&rank, &batches, &memory), staged);
            rank.comm.direct_access().unwrap().writes > 0
        });
    });
}
