//! What Soft-RoCE cannot show, on a stand-in for libibverbs. Each test has a process of its own.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use ccl::transports::LinkId;
use ccl::{Communicator, ErrorKind, Settings};
use libloading::os::unix::Library;
use log::Level;
use nix::poll::{PollFd, PollFlags, poll};

use super::rig::{End, Logged, Memory, until};
use crate::support::Ranks;
use crate::{compile, on_hosts};

/// `ibv_event_type`.
const DEVICE_FATAL: c_int = 8;
const PORT_ACTIVE: c_int = 9;
const PORT_ERROR: c_int = 10;

fn preloaded(ranks: Ranks) -> Ranks {
    ranks.env("LD_PRELOAD", compile("tests/plugins/verbs/stand_in.c", &[], "stand-in.so"))
}

/// # Safety
///
/// `F` is the type of the stand-in's function `name`.
unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise.
    unsafe { *Library::this().get(name.as_bytes()).unwrap() }
}

/// The stand-in's lines that start with `start`.
fn recorded(start: &str) -> Vec<String> {
    // SAFETY: that is its type, and it gives a C string.
    let text = unsafe {
        CStr::from_ptr(function::<extern "C" fn() -> *const c_char>("stand_in_record")())
    };
    text.to_str().unwrap().lines().filter(|it| it.starts_with(start)).map(String::from).collect()
}

fn time_out(count: c_int) {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn(c_int)>("stand_in_time_out")(count) }
}

fn raise_on_roce0(event: c_int) {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn(c_int, c_int)>("stand_in_raise")(0, event) }
}

/// Two ranks on these devices, with the environment's settings.
fn ends(devices: [&str; 2]) -> [End; 2] {
    [0, 1].map(|rank| {
        let mut settings = Settings::from_env().unwrap();
        settings.ib_hca = Some(devices[rank].into());
        End::new(rank, 2, &settings, Memory::Unregistered)
    })
}

/// Opens a link, and sends on it at each end as soon as that is allowed.
fn link([one, other]: &mut [End; 2]) -> ccl::Result<LinkId> {
    let link = one.transport.connect(1, 0, &other.transport.address())?;
    assert_eq!(other.transport.connect(0, 0, &one.transport.address())?, link);
    let mut has_sent = [false; 2];
    until([one, other], |ends| {
        for (end, has_sent) in ends.iter_mut().zip(&mut has_sent).filter(|(_, it)| !**it) {
            match end.transport.reserve(link, 0) {
                Ok(_) => *has_sent = end.send(link, 0),
                Err(error) => return Some(Err(error)),
            }
        }
        (has_sent == [true; 2]).then_some(Ok(link))
    })
}

/// Whether a rank that went to sleep on `descriptor` is woken.
fn wakes(descriptor: Option<i32>) -> bool {
    // SAFETY: the transport outlives the call.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor.unwrap()) };
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], 20_000_u16) == Ok(1)
}

#[test]
fn a_neighbour_that_resolves_late_is_tried_again() {
    for devices in [["roce0", "roce1"], ["ib0", "ib0"]] {
        preloaded(Ranks::new(1)).run(|_| {
            time_out(3);
            link(&mut ends(devices)).unwrap();
            assert_eq!((recorded("timed out").len(), recorded("connect").len()), (3, 2));
        });
    }
}

#[test]
fn a_rank_that_sleeps_is_woken_for_its_retry() {
    preloaded(Ranks::new(1)).run(|_| {
        let [mut one, mut other] = ends(["roce0", "roce1"]);
        time_out(1);
        one.transport.connect(1, 0, &other.transport.address()).unwrap();
        other.transport.connect(0, 0, &one.transport.address()).unwrap();
        until([&mut one, &mut other], |_| recorded("timed out").pop());
        loop {
            let descriptor = other.transport.arm().unwrap();
            if !recorded("connect").is_empty() {
                break;
            }
            assert!(wakes(descriptor));
        }
    });
}

#[test]
fn a_neighbour_that_never_resolves_is_named() {
    preloaded(Ranks::new(1)).env("CCL_PEER_TIMEOUT", "0.2").run(|_| {
        time_out(c_int::MAX);
        let error = link(&mut ends(["roce0", "roce1"])).unwrap_err();
        let expected = "to 192.0.2.1) failed: the peer's address did not resolve in 4 attempts";
        assert!(error.problem().contains(expected) && error.peer() == Some(0), "{error}");
    });
}

