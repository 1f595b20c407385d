//! Under the settings with which NCCL sums in one order, a row's result does not depend on its batch.

use ccl::{Communicator, DataType, Op};
use ccl_core::Collective::{AllReduce, Reduce, ReduceScatter};

use crate::support::batches::{
    FLOATS, REDUCTIONS, SGLANG, VLLM, Variables, assert_invariant, choose, results_on_host,
};
use crate::support::host::{placed, threads_with};

fn run<R: Send>(
    hosts: &str,
    variables: Variables,
    body: impl Fn(&Communicator) -> R + Sync,
) -> Vec<R> {
    let configure = |rank, settings: &mut _| {
        placed(hosts, None)(rank, settings);
        choose(variables, settings);
    };
    threads_with(hosts.len(), configure, body)
}

#[test]
fn vllms_settings_give_one_result_for_every_float_type_and_placement() {
    run("0000", VLLM, |comm| assert_invariant(comm, &REDUCTIONS, &FLOATS));
    for hosts in ["0011", "010201", "01234"] {
        run(hosts, VLLM, |comm| assert_invariant(comm, &REDUCTIONS, &[DataType::F32]));
    }
}

#[test]
fn any_way_to_leave_only_the_tree_gives_one_result() {
    run("00000", SGLANG, |comm| assert_invariant(comm, &REDUCTIONS, &[DataType::F32]));
    let others: [Variables; 2] = [&[("NCCL_ALGO", "Tree")], &[("NCCL_ALGO", "^Ring")]];
    for variables in others {
        run("001122", variables, |comm| assert_invariant(comm, &[AllReduce], &[DataType::BF16]));
    }
}

#[test]
fn one_channel_on_any_rank_gives_a_reduce_and_a_reduce_scatter_one_result() {
    let hosts = "001122";
    let configure = |rank, settings: &mut ccl::Settings| {
        placed(hosts, None)(rank, settings);
        settings.max_ctas = (rank == 1).then_some(1);
    };
    threads_with(hosts.len(), configure, |comm| {
        assert_invariant(comm, &[Reduce, ReduceScatter], &[DataType::F32]);
    });
}

#[test]
fn a_ring_gives_one_result_where_nccls_does() {
    let ring = &[("NCCL_ALGO", "Ring")];
    run("00", ring, |comm| assert_invariant(comm, &[AllReduce], &FLOATS));
    run("0000", ring, |comm| assert_invariant(comm, &[Reduce, ReduceScatter], &[DataType::F32]));
}

#[test]
fn children_keep_the_order() {
    run("00011", VLLM, |comm| {
        let split = comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap();
        assert_invariant(&split, &[AllReduce], &[DataType::BF16]);
        if comm.rank() != 1 {
            assert_invariant(
                &comm.shrink_excluding(&[1]).unwrap(),
                &[AllReduce],
                &[DataType::BF16],
            );
        }
    });
}

#[test]
fn ccl_algo_gives_the_two_trees_whose_orders_differ() {
    let sum = |comm: &_| results_on_host(comm, (AllReduce, DataType::F32, Op::Sum));
    assert!(run("0000", &[("CCL_ALGO", "tree")], sum).iter().all(|results| *results > 1));
}
