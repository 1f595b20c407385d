//! NVLink between hosts.

use ccl::ErrorKind;
use ccl_core::transport::LinkClass;

use super::machine::{Machine, assert_paths, exercise};
use crate::driver::Kind;
use crate::fixture::Batch;

/// Hosts of two ranks each, in one clique.
fn rack(hosts: usize) -> Machine {
    let machine = Machine::new(2 * hosts).env("EMULATED_GPUS", "2").env("EMULATED_CLIQUE", "1");
    let machine = machine.env("EMULATED_NVLINK", "switch").env_by_rank("NCCL_HOSTID", |it| it / 2);
    machine.env_by_rank("EMULATED_HOST", |rank| rank / 2)
}

fn by_host(a: usize, b: usize) -> &'static str {
    if a / 2 == b / 2 { "p2p" } else { "tcp" }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_clique_is_one_p2p_domain() {
    rack(2).run(&[], |rank| {
        assert_paths(&rank, |_, _| "p2p");
        let topology = rank.comm.planner().topology();
        assert_eq!((topology.hosts(), topology.within().class), (1, LinkClass::NvLink));
        exercise(&rank);
        rank.sweep(1, 13, 512 << 10, Kind::Shareable);
        let disabled = rank.with(|settings| {
            settings.transport_variables.insert("NCCL_MNNVL_ENABLE".into(), "0".into());
        });
        assert_paths(&disabled, by_host);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn the_network_joins_cliques() {
    rack(3).env_by_rank("EMULATED_CLIQUE", |rank| 1 + rank / 2 % 2).run(&[], |rank| {
        assert_paths(&rank, |a, b| if a / 2 % 2 == b / 2 % 2 { "p2p" } else { "tcp" });
        exercise(&rank);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_fabric_that_does_not_work_gives_one_warning_or_the_error_asked_for() {
    let without_channel = || rack(2).env_by_rank("EMULATED_IMEX", |rank| usize::from(rank < 2));
    without_channel().run(&["(on rank 2: cannot allocate"], |rank| {
        assert_paths(&rank.with(|_| {}), by_host);
        exercise(&rank);
    });
    let lossy = rack(2).env("EMULATED_LOST_WRITES", "all").env("EMULATED_GPUS", "1");
    lossy.run(&["do not arrive), so they use the slower network"], |it| assert_paths(&it, by_host));
    let unprobed = rack(2).env("EMULATED_NVML", "0");
    unprobed.run(&["the NVLink fabric of rank 0 is unknown"], |it| assert_paths(&it, by_host));
    let required = without_channel().env("NCCL_MNNVL_ENABLE", "1");
    required.expect_refusal(&["NCCL_MNNVL_ENABLE is 1", "nvidia-imex"]);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_host_that_leaves_the_clique_ends_the_calls_that_need_it() {
    rack(2).run(&[], |rank| {
        rank.barrier();
        if rank.rank < 2 {
            let batch = Batch::new(&[rank.all_reduce(1, 256)], rank.rank, Kind::Plain);
            assert_eq!(rank.run(&batch.groups()[0]).unwrap_err().kind(), ErrorKind::PeerLost);
        }
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_clique_takes_puts_and_suspends() {
    rack(2).run(&[], |rank| {
        crate::one_sided::exchange(&rank, Kind::Shareable, &[(5000, 0, 4)]);
        crate::suspension::suspend_and_resume(&rank, true);
    });
}
