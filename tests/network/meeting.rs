//! Ranks find the root, however a launcher names it and whatever else their hosts have.

use ccl::{Builder, Communicator, UniqueId};

use crate::cluster::{BENCH, Cluster, expect_failure, expect_success};
use crate::sum;
use crate::support::{Hosts, Process};

fn master(address: &str) -> String {
    format!("MASTER_ADDR={address} MASTER_PORT=23456")
}

#[test]
#[ignore = "needs root"]
fn a_name_is_tried_until_it_resolves() {
    for root in [master("head"), "CCL_ROOT=head:7000".into(), "NCCL_COMM_ID=head:7000".into()] {
        let cluster = Cluster::new(Hosts::new(2));
        let prefix = if root.contains("MASTER") { "" } else { "CCL_" };
        let mut ranks = [0, 1].map(|rank| {
            let place = format!("{prefix}RANK={rank} {prefix}WORLD_SIZE=2");
            cluster.start(rank, BENCH, &format!("{root} {place} CCL_LATE_WARNING=0.01"))
        });
        ranks.iter_mut().for_each(|rank| rank.wait_for("which does not resolve"));
        cluster.name("head", &Hosts::address(0));
        expect_success(&ranks.each_mut().map(Process::wait));
    }
}

#[test]
#[ignore = "needs root"]
fn a_name_that_never_resolves_is_named() {
    let cluster = Cluster::new(Hosts::new(1));
    for store in ["False", "True"] {
        let variables =
            format!("{} CCL_TIMEOUT=1 TORCHELASTIC_USE_AGENT_STORE={store}", master("hed"));
        for exit in cluster.run(&[0, 0], BENCH, |_| variables.clone()) {
            expect_failure(&exit, &["MASTER_ADDR is \"hed", "does not resolve"]);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_wildcard_or_a_name_for_itself_makes_rank_0_listen_everywhere() {
    let cluster = Cluster::new(Hosts::new(2));
    cluster.name_on(0, "head", "127.0.1.1");
    let asked = "localhost NCCL_SOCKET_IFNAME=eth0";
    for own in ["0.0.0.0", "::", "[::]", "head", asked] {
        let address = |rank| if rank < 2 { own.into() } else { Hosts::address(0) };
        expect_success(&cluster.run(&[0, 0, 1], BENCH, |rank| master(&address(rank))));
    }
}

#[test]
#[ignore = "needs root"]
fn loopback_stays_on_its_host_and_is_named_as_the_cause() {
    let cluster = Cluster::new(Hosts::new(2));
    cluster.name("localhost.localdomain", "127.0.0.1");
    expect_success(&cluster.run(&[0, 0], BENCH, |_| master("localhost")));
    let address = Hosts::address(0);
    for (own, theirs, cause) in [
        ("localhost.localdomain", &*address, "10.0.0.1:23457: Connection refused"),
        ("127.0.0.1", "0.0.0.0", "\"0.0.0.0:23457\", which leads to this host's loopback"),
    ] {
        let variables = |rank: usize| master([own, theirs][rank]) + " CCL_TIMEOUT=2";
        let exits = cluster.run(&[0, 1], BENCH, variables);
        expect_failure(&exits[0], &["loopback only (127.0.0.1:23457)", "MASTER_ADDR", own]);
        expect_failure(&exits[1], &[cause]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_root_address_that_is_not_rank_0s_is_named() {
    let variables = |_| master(&Hosts::address(0)) + " CCL_TIMEOUT=2";
    let exits = Cluster::new(Hosts::new(2)).run(&[1, 0], BENCH, variables);
    expect_failure(&exits[0], &["\"10.0.0.1:23457\", but the root is on another host (10.0.0.2:"]);
}

#[test]
#[ignore = "needs root"]
fn slurms_task_0_may_be_on_any_node() {
    let cluster = Cluster::new(Hosts::new(3));
    (0..3).for_each(|host| cluster.name(&format!("n{host}"), &Hosts::address(host)));
    let tasks = [(2, 0), (0, 0), (1, 0), (0, 1)].into_iter().enumerate();
    let start = |(rank, (node, local))| {
        let step =
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[0-2]";
        let task = format!("SLURM_PROCID={rank} SLURMD_NODENAME=n{node} SLURM_LOCALID={local}");
        cluster.start(node, BENCH, &format!("{step} {task}"))
    };
    let mut tasks: Vec<_> = tasks.map(start).collect();
    expect_success(&tasks.iter_mut().map(Process::wait).collect::<Vec<_>>());
}

/// Two hosts, on each of which `count` interfaces that lead nowhere come before `eth0`.
fn cluttered(count: usize) -> Hosts {
    let hosts = Hosts::unconnected(2);
    for host in 0..2 {
        let add = |index| {
            format!(
                "link add name ib{index} up type veth peer name end{index}\n\
                 link set end{index} up\naddress add 10.{}.{index}.1/24 dev ib{index}\n",
                host + 1
            )
        };
        let lines: String = (0..count).map(add).collect();
        hosts.shell(host, &format!("echo '{lines}' | ip -batch -"));
    }
    hosts.network("eth0", |host| format!("{}/24", Hosts::address(host)))
}

/// The split opens listeners again, after the root has gone.
#[test]
#[ignore = "needs root"]
fn the_network_on_which_ranks_met_is_used_among_any_number() {
    let hosts = cluttered(40);
    let job = || hosts.ranks(&[0, 0, 1, 1]);
    let wildcard = job().env("CCL_ROOT", "0.0.0.0:7000");
    let wildcard =
        (2..4).fold(wildcard, |job, rank| job.rank_env(rank, "CCL_ROOT", "10.0.0.1:7000"));
    for ranks in [job(), job().env("CCL_ROOT", "10.0.0.1:7000"), wildcard] {
        ranks.run(|rank| {
            let comm = Communicator::from_env().unwrap();
            sum(&comm, 300_001).unwrap();
            sum(&comm.split(Some(rank as u32 % 2), 0).unwrap().unwrap(), 1).unwrap();
        });
    }
}

/// An id has room for six addresses, and is made before any rank has come.
#[test]
#[ignore = "needs root"]
fn an_id_holds_the_addresses_that_are_most_likely_to_work() {
    let hosts = cluttered(20);
    let meet_by_id = |rank| {
        let mut id = [0; UniqueId::BYTES];
        if rank == 0 {
            id = UniqueId::new().unwrap().to_bytes();
        }
        Communicator::from_env().unwrap().broadcast(&mut id, 0).unwrap();
        sum(&Builder::new().unique_id(UniqueId::from_bytes(id)).build().unwrap(), 1).unwrap();
    };
    hosts.ranks(&[0, 1]).env("MASTER_ADDR", Hosts::address(1)).run(meet_by_id);
    hosts.shell(0, "ip route add default dev eth0");
    hosts.ranks(&[0, 1]).run(meet_by_id);

    // With neither, interfaces that cannot have neighbours come last.
    let hosts = Hosts::new(2);
    let bridge = "ip link add name ib$n up type bridge; ip address add 10.1.$n.1/24 dev ib$n";
    hosts.shell(0, &format!("for n in $(seq 8); do {bridge}; done"));
    hosts.ranks(&[0, 1]).run(meet_by_id);
}
