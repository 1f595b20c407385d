//! Each pair of a host's ranks gets the best path that works.

use ccl::DataType;
use ccl::raw::{Call, Collective, Counts};
use ccl_core::schedule::Operand;
use ccl_core::transport::LinkClass;

use super::machine::{Machine, assert_paths, exercise};
use crate::driver;
use crate::fixture::Rank;

fn class(rank: &Rank) -> LinkClass {
    rank.comm.planner().topology().within().class
}

fn p2p_if(has_access: bool) -> &'static str {
    if has_access { "p2p" } else { "shm" }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn an_nvswitch_host_uses_nvlink_and_each_rank_probes_once() {
    Machine::new(8).with_sysfs().env("EMULATED_NVLINK", "switch").run(&[], |parent| {
        let rank = parent.with(|_| {});
        assert_paths(&rank, |_, _| "p2p");
        assert_eq!((class(&rank), driver::emulated_nvml_lookups()), (LinkClass::NvLink, 1));
        exercise(&rank);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn pcie_cards_use_peer_access_as_far_as_the_level_says() {
    Machine::new(8).with_sysfs().run(&[], |rank| {
        assert_paths(&rank, |a, b| p2p_if(a / 2 == b / 2));
        exercise(&rank);
        for (level, group) in [("LOC", 1), ("NVL", 1), ("pix", 2), ("PHB", 4), ("4", 8)] {
            let rank = rank.with(|settings| {
                settings.transport_variables.insert("NCCL_P2P_LEVEL".into(), level.into());
            });
            assert_paths(&rank, |a, b| p2p_if(a / group == b / group));
            assert_eq!(class(&rank) == LinkClass::Pcie, group == 8);
            rank.barrier();
        }
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn bridged_pairs_use_nvlink_wherever_they_are() {
    let machine = Machine::new(4).with_sysfs().env("EMULATED_NVLINK", "0-2,1-3");
    machine.env("NCCL_P2P_LEVEL", "NVL").run(&[], |rank| {
        assert_paths(&rank, |a, b| p2p_if(b - a == 2));
        exercise(&rank);
        let pair =
            Rank::of(rank.comm.child().split(Some(rank.rank as u32 % 2), 0).unwrap().unwrap());
        assert_eq!(class(&pair), LinkClass::NvLink);
        exercise(&pair);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn only_the_pairs_whose_peer_access_fails_go_through_host_memory() {
    let machine = Machine::new(4).env("EMULATED_NVLINK", "switch");
    let machine = machine.env("EMULATED_NO_ACCESS", "0-3").env("EMULATED_LOST_WRITES", "1-2");
    machine.run(&["ranks 0 and 3, one of 2 such pairs"], |parent| {
        let rank = parent.with(|_| {});
        assert_paths(&rank, |a, b| p2p_if(a + b != 3));
        exercise(&rank);
        // A large call goes round a ring that avoids both pairs.
        let large = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(64 << 20));
        let planner = rank.comm.planner();
        let algorithm = planner.plan(&large).algorithm;
        let schedule = algorithm.schedule(large.collective, 0, planner.topology(), rank.rank).unwrap();
        for step in schedule.lanes.iter().flat_map(|lane| lane.steps()) {
            let is_slow = |it: &Operand| matches!(it, Operand::Link { peer, .. } if *peer as usize + rank.rank == 3);
            assert!(!step.destinations.iter().any(is_slow), "{algorithm}: {step}");
        }
        crate::streams::mix_graphs_and_calls(&rank, driver::Kind::Plain);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn without_host_memory_a_pair_that_lacks_peer_access_uses_the_network() {
    let machine = Machine::new(3).with_sysfs().env("EMULATED_LOST_WRITES", "0-1");
    machine.env("NCCL_SHM_DISABLE", "1").run(&["slower path through the network"], |rank| {
        assert_paths(&rank, |a, b| if (a, b) == (0, 2) { "p2p" } else { "tcp" });
        exercise(&rank);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn ranks_that_see_one_gpu_each_use_nvlink_if_they_can_map_their_peers() {
    let machine = || Machine::new(3).env("EMULATED_NVLINK", "switch").with_one_visible_gpu();
    machine().run(&[], |rank| {
        assert_paths(&rank, |_, _| "p2p");
        assert_eq!(class(&rank), LinkClass::NvLink);
        exercise(&rank);
    });
    machine().env("EMULATED_NO_ACCESS", "all").run(&["--gpu-bind=none"], |rank| {
        assert_paths(&rank, |_, _| "shm");
        exercise(&rank);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_failed_probe_is_made_up_for_or_named() {
    let expect = |machine: Machine, warnings, expected| {
        machine.run(warnings, |rank| {
            assert_paths(&rank, |_, _| "p2p");
            assert_eq!(class(&rank), expected);
        });
    };
    let broken = || Machine::new(3).with_sysfs().env("EMULATED_NVML", "0");
    let nvlink = || broken().env("EMULATED_NVLINK", "switch");
    // CUDA, sysfs and the other end of a link can each stand in for NVML.
    expect(nvlink(), &[], LinkClass::NvLink);
    expect(broken().with_one_visible_gpu().with_nvswitch_in_sysfs(), &[], LinkClass::NvLink);
    let mostly_working = nvlink().env_by_rank("EMULATED_NVML", |rank| rank);
    expect(mostly_working.with_one_visible_gpu(), &[], LinkClass::NvLink);
    expect(nvlink().with_one_visible_gpu(), &["NVML cannot start: error 9"], LinkClass::Pcie);
    expect(Machine::new(3), &["sysfs does not show"], LinkClass::Pcie);
}

#[test]
#[ignore = "needs the emulated GPU"]
fn a_level_that_nccl_passes_over_gives_one_warning() {
    let machine = Machine::new(3).with_sysfs().env("NCCL_P2P_LEVEL", "NVLINK");
    machine.run(&["NCCL_P2P_LEVEL is \"NVLINK\", which is ignored"], |parent| {
        assert_paths(&parent.with(|_| {}), |_, b| p2p_if(b == 1));
    });
}
