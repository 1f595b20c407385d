//! Ranks find a route to each other, and use only the interfaces that they are given.

use std::process::Command;
use std::thread;
use std::time::Duration;

use ccl::transports::{Identity, Transport};
use ccl::{Communicator, ErrorKind};
use ccl_core::Signature;
use ccl_net_tcp::{Interface, TcpTransport};

use crate::support::{Hosts, Process, Ranks};
use crate::{join_and_sum, sum};

/// What `join_and_sum` sends between two hosts is more than this, and set-up far less.
const DATA: u64 = 400_000;

fn sent(hosts: &Hosts, interface: &str) -> u64 {
    let table = hosts.shell(0, "cat /proc/net/dev");
    let row = table.lines().find_map(|row| row.trim().strip_prefix(interface)?.strip_prefix(':'));
    row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
}

/// Runs a job, and asserts which of the first host's two interfaces carried its data.
#[track_caller]
fn expect_data_on(hosts: &Hosts, ranks: Ranks, expected: [bool; 2]) {
    let counts = || ["eth0", "eth1"].map(|name| sent(hosts, name));
    let before = (!Ranks::is_rank()).then(counts);
    ranks.run(|_| drop(join_and_sum()));
    if let Some(before) = before {
        let after = counts();
        assert_eq!(
            [0, 1].map(|at| after[at] - before[at] > DATA),
            expected,
            "{before:?} {after:?}"
        );
    }
}

fn two_networks() -> Hosts {
    Hosts::new(2).network("eth1", |host| format!("10.1.0.{}/24", host + 1))
}

fn expect_transports(ranks: Ranks, of_pair: impl Fn(usize, usize) -> &'static str) {
    ranks.run(|rank| {
        let comm = join_and_sum();
        for peer in (0..comm.size()).filter(|&peer| peer != rank) {
            assert_eq!(comm.transport_to(peer), Some(of_pair(rank, peer)));
        }
    });
}

/// The hosts have one host name, as containers may, but no way to share memory.
#[test]
#[ignore = "needs root"]
fn each_pair_takes_the_best_transport() {
    let placement = [0, 1, 0, 2];
    let hosts = Hosts::new(3).slow("eth0", 1_000);
    let best = |a: usize, b: usize| if placement[a] == placement[b] { "shm" } else { "tcp" };
    expect_transports(hosts.ranks(&placement), best);
    expect_transports(hosts.ranks(&placement).env("NCCL_SHM_DISABLE", "1"), |_, _| "tcp");
    expect_transports(hosts.ranks(&placement).env("CCL_TRANSPORT", "TCP, shm"), |_, _| "tcp");
    expect_transports(hosts.ranks(&placement).rank_env(0, "NCCL_HOSTID", "other"), |_, _| "tcp");
}

#[test]
#[ignore = "needs root"]
fn hosts_with_ipv6_or_with_both_families_meet() {
    for addresses in [
        ["fd00::1/64", "fd00::2/64", "fd00::3/64"],
        ["10.0.0.1/24 fd00::1/64", "fd00::2/64", "10.0.0.3/24 fd00::3/64"],
        ["10.0.0.1/24 fd00::1/64", "10.0.0.2/24", "10.0.0.3/24 fd00::3/64"],
        ["fd00::1/64", "10.0.0.2/24 fd00::2/64", "10.0.0.3/24 fd00::3/64"],
    ] {
        let hosts = Hosts::unconnected(3).network("eth0", |host| addresses[host].into());
        hosts.ranks(&[0, 1, 2]).run(|_| drop(join_and_sum()));
    }
}

/// The bridge has one address on every host, so connecting to it reaches the same host.
#[test]
#[ignore = "needs root"]
fn a_container_bridge_does_no_harm() {
    for name in ["docker0", "aaa0"] {
        let hosts = Hosts::unconnected(3);
        for host in 0..3 {
            let add = format!("ip address add 172.17.0.1/16 dev {name}");
            hosts.shell(host, &format!("ip link add name {name} up type bridge; {add}"));
        }
        let hosts = hosts.network("eth0", |host| format!("{}/24", Hosts::address(host)));
        hosts.ranks(&[0, 1, 2, 2]).run(|_| drop(join_and_sum()));
    }
}

#[test]
#[ignore = "needs root"]
fn an_interface_that_drops_packets_is_skipped() {
    let hosts = two_networks();
    hosts.cut("eth0", 1);
    expect_data_on(&hosts, hosts.ranks(&[0, 1]), [false, true]);
}

