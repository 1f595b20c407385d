//! Resets, short outages and the loss of an interface fail nothing.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use ccl::{Communicator, Op};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::support::{DEADLINE, Hosts, Job, Ranks};
use crate::{join_and_sum, sum};

/// By then a new communicator can tell a firewall from a death.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// Files by which the supervisor tells the ranks to go on.
struct Cues(TempDir);

impl Cues {
    const FOLDER: &str = "TEST_CUES";

    fn attach(ranks: Ranks) -> (Ranks, Option<Self>) {
        let cues = (!Ranks::is_rank()).then(|| Self(tempfile::tempdir().unwrap()));
        (cues.iter().fold(ranks, |ranks, cues| ranks.env(Self::FOLDER, cues.0.path())), cues)
    }

    fn give(&self, cue: &str) {
        fs::write(self.0.path().join(cue), "").unwrap();
    }

    fn is_given(cue: &str) -> bool {
        Path::new(&env::var(Self::FOLDER).unwrap()).join(cue).exists()
    }

    fn wait(cue: &str) {
        let start = Instant::now();
        while !Self::is_given(cue) {
            assert!(start.elapsed() < DEADLINE, "the cue {cue:?} never came");
            sleep(Duration::from_millis(10));
        }
    }
}

/// Runs `body` on each rank, and `supervisor` once all have printed "ready".
fn run(ranks: Ranks, size: usize, body: fn(usize), supervisor: impl FnOnce(&mut Job, &Cues)) {
    let (ranks, cues) = Cues::attach(ranks);
    ranks.supervise(body, |job| {
        (0..size).for_each(|rank| job[rank].wait_for("ready"));
        supervisor(job, cues.as_ref().unwrap());
        job.expect_success();
    });
}

