//! `ccl doctor` on a cluster with a fault.

use crate::support::{Exit, Hosts, Process};

/// Runs a rank on each of the hosts, and gives how rank 0 ended.
fn doctor(hosts: &Hosts, count: usize) -> Exit {
    let start = |rank: usize| {
        let mut command = hosts.command(rank, env!("CARGO_BIN_EXE_ccl"));
        command.arg("doctor").env_remove("NCCL_SOCKET_IFNAME");
        command.env("CCL_RANK", rank.to_string()).env("CCL_WORLD_SIZE", count.to_string());
        command.env("CCL_ROOT", format!("{}:7000", Hosts::address(0)));
        Process::start(
            command.env("NCCL_HOSTID", format!("node{rank}")).env("CCL_PEER_TIMEOUT", "10"),
        )
    };
    let mut ranks: Vec<_> = (0..count).map(start).collect();
    ranks[0].wait()
}

#[test]
#[ignore = "needs root"]
fn a_slow_pair_is_named() {
    let hosts = Hosts::new(3);
    hosts.shell(
        1,
        &format!(
            "tc qdisc add dev eth0 root handle 1: htb
        tc class add dev eth0 parent 1: classid 1:1 htb rate 40mbit
        tc filter add dev eth0 parent 1: u32 match ip dst {} flowid 1:1",
            Hosts::address(2)
        ),
    );
    let report = doctor(&hosts, 3).success();
    assert!(report.contains("node1 (rank 1) and node2 (rank 2) are slow"), "{report}");
}

#[test]
#[ignore = "needs root"]
fn an_unreachable_pair_is_named() {
    let hosts = Hosts::new(4);
    for (from, to) in [(1, 3), (3, 1)] {
        hosts.shell(from, &format!("ip route add unreachable {}", Hosts::address(to)));
    }
    let exit = doctor(&hosts, 4);
    let failure = exit.stdout.lines().find(|line| line.starts_with("failure "));
    assert!(failure.is_some_and(|it| it.contains("rank 1") && it.contains("rank 3")), "{exit}");
    assert_eq!(exit.status.code(), Some(1));
}
