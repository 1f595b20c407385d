//! What `ccl plan` and `ccl simulate` describe is what a GPU runs.

use ccl::planning::{self, Plan, Protocol, Topology};
use ccl::raw::{Call, Collective, Counts};
use ccl::{DataType, ErrorKind, Op, Settings};

use crate::driver::{self, Kind};
use crate::fixture::{Batch, GpuJob, Rank, sized};
use crate::support::reference::{Case, KINDS};

fn kernel(plan: Plan) -> &'static str {
    match (plan.is_fused, plan.protocol == Protocol::Ll) {
        (true, true) => "ccl_ll",
        (true, false) => "ccl_simple",
        (false, true) => "ccl_interpreter_ll",
        (false, false) => "ccl_interpreter",
    }
}

fn compare(rank: Rank) {
    let own = rank.comm.planner();
    let topology = Topology::clone(own.topology());
    let model = planning::gpu_planner(topology, &Settings::from_env().unwrap());
    for &collective in Collective::ALL {
        for count in (0..32).flat_map(|power| [1 << power, (3 << power) + 1]) {
            let call = Call::new(collective, DataType::BF16, Counts::Even(count)).with_op(Op::Avg);
            assert_eq!(model.candidates(&call), own.candidates(&call), "{call:?}");
            assert_eq!(model.plan(&call), own.plan(&call), "{call:?}");
        }
    }

    // Only the emulated GPU says what was launched.
    let kinds = KINDS.into_iter().filter(|kind| kind.0 != Collective::Send).take(sized(0, 13));
    for ((collective, uneven), seed) in kinds.zip(0..) {
        for bytes in [256, 96 << 10] {
            let case = Case { collective, uneven, ..rank.all_reduce(seed, bytes) };
            let batch = Batch::new(&[case], rank.rank, Kind::Plain);
            batch.run(&rank);
            let call = &batch.groups()[0][0].0;
            let (plan, launch) = (model.plan(call), driver::emulated_launches().unwrap().pop());
            assert_eq!(launch, Some((kernel(plan).into(), plan.blocks.into())), "{call:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_large_call_waits_for_its_peers_with_one_block() {
    GpuJob::new(2).on_one_gpu().run(|rank| {
        let large = rank.all_reduce(1, 8 << 20);
        let alone = [Case { collective: Collective::Broadcast, ..large.clone() }];
        let halves = [0, 1].map(|seed| Case { seed, count: large.count / 2, ..large.clone() });
        for (cases, kernel) in [(&alone[..], "ccl_simple"), (&halves, "ccl_group")] {
            let batch = Batch::new(cases, rank.rank, Kind::Shareable);
            driver::emulated_launches();
            rank.run(&batch.groups().concat()).unwrap();
            batch.check();
            let expected = [("ccl_await_peers".into(), 1), (kernel.into(), 2)];
            assert!(driver::emulated_launches().is_none_or(|it| it == expected));
        }
        // The wait ends at a peer's other call too.
        let case = if rank.rank == 0 { large } else { rank.all_reduce(1, 256) };
        let batch = Batch::new(&[case], rank.rank, Kind::Plain);
        assert_eq!(rank.run(&batch.groups()[0]).unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_communicator_launches_the_plans_of_the_public_planner() {
    GpuJob::on_hosts(&[3]).on_one_gpu().run(compare);
    GpuJob::on_hosts(&[2, 2]).over_plugin("").run(compare);
    GpuJob::on_hosts(&[1, 1]).env("NCCL_PROTO", "Simple").env("CCL_ALGO", "^one-shot").run(compare);
}