#[test]
fn both_ends_connect_with_the_ece_options_that_one_has_accepted() {
    for (switch, expected) in [("1", [1, 1]), ("0", [7, 5])] {
        preloaded(Ranks::new(1)).env("NCCL_IB_ECE_ENABLE", switch).run(|_| {
            link(&mut ends(["roce0", "roce1"])).unwrap();
            for (device, options) in ["connect roce0", "connect roce1"].into_iter().zip(expected) {
                assert!(
                    recorded(device)[0].ends_with(&format!("ece={options}")),
                    "{:?}",
                    recorded("")
                );
            }
        });
    }
}

#[test]
fn settings_reach_the_queue_pairs_and_the_memory() {
    let usual = ["sl=0 tc=0", "timeout=20 retries=7", "register relaxed"];
    let site = "CCL_TRAFFIC_CLASS=35 NCCL_IB_TIMEOUT=50 NCCL_IB_RETRY_CNT=10 NCCL_IB_PCI_RELAXED_ORDERING=0";
    for (variables, expected) in [
        ("", usual),
        (site, ["sl=3 tc=35", "timeout=0 retries=7", "register strict"]),
        ("CCL_TRAFFIC_CLASS=35 NCCL_IB_SL=1", ["sl=1 tc=35", usual[1], usual[2]]),
    ] {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.fold(preloaded(Ranks::new(1)), |ranks, (name, value)| ranks.env(name, value)).run(
            |_| {
                link(&mut ends(["roce0", "roce0"])).unwrap();
                for (start, text) in ["connect", "timeout", "register"].into_iter().zip(expected) {
                    let lines = recorded(start);
                    assert!(
                        lines.len() == 2 && lines.iter().all(|it| it.contains(text)),
                        "{lines:?}"
                    );
                }
            },
        );
    }
}

#[test]
fn an_xdr_port_has_its_extended_speed() {
    preloaded(Ranks::new(1)).run(|_| {
        let gigabits = |device| {
            let [one, other] = ends([device; 2]);
            one.transport.reach(&other.transport.address()).unwrap().bytes_per_us / 125
        };
        assert_eq!(["roce0", "ib0"].map(gigabits), [100, 800]);
    });
}

#[test]
fn another_infiniband_subnet_is_reached_by_its_flid() {
    preloaded(Ranks::new(1)).run(|_| {
        link(&mut ends(["ib0", "ib0"])).unwrap();
        assert!(recorded("connect ib0")[0].contains("lid=0xc global=0"));
        link(&mut ends(["ib0", "ib1"])).unwrap();
        assert!(recorded("connect ib0")[2].contains("lid=0xc003 global=1 gid=1"));
        assert!(recorded("connect ib1")[0].contains("lid=0xc002 global=1 gid=1"));
    });
}

#[test]
fn a_subnet_that_cannot_be_reached_causes_one_warning() {
    let ranks =
        on_hosts(&[0, 1]).rank_env(0, "NCCL_IB_HCA", "ib0").rank_env(1, "NCCL_IB_HCA", "ib2");
    let body = |rank: usize| {
        for _ in 0..2 {
            assert_eq!(Communicator::from_env().unwrap().transport_to(1 - rank), Some("tcp"));
        }
    };
    preloaded(ranks).supervise(body, |job| {
        job.expect_success();
        let stderr = job[0].stderr();
        let is_explained =
            stderr.contains("rank 1 over TCP") && stderr.contains("InfiniBand subnet");
        assert!(is_explained && stderr.lines().count() == 1, "{job}");
    });
}

#[test]
fn a_port_that_goes_down_is_named_at_once_and_a_failed_device_ends_its_links() {
    preloaded(Ranks::new(1)).run(|_| {
        let (log, mut ends) = (Logged::install(), ends(["roce0", "roce1"]));
        let link = link(&mut ends).unwrap();
        let end = &mut ends[0];
        for (event, text) in [(PORT_ERROR, "roce0:1 has gone down"), (PORT_ACTIVE, "is up again")] {
            // Whatever the handshake has left is taken first.
            std::thread::sleep(Duration::from_millis(10));
            let descriptor = end.transport.arm().unwrap();
            raise_on_roce0(event);
            assert!(wakes(descriptor));
            let warning = until([&mut *end], |_| log.take(Level::Warn).pop());
            assert!(warning.contains(text), "{warning}");
            assert!(end.transport.reserve(link, 0).is_ok());
        }
        raise_on_roce0(DEVICE_FATAL);
        let error = until([end], |[end]| end.transport.reserve(link, 0).err());
        assert!(
            error.kind() == ErrorKind::PeerLost && error.problem().contains("roce0 has failed")
        );
        assert_eq!(recorded("ack").len(), 3);
    });
}