#[test]
#[ignore = "needs root"]
fn the_interface_filter_has_nccls_syntax() {
    let hosts = two_networks();
    for (filter, expected) in [
        ("eth1", [false, true]),
        ("=eth0,eth", [true, false]),
        ("^eth0", [false, true]),
        ("^=eth1,lo", [true, false]),
    ] {
        expect_data_on(&hosts, hosts.ranks(&[0, 1]).env("NCCL_SOCKET_IFNAME", filter), expected);
    }
}

#[test]
#[ignore = "needs root"]
fn the_family_can_be_chosen() {
    let hosts = Hosts::new(2).network("eth1", |host| format!("fd00::{}/64", host + 1));
    for (family, expected) in [("AF_INET", [true, false]), ("AF_INET6", [false, true])] {
        expect_data_on(&hosts, hosts.ranks(&[0, 1]).env("NCCL_SOCKET_FAMILY", family), expected);
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_meet_at_nccl_comm_id() {
    let hosts = Hosts::new(2).network("eth1", |host| format!("fd00::{}/64", host + 1));
    for id in ["10.0.0.1:29400", "[fd00::1]:29400"] {
        let ranks = hosts.ranks(&[0, 1]).env_remove("CCL_ROOT").env("NCCL_COMM_ID", id);
        ranks.run(|_| drop(join_and_sum()));
    }
}

#[test]
#[ignore = "needs root"]
fn equal_interfaces_share_large_messages() {
    let hosts = two_networks();
    expect_data_on(&hosts, hosts.ranks(&[0, 1]), [true, true]);
}

#[test]
#[ignore = "needs root"]
fn large_messages_take_as_many_sockets_as_asked() {
    Hosts::new(2).ranks(&[0, 1]).env("NCCL_NSOCKS_PERTHREAD", "3").run(|_| {
        let comm = join_and_sum();
        let listed = Process::run(Command::new("ss").arg("-Hti")).success();
        let received =
            listed.split_whitespace().filter_map(|it| it.strip_prefix("bytes_received:"));
        let busy = received.filter(|bytes| bytes.parse::<u64>().unwrap() > 100_000);
        assert_eq!(busy.count(), 3, "{listed}");
        comm.barrier().unwrap();
    });
}

/// The control channel no longer watches a rank that has left, so the link itself must.
#[test]
#[ignore = "needs root"]
fn a_link_to_a_host_that_has_gone_silent_fails() {
    let hosts = Hosts::new(2);
    let body = |rank| {
        let own = Interface::new("eth0", Hosts::address(rank).parse().unwrap(), 24);
        let tcp = TcpTransport::new(&Identity::new(rank, 2, [rank as u8; 16], [1; 16]), &[own]);
        let mut tcp = tcp.unwrap().with_peer_timeout(Duration::from_secs(1));
        let mut addresses = tcp.address().repeat(2);
        Communicator::from_env().unwrap().all_gather(&mut addresses).unwrap();
        let theirs = addresses.chunks(addresses.len() / 2).nth(1 - rank).unwrap();
        let link = tcp.connect(1 - rank, 0, theirs).unwrap();
        let slot = tcp.reserve(link, 0).unwrap().unwrap();
        // SAFETY: the slot was reserved for this length.
        unsafe { tcp.send(link, Signature::default(), slot.as_ptr(), 0) }.unwrap();
        let next = |tcp: &mut TcpTransport| loop {
            tcp.progress().unwrap();
            // SAFETY: there is no target.
            if let Some(arrival) = unsafe { tcp.receive(link, None) }.transpose() {
                break arrival.and_then(|_| tcp.release(link));
            }
            thread::sleep(Duration::from_millis(10));
        };
        next(&mut tcp).unwrap();
        // Keep-alive starts once all that was sent has been acknowledged.
        while !Process::run(Command::new("ss").arg("-Hto")).success().contains("keepalive") {}
        println!("linked");
        let error = next(&mut tcp).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1 - rank)));
    };
    hosts.ranks(&[0, 1]).supervise(body, |job| {
        (0..2).for_each(|rank| job[rank].wait_for("linked"));
        hosts.cut("eth0", 1);
        job.expect_success();
    });
}

#[test]
#[ignore = "needs root"]
fn hosts_with_no_route_between_them_are_named() {
    let addresses = ["10.0.0.1/24 fd00::1/64", "10.0.0.2/24", "fd00::3/64"];
    let hosts = Hosts::unconnected(3).network("eth0", |host| addresses[host].into());
    let body = |_| {
        let error = Communicator::from_env().and_then(|comm| sum(&comm, 1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        println!("{error}");
    };
    hosts.ranks(&[0, 1, 2]).env("CCL_PEER_TIMEOUT", "3").supervise(body, |job| {
        job.expect_success();
        assert!(job.to_string().contains("NCCL_SOCKET_IFNAME names a shared network"), "{job}");
    });
}
