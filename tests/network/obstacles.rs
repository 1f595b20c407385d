//! Firewalls, a small MTU and missing addresses are told apart, and a port range passes a firewall.

use std::process::Command;

use ccl::Communicator;

use crate::cluster::{BENCH, Cluster, expect_failure, expect_success};
use crate::support::{Hosts, Process};
use crate::{join_and_sum, sum};

const ROOT: &str = "CCL_ROOT=10.0.0.1:29400 CCL_PEER_TIMEOUT=2";

fn behind_firewall(ports: &str) -> Cluster {
    let hosts = Hosts::new(2);
    hosts.firewall(ports);
    Cluster::new(hosts)
}

/// Asserts that `ccl bench` fails with `parts`, and `ccl doctor` with the topic `topic`.
#[track_caller]
fn expect_diagnosis(cluster: &Cluster, variables: &str, topic: &str, parts: &[&str]) {
    let other_port = variables.replace("29400", "29401");
    let [bench, doctor] = std::thread::scope(|scope| {
        let run = |words, variables| {
            scope.spawn(move || cluster.run(&[0, 1], words, |_| String::from(variables)))
        };
        [run(BENCH, variables), run("doctor", &*other_port)].map(|job| job.join().unwrap())
    });
    expect_failure(&bench[1], parts);
    let is_reported = |line: &str| line.starts_with(&format!("failure  {topic} "));
    assert!(doctor.iter().any(|exit| exit.stdout.lines().any(is_reported)), "{doctor:#?}");
}

#[test]
#[ignore = "needs root"]
fn a_port_range_bounds_every_listener() {
    let hosts = Hosts::new(2);
    hosts.firewall("29400-29449");
    let job = || hosts.ranks(&[0, 0, 1]).env("CCL_PORT_RANGE", "29400-29449");
    // The root's port is the first that another listener would take.
    for ranks in [job(), job().env("CCL_ROOT", "10.0.0.1:29449")] {
        ranks.run(|_| {
            let comms = [join_and_sum(), Communicator::from_env().unwrap()];
            let child = comms[1].split(Some(0), 0).unwrap().unwrap();
            sum(&child, 300_001).unwrap();
            let listed = Process::run(Command::new("ss").arg("-Hltn")).success();
            let port = |row: &str| row.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok();
            let ports: Vec<u16> = listed.lines().map(|row| port(row).unwrap()).collect();
            assert!(
                ports.len() >= 6 && ports.iter().all(|it| (29400..29450).contains(it)),
                "{listed}"
            );
            child.barrier().unwrap();
        });
    }
}

/// Verbs have the same side channel.
#[test]
#[cfg(feature = "nccl-net")]
#[ignore = "needs root"]
fn a_plugins_side_channel_keeps_to_the_range() {
    let cluster = behind_firewall("29400-29419");
    let plugin =
        crate::support::compile("tests/plugins/nccl_net.c", &["-DNAMED_SOCKETS"], "mock.so");
    let plugin =
        format!("NCCL_NET_PLUGIN={} TMPDIR={}", plugin.display(), cluster.folder().display());
    let exits = cluster.run(&[0, 1], BENCH, |_| {
        format!("CCL_ROOT=10.0.0.1:29400 CCL_PORT_RANGE=29400-29419 {plugin}")
    });
    expect_success(&exits);
    assert!(exits[0].stdout.contains(",nccl-net,"), "{exits:#?}");
}

#[test]
#[ignore = "needs root"]
fn a_launchers_root_moves_into_the_range() {
    let variables = |_| "MASTER_ADDR=10.0.0.1 MASTER_PORT=23456 CCL_PORT_RANGE=29400-29419".into();
    expect_success(&behind_firewall("29400-29419").run(&[0, 1], BENCH, variables));
}

#[test]
#[ignore = "needs root"]
fn a_range_that_is_used_up_is_named() {
    let variables = |_| format!("{ROOT} CCL_PORT_RANGE=29400-29401");
    let exits = Cluster::new(Hosts::new(2)).run(&[0, 1], BENCH, variables);
    expect_failure(&exits[1], &["every port of CCL_PORT_RANGE=29400-29401 is in use; widen"]);
}

#[test]
#[ignore = "needs root"]
fn a_firewall_is_named_with_the_address_and_port() {
    let cluster = behind_firewall("29400-29401");
    let parts = ["(10.0.0.", ": no answer)", "a firewall", "CCL_PORT_RANGE"];
    expect_diagnosis(&cluster, ROOT, "firewall", &parts);
    // Now the timeout comes first, and then the root's own port is closed.
    for (port, address) in [(29400, "(10.0.0."), (7000, "(10.0.0.1:7000: no answer)")] {
        let exits =
            cluster.run(&[0, 1], BENCH, |_| format!("CCL_ROOT=10.0.0.1:{port} CCL_TIMEOUT=2"));
        expect_failure(&exits[1], &[address, "a firewall"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_path_that_drops_large_packets_is_named() {
    let hosts = Hosts::new(2);
    hosts.limit_packets("eth0", 1, 1000);
    let parts = ["over TCP (10.0.0.", "in packets of up to 1500 get no answer", "MTU"];
    expect_diagnosis(&Cluster::new(hosts), ROOT, "MTU", &parts);
}

/// Only one end has anything to send. The kernel of the second host gives up before ccl would.
#[test]
#[ignore = "needs root"]
fn a_small_mtu_is_named_at_whichever_end_it_is() {
    for (sender, peer_timeout) in [(0, "2"), (1, "4")] {
        let hosts = Hosts::new(2);
        hosts.limit_packets("eth0", 1, 1000);
        hosts.shell(1, "echo 8 >/proc/sys/net/ipv4/tcp_retries2");
        hosts.ranks(&[0, 1]).env("CCL_PEER_TIMEOUT", peer_timeout).run(|rank| {
            let comm = Communicator::from_env().unwrap();
            let error = comm.broadcast(&mut [0_u8; 1 << 16], sender).and_then(|()| comm.barrier());
            let error = error.unwrap_err();
            assert!(error.problem().contains("in packets of up to 1500 get no answer"), "{error}");
            let from = if rank == sender { "this rank".into() } else { format!("rank {sender}") };
            let ends = format!("from {from} does not reach rank {}", 1 - sender);
            assert!(error.problem().contains(&ends), "{error}");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_is_slow_to_read_is_no_stall() {
    Hosts::new(2).ranks(&[0, 1]).env("CCL_PEER_TIMEOUT", "2").run(|rank| {
        let comm = Communicator::from_env().unwrap();
        comm.broadcast(&mut [0_u8], 0).unwrap();
        // Longer than a stall may last.
        std::thread::sleep(std::time::Duration::from_secs(7 * rank as u64));
        comm.broadcast(&mut vec![0_u8; 32 << 20], 0).unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn an_interface_with_no_usable_address_is_named() {
    let addresses = ["10.0.0.1/24", "fe80::2/64"];
    let cluster = Cluster::new(Hosts::unconnected(2).network("eth0", |it| addresses[it].into()));
    let variables = format!("{ROOT} CCL_TIMEOUT=2");
    let parts = ["10.0.0.1:29400: Network is unreachable", "an interface with a usable address"];
    expect_diagnosis(&cluster, &variables, "interfaces", &parts);
    let mut named = cluster.start(
        1,
        BENCH,
        "CCL_RANK=0 CCL_WORLD_SIZE=1 CCL_ROOT=file:root NCCL_SOCKET_IFNAME=eth0",
    );
    expect_failure(&named.wait(), &["leaves only eth0, with no usable address"]);
}