/// Checks sums of many sizes, in place and not, until the cue "stop" and once more after it.
fn sum_until_stopped(rank: usize) {
    let comm = join_and_sum();
    println!("ready");
    let mut stops = [0_u8];
    while stops == [0] {
        stops = [Cues::is_given("stop").into()];
        comm.all_reduce(&mut stops, Op::Max).unwrap();
        for count in [1, 3000, 200_000] {
            sum(&comm, count).unwrap();
            let mut all = vec![0; comm.size() * count as usize];
            let mine = Vec::from_iter((0..count).map(|index| rank as u32 * count + index));
            comm.all_gather((&mine, &mut all)).unwrap();
            assert!(all.into_iter().eq(0..comm.size() as u32 * count));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn calls_go_on_while_all_connections_are_reset_again_and_again() {
    // A slow network always has data under way.
    let hosts = Hosts::new(3).slow("eth0", 200);
    run(hosts.ranks(&[0, 1, 1, 2]), 4, sum_until_stopped, |_, cues| {
        (0..60).for_each(|round| hosts.reset(round % 3, ""));
        cues.give("stop");
    });
}

#[test]
#[ignore = "needs root"]
fn calls_go_on_over_another_interface() {
    let hosts = Hosts::new(2).network("eth1", |host| format!("10.1.0.{}/24", host + 1));
    run(hosts.ranks(&[0, 1]), 2, sum_until_stopped, |_, cues| {
        hosts.cut("eth0", 1);
        cues.give("stop");
    });
}

/// A refusal from the address that both hosts have is not the peer's.
#[test]
#[ignore = "needs root"]
fn links_open_across_an_outage() {
    let hosts = Hosts::new(2);
    let bridge =
        "ip link add name docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0";
    (0..2).for_each(|host| _ = hosts.shell(host, bridge));
    let body = |rank| {
        let comm = join_and_sum();
        println!("ready");
        Cues::wait("send");
        let mut word = [rank as u8];
        if rank == 0 { comm.receive(&mut word, 1) } else { comm.send(&word, 0) }.unwrap();
        assert_eq!(word, [1]);
        sum(&comm, 1).unwrap();
    };
    run(hosts.ranks(&[0, 1]), 2, body, |_, cues| {
        hosts.shell(1, "ip link set dev eth0 down");
        hosts.reset(1, "");
        cues.give("send");
        sleep(Duration::from_secs(2));
        hosts.shell(1, "ip link set dev eth0 up");
    });
}

/// The late rank answers a hello that came over the interface that has since been lost. It has
/// nothing to send, so only the other end can notice.
#[test]
#[ignore = "needs root"]
fn a_link_opens_though_its_interface_is_lost_during_the_handshake() {
    let body = |rank| {
        let comm = join_and_sum();
        println!("ready");
        let mut word = [rank as u8];
        if rank == 0 {
            comm.send(&word, 1).unwrap();
        } else {
            Cues::wait("receive");
            comm.receive(&mut word, 0).unwrap();
        }
        assert_eq!(word, [0]);
        println!("passed");
        Cues::wait("end");
    };
    for lost in ["eth0", "eth1"] {
        let hosts = Hosts::new(2).network("eth1", |host| format!("10.1.0.{}/24", host + 1));
        run(hosts.ranks(&[0, 1]), 2, body, |job, cues| {
            sleep(SETTLING_TIME);
            hosts.cut(lost, 1);
            cues.give("receive");
            job[1].wait_for("passed");
            cues.give("end");
        });
    }
}

/// The kernel probes a full window ever more seldom, so few probes go unanswered.
#[test]
#[ignore = "needs root"]
fn a_send_to_a_late_rank_moves_to_another_interface() {
    let hosts = Hosts::new(2).network("eth1", |host| format!("10.1.0.{}/24", host + 1));
    let body = |rank| {
        let comm = join_and_sum();
        let pass = |len| {
            let mut data = vec![rank as u8 + 1; len];
            if rank == 0 { comm.send(&data, 1) } else { comm.receive(&mut data, 0) }.unwrap();
            assert!(data == vec![1; len]);
        };
        pass(1);
        println!("ready");
        if rank == 1 {
            Cues::wait("receive");
        }
        pass(32 << 20);
        println!("passed");
        Cues::wait("end");
    };
    let is_full = |network| {
        !hosts.shell(0, &format!("ss -Htno src {network} | sed -n /persist/p")).is_empty()
    };
    run(hosts.ranks(&[0, 1]).env("CCL_PEER_TIMEOUT", "4"), 2, body, |job, cues| {
        sleep(Duration::from_secs(4));
        let (lost, other) = match is_full("10.0.0.1") {
            true => ("eth0", "10.1.0.1"),
            false => ("eth1", "10.0.0.1"),
        };
        hosts.cut(lost, 1);
        while !is_full(other) {
            assert!(job[0].status().is_none() && !job[0].is_overdue(), "it never moved\n{job}");
            sleep(Duration::from_millis(100));
        }
        cues.give("receive");
        job[1].wait_for("passed");
        cues.give("end");
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_makes_no_call_sends_again_what_a_reset_has_lost() {
    let hosts = Hosts::new(2);
    let body = |rank| {
        let comm = Communicator::from_env().unwrap();
        let pass = |value: u64| {
            let mut data = [value * rank as u64; 700];
            if rank == 0 { comm.receive(&mut data, 1) } else { comm.send(&data, 0) }.unwrap();
            assert_eq!(data, [value; 700]);
        };
        pass(1);
        comm.barrier().unwrap();
        println!("ready");
        Cues::wait("send");
        pass(2);
        println!("passed");
        Cues::wait("end");
    };
    run(hosts.ranks(&[0, 1]), 2, body, |job, cues| {
        hosts.cut("eth0", 0);
        cues.give("send");
        job[1].wait_for("passed");
        hosts.reset(1, "");
        hosts.restore("eth0", 0);
        job[0].wait_for("passed");
        cues.give("end");
    });
}

/// Rank 1 gets rank 0's part, but its acknowledgements are lost. So the part comes again after rank
/// 1 has ended the call, on a connection with too small a window for it.
#[test]
#[ignore = "needs root"]
fn bytes_that_come_twice_do_not_wait_for_a_call_on_their_link() {
    let body = |rank| {
        let comm = Communicator::from_env().unwrap();
        let gather = || {
            let mut all = vec![0; 2 * 12_000];
            comm.all_gather((&[rank as u8; 12_000], &mut all)).unwrap();
            assert!(all.into_iter().eq([0, 1].into_iter().flat_map(|rank| [rank; 12_000])));
        };
        gather();
        println!("ready");
        Cues::wait("gather");
        gather();
        println!("gathered");
        Cues::wait("send");
        if rank == 1 { comm.receive(&mut [0_u8], 0) } else { comm.send(&[0_u8], 1) }.unwrap();
    };
    for is_in_another_call in [false, true] {
        let hosts = Hosts::new(2);
        run(hosts.ranks(&[0, 1]), 2, body, |job, cues| {
            hosts.drop_input(0);
            if is_in_another_call {
                cues.give("send");
            }
            cues.give("gather");
            job[1].wait_for("gathered");
            hosts.start_with_small_windows(1);
            (0..2).for_each(|host| hosts.reset(host, ""));
            hosts.admit(0);
            job[0].wait_for("gathered");
            cues.give("send");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_leaves_during_an_outage_has_not_died() {
    let hosts = Hosts::new(2);
    let body = |rank| {
        let comm = join_and_sum();
        println!("ready");
        if rank == 1 {
            Cues::wait("leave");
            drop(comm);
            println!("left");
            return Cues::wait("end");
        }
        let error = comm.barrier().unwrap_err();
        assert!(error.problem().contains("rank 1 exited or destroyed"), "{error}");
    };
    run(hosts.ranks(&[0, 1]), 2, body, |job, cues| {
        hosts.cut("eth0", 1);
        cues.give("leave");
        job[1].wait_for("left");
        (0..2).for_each(|host| hosts.reset(host, ""));
        hosts.restore("eth0", 1);
        job[0].wait();
        cues.give("end");
    });
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_resets_for_a_while_fails_nothing() {
    let hosts = Hosts::new(2);
    run(hosts.ranks(&[0, 0, 1]), 3, sum_until_stopped, |_, cues| {
        sleep(SETTLING_TIME);
        hosts.reject(1, true);
        sleep(Duration::from_secs(2));
        hosts.admit(1);
        cues.give("stop");
    });
}

/// Neither the kernel's errors nor a firewall's resets say anything about the other side.
#[test]
#[ignore = "needs root"]
fn only_one_side_of_a_cut_goes_on_though_all_connections_break() {
    for has_firewall in [false, true] {
        let hosts = Hosts::new(2);
        let body = |rank| {
            let comm = join_and_sum();
            println!("ready");
            while sum(&comm, 1).is_ok() {}
            assert_eq!(comm.shrink().ok().map(|comm| comm.size()), (rank < 2).then_some(2));
        };
        run(hosts.ranks(&[0, 0, 1, 1]).env("CCL_PEER_TIMEOUT", "2"), 4, body, |_, _| {
            match has_firewall {
                true => hosts.reject(1, true),
                false => _ = hosts.shell(1, "ip link set dev eth0 down"),
            }
            (0..2).for_each(|host| hosts.reset(host, ""));
        });
    }
}

/// It leaves heartbeats unread, so its host resets the connection as a firewall would.
#[test]
#[ignore = "needs root"]
fn a_rank_that_is_killed_while_frozen_is_known_to_be_dead() {
    let body = |_| {
        let comm = join_and_sum();
        println!("ready");
        let error = loop {
            if let Err(error) = sum(&comm, 1) {
                break error;
            }
        };
        assert!(error.problem().contains("rank 0 died: it was killed"), "{error}");
        assert_eq!(comm.shrink().unwrap().size(), 1);
    };
    Hosts::new(2).ranks(&[0, 1]).supervise(body, |job| {
        (0..2).for_each(|rank| job[rank].wait_for("ready"));
        sleep(SETTLING_TIME);
        job[0].signal(Signal::SIGSTOP);
        sleep(Duration::from_secs(2));
        job[0].signal(Signal::SIGKILL);
        job[1].wait().success();
    });
}
