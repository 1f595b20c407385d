//! The verbs transport. `cargo xtask test verbs` runs the ignored tests in a guest whose NICs are
//! `rxe0` (192.0.2.10) and `rxe1` (192.0.2.11).

mod costs;
mod direct;
mod rig;
mod stand_in;

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use ccl::transports::{Borrow, Catalog, Identity, Region};
use ccl::{Communicator, ErrorKind, Op, Settings};
use memmap2::MmapMut;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Uid, setuid};

use crate::support::{Process, Ranks};
use crate::{
    check_collectives, check_conformance, check_death, check_placement, on_hosts, refusal,
};

/// For the longest tests, as the guest is emulated on a machine that may be busy.
const DEADLINE: Duration = Duration::from_secs(600);

/// Call it in a rank, as it also gives up root, who may lock any amount.
fn limit_locked_memory(bytes: u64) {
    setrlimit(Resource::RLIMIT_MEMLOCK, bytes, u64::MAX).unwrap();
    // Open devices refuse a process that has called `setuid` since.
    if Uid::current().is_root() {
        setuid(Uid::from_raw(65534)).unwrap();
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn it_conforms() {
    Ranks::new(1).deadline(DEADLINE).run(|_| check_conformance("ib"));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn it_conforms_as_a_plugin_that_pins_messages() {
    let ranks = Ranks::new(1).deadline(DEADLINE).env("CCL_PLUGINS", rig::plugin());
    ranks.env("CCL_IB_PIN_BYTES", "131072").run(|_| check_conformance("ib"));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn all_collectives_are_right_over_verbs_alone() {
    Ranks::new(3).env("CCL_TRANSPORT", "ib").run(|_| check_collectives(|_| "ib"));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn all_collectives_are_right_on_uneven_hosts() {
    let placement = [0, 0, 0, 1, 2, 2];
    let ranks = on_hosts(&placement).deadline(DEADLINE).rank_env(3, "NCCL_IB_HCA", "=rxe1:1");
    ranks.env("NCCL_IB_GID_INDEX", "1").run(|rank| check_placement(&placement, rank, "ib"));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn all_collectives_are_right_on_two_hosts_through_the_packaged_plugin() {
    let (prefix, placement) = (tempfile::tempdir().unwrap(), [0, 0, 1, 1]);
    let (built, program) = (env::current_exe().unwrap(), prefix.path().join("bin/program"));
    if !Ranks::is_rank() {
        let plugin = rig::plugin();
        for (from, to) in [(&built, &program), (&plugin, &prefix.path().join("lib/libccl-ib.so"))] {
            fs::create_dir(to.parent().unwrap()).unwrap();
            fs::copy(from, to).unwrap();
        }
    }
    // The wrapper runs the copy instead of the program that it is given.
    let instead = [Path::new("sh"), "-c".as_ref(), r#"shift; exec "$0" "$@""#.as_ref(), &program];
    let ranks = on_hosts(&placement).deadline(DEADLINE);
    (0..4).fold(ranks, |ranks, rank| ranks.wrap(rank, instead)).run(|rank| {
        check_placement(&placement, rank, "ib");
        assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("lib/libccl-ib.so"));
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_killed_rank_is_named() {
    check_death(on_hosts(&[0, 1, 2]), "ib");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_cut_cable_is_an_error_that_names_the_ports() {
    let cable = |state| Process::run(Command::new("ip").args(["link", "set", "port1"]).args(state));
    let ranks =
        on_hosts(&[0, 1]).rank_env(0, "NCCL_IB_HCA", "rxe0").rank_env(1, "NCCL_IB_HCA", "rxe1");
    let body = |_| {
        let comm = Communicator::from_env().unwrap();
        comm.barrier().unwrap();
        println!("under way");
        let error = std::iter::repeat_with(|| comm.barrier()).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(
            ["192.0.2.10", "192.0.2.11"].iter().all(|ip| error.problem().contains(ip)),
            "{error}"
        );
    };
    // With 7 retries, Soft-RoCE never gives up.
    ranks.env("NCCL_IB_RETRY_CNT", "6").env("NCCL_IB_TIMEOUT", "16").supervise(body, |job| {
        (0..2).for_each(|rank| job[rank].wait_for("under way"));
        cable(&["nomaster"][..]).success();
        let exits = job.wait();
        cable(&["master", "switch"]).success();
        exits.into_iter().for_each(|exit| drop(exit.success()));
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_port_that_goes_down_is_named() {
    let nic =
        |state| Process::run(Command::new("ip").args(["link", "set", "nic1", state])).success();
    on_hosts(&[0]).run(|_| {
        let (log, mut settings) = (rig::Logged::install(), Settings::default());
        settings.ib_hca = Some("rxe1".into());
        let mut end = rig::End::new(0, 2, &settings, rig::Memory::Unregistered);
        for (state, expected) in [("down", "rxe1:1 has gone down"), ("up", "rxe1:1 is up again")] {
            nic(state);
            let warning = rig::until([&mut end], |_| log.take(log::Level::Warn).pop());
            assert!(warning.contains(expected), "{warning}");
        }
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_gid_filters_choose_the_port_and_the_address() {
    let ranks =
        on_hosts(&[0, 1]).env("NCCL_IB_PCI_RELAXED_ORDERING", "0").env("NCCL_CROSS_NIC", "0");
    ranks.env("NCCL_IB_ADDR_RANGE", "192.0.2.11/32").env("NCCL_IB_TIMEOUT", "50").run(|rank| {
        let (log, comm) = (rig::Logged::install(), Communicator::from_env().unwrap());
        comm.barrier().unwrap();
        assert_eq!(comm.transport_to(1 - rank), Some("ib"));
        let mut ports = log.take(log::Level::Info);
        ports.retain(|line| line.contains("has port"));
        assert!(
            matches!(&ports[..], [it] if it.contains("rxe1:1 with GID 1 (192.0.2.11")),
            "{ports:?}"
        );
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn memory_that_comes_back_at_the_same_address_is_registered_anew() {
    on_hosts(&[0, 1]).env("CCL_IB_PIN_BYTES", "131072").run(|rank| {
        let (comm, mut addresses) = (Communicator::from_env().unwrap(), Vec::new());
        for round in 1..=4 {
            let mut memory = MmapMut::map_anon(1 << 20).unwrap();
            addresses.push(memory.as_ptr());
            if rank == 0 {
                memory.fill(round);
                comm.send(&memory, 1).unwrap();
            } else {
                comm.receive(&mut memory, 0).unwrap();
                assert!(*memory == [round; 1 << 20]);
            }
        }
        assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address came back");
    });
}

/// Host memory stands in for a GPU's, so this shows the logic and nothing of GPUDirect.
#[test]
#[ignore = "needs Soft-RoCE"]
fn memory_registered_as_a_device_is_filled_by_the_nic() {
    const LEN: usize = 100;
    let catalog = Catalog::load(&Settings::default()).unwrap();
    let open = |rank| catalog.open("ib", &Identity::new(rank, 2, [0; 16], [1; 16])).unwrap();
    let (mut source, mut target, mut sender, mut receiver) = ([7; LEN], [0; LEN], open(0), open(1));
    let out = sender.connect(1, 0, &receiver.address()).unwrap();
    let back = receiver.connect(0, 0, &sender.address()).unwrap();
    let (from, to) = (source.as_mut_ptr(), std::ptr::NonNull::from(&mut target[..]));
    // SAFETY: both arrays outlast their registrations and messages, and are used through pointers.
    unsafe {
        let _target =
            receiver.register(Region::device(to.as_ptr().cast(), LEN, None)).unwrap().unwrap();
        let registration = sender.register(Region::device(from, LEN, None)).unwrap().unwrap();
        assert_eq!(sender.borrows(out, from, LEN), Borrow::UntilFlushed);
        for (is_lent, expected) in [(true, 7), (false, 9)] {
            let mut is_sent = false;
            let arrival = loop {
                if !is_sent && let Some(slot) = sender.reserve(out, LEN).unwrap() {
                    slot.write_bytes(9, LEN);
                    let data = if is_lent { from } else { slot.as_ptr() };
                    sender.send(out, Default::default(), data, LEN).unwrap();
                    is_sent = true;
                }
                sender.progress().and(receiver.progress()).unwrap();
                if let Some(arrival) = receiver.receive(back, Some(to)).unwrap() {
                    break arrival;
                }
            };
            assert_eq!(
                (arrival.data, to.as_ref()),
                (to.as_ptr().cast_const().cast(), &[expected; LEN][..])
            );
            receiver.release(back).unwrap();
        }
        drop(registration);
        assert_eq!(sender.borrows(out, from, LEN), Borrow::No);
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_missing_device_or_gid_lists_those_that_exist() {
    let insists = ("CCL_TRANSPORT", "shm,ib");
    refusal(&[insists, ("NCCL_IB_HCA", "mlx5")], &["NCCL_IB_HCA=mlx5", "rxe0:1, rxe1:1"]);
    let gid = ("NCCL_IB_GID_INDEX", "9");
    refusal(&[insists, gid], &["NCCL_IB_GID_INDEX=9", "1 (192.0.2.10, RoCE v2)"]);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_low_limit_on_locked_memory_is_named_with_a_value_that_works() {
    let attempt = |kibibytes: u64| {
        limit_locked_memory(kibibytes << 10);
        let mut settings = Settings::default();
        settings.transports = Some(vec!["ib".into()]);
        let sum =
            |builder: ccl::Builder| builder.build()?.all_reduce(&mut vec![1u8; 1 << 20], Op::Sum);
        let ranks = ccl::Builder::local_with(2, settings).unwrap().into_iter();
        let ranks: Vec<_> = ranks.map(|builder| std::thread::spawn(move || sum(builder))).collect();
        let results: Vec<_> = ranks.into_iter().map(|rank| rank.join().unwrap()).collect();
        results.into_iter().collect::<ccl::Result<()>>()
    };
    Ranks::new(1).run(|_| {
        let error = attempt(64).unwrap_err();
        assert!(error.problem().contains("locked memory is limited to 64 KiB"), "{error}");
        let needed = error.remedy().split_once("`ulimit -l ").unwrap().1.split_once('`').unwrap().0;
        attempt(needed.parse().unwrap()).unwrap();
    });
}

#[test]
fn verbs_that_find_no_port_give_way_unless_nothing_follows() {
    let every_device: String = ('a'..='z').flat_map(|initial| [initial, ',']).collect();
    let nothing = ("NCCL_IB_HCA", &*format!("^{every_device}"));
    refusal(&[nothing, ("CCL_TRANSPORT", "shm,ib")], &["no usable port"]);
    on_hosts(&[0, 1]).env(nothing.0, nothing.1).env("CCL_TRANSPORT", "shm,ib,tcp").run(|rank| {
        assert_eq!(Communicator::from_env().unwrap().transport_to(1 - rank), Some("tcp"));
    });
}

#[test]
fn a_device_that_is_missing_is_an_error_only_in_the_config_file() {
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "ib_hca = 'absent'").unwrap();
    refusal(&[("CCL_CONFIG", config.path().to_str().unwrap())], &["NCCL_IB_HCA=absent"]);
    let body = |_| (0..2).for_each(|_| drop(Communicator::from_env().unwrap()));
    on_hosts(&[0, 1]).env("NCCL_IB_HCA", "absent").supervise(body, |job| {
        job.expect_success();
        let warning = "over TCP, and is going on without `ib`: NCCL_IB_HCA=absent names no usable";
        assert_eq!(job.to_string().matches(warning).count(), 2, "{job}");
    });
}
