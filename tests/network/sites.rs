//! The variables that sites' images and job scripts set for NCCL, on hosts that have none of their
//! hardware. Where a site insists on its plugin, ours stands in for it.

use std::fs;

use crate::cluster::{BENCH, Cluster, expect_success};
use crate::support::{Hosts, Process, compile};

struct Site {
    name: &'static str,
    launcher: &'static str,
    variables: &'static str,
    /// The file under which the plugin is installed, if there is one.
    plugin: Option<&'static str>,
    /// Each of these variables is named in exactly one warning.
    warned_of: &'static [&'static str],
}

/// `RANK`, `LOCAL` and `NODE` in braces are those of each process.
const PYTORCH: &str =
    "MASTER_ADDR=node0\nMASTER_PORT=29500\nWORLD_SIZE=2\nRANK={RANK}\nLOCAL_RANK={LOCAL}";
const SRUN: &str = "SLURM_JOB_ID=4242\nSLURM_STEP_ID=0\nSLURM_STEP_NUM_TASKS=2\nSLURM_PROCID={RANK}
    SLURM_LOCALID={LOCAL}\nSLURMD_NODENAME=node{NODE}\nSLURM_STEP_NODELIST=node[0-1]";

const SITES: &[Site] = &[
    Site {
        name: "AWS, with EFA",
        launcher: SRUN,
        variables: "FI_PROVIDER=efa
            NCCL_NET_PLUGIN=ofi
            NCCL_SOCKET_IFNAME=^docker,lo,veth_def_agent
            NCCL_PROTO=simple
            NCCL_BUFFSIZE=8388608
            NCCL_TUNER_PLUGIN=/opt/amazon/ofi-nccl/lib/libnccl-ofi-tuner.so",
        plugin: Some("libnccl-net-ofi.so"),
        warned_of: &[],
    },
    Site {
        name: "AWS, with the same image on a machine without EFA",
        launcher: PYTORCH,
        variables: "NCCL_NET_PLUGIN=ofi
            NCCL_SOCKET_IFNAME=^docker,lo
            NCCL_IB_DISABLE=1
            NCCL_SOCKET_NTHREADS=2
            NCCL_NSOCKS_PERTHREAD=8",
        plugin: None,
        warned_of: &["NCCL_NET_PLUGIN"],
    },
    Site {
        name: "Azure",
        launcher: PYTORCH,
        variables: "NCCL_TOPO_FILE=/opt/microsoft/ndv5-topo.xml
            NCCL_IB_PCI_RELAXED_ORDERING=1
            NCCL_NET_GDR_LEVEL=5
            NCCL_SOCKET_IFNAME=eth0
            NCCL_MIN_NCHANNELS=32
            NCCL_IB_TIMEOUT=22
            NCCL_NET_PLUGIN=",
        plugin: Some("libnccl-net.so"),
        warned_of: &["NCCL_TOPO_FILE", "NCCL_NET_PLUGIN"],
    },
    Site {
        name: "GCP, with gIB",
        launcher: SRUN,
        variables: "NCCL_NET=gIB
            NCCL_CROSS_NIC=0
            NCCL_NET_GDR_LEVEL=PIX
            NCCL_IB_GID_INDEX=3
            NCCL_IB_TC=52
            NCCL_IB_FIFO_TC=84
            NCCL_IB_ADAPTIVE_ROUTING=1
            NCCL_SOCKET_IFNAME=eth0,eth1",
        plugin: Some("libnccl-net.so"),
        warned_of: &[],
    },
    Site {
        name: "OCI",
        launcher: PYTORCH,
        variables: "NCCL_IB_HCA==mlx5_0,mlx5_1,mlx5_3,mlx5_4
            NCCL_IB_GID_INDEX=3
            NCCL_IB_SL=0
            NCCL_IB_TC=41
            NCCL_IB_TIMEOUT=22
            NCCL_IB_QPS_PER_CONNECTION=4
            NCCL_CROSS_NIC=1
            NCCL_NET_PLUGIN=none
            NCCL_ALGO=Auto",
        plugin: None,
        warned_of: &["NCCL_IB_HCA", "NCCL_ALGO"],
    },
    Site {
        name: "Slingshot",
        launcher: SRUN,
        variables: "NCCL_NET=AWS Libfabric
            NCCL_NET_GDR_LEVEL=PHB
            NCCL_CROSS_NIC=1
            NCCL_COLLNET_ENABLE=1
            NCCL_IB_TIMEOUT=50
            NCCL_PROTO=^LL128
            FI_CXI_DISABLE_HOST_REGISTER=1",
        plugin: Some("libnccl-net.so"),
        warned_of: &["NCCL_IB_TIMEOUT"],
    },
    Site {
        name: "Kubeflow, whose master is told its own name as localhost",
        launcher: "MASTER_ADDR={MASTER}\nMASTER_PORT=23456\nWORLD_SIZE=2\nRANK={RANK}",
        variables: "NCCL_SOCKET_IFNAME=eth0
            NCCL_NET_PLUGIN=spcx
            NCCL_VERSION=2.27.7
            NCCL_NET_GDR_LEVEL=P2C",
        plugin: None,
        warned_of: &["NCCL_NET_PLUGIN", "NCCL_NET_GDR_LEVEL"],
    },
    Site {
        name: "Slurm, with oneAPI loaded",
        launcher: SRUN,
        variables: "CCL_ROOT=/opt/intel/oneapi/ccl/2021.13
            CCL_CONFIGURATION=cpu_gpu_dpcpp
            CCL_CONFIGURATION_PATH=
            CCL_ATL_TRANSPORT=ofi
            CCL_LOCAL_RANK=-1
            CCL_WORLD_SIZE=64
            NCCL_SOCKET_FAMILY=IPv4
            NCCL_IB_RETRY_CNT=13
            NCCL_IB_HCA=mlx5",
        plugin: None,
        warned_of: &["NCCL_SOCKET_FAMILY", "NCCL_IB_RETRY_CNT", "NCCL_IB_HCA"],
    },
];

impl Site {
    fn run(&self, cluster: &Cluster, placement: [usize; 2]) {
        let libraries = tempfile::tempdir().unwrap();
        if let Some(file) = self.plugin {
            let mock = compile("tests/plugins/nccl_net.c", &["-DNAMED_SOCKETS"], "mock.so");
            fs::copy(mock, libraries.path().join(file)).unwrap();
        }
        let start = |rank: usize| {
            let (node, folder) = (placement[rank], libraries.path().display());
            let variables = format!(
                "{}\n{}\nLD_LIBRARY_PATH={folder}\nTMPDIR={folder}",
                self.launcher, self.variables
            )
            .replace("{RANK}", &rank.to_string())
            .replace("{LOCAL}", &(rank - node).to_string())
            .replace("{NODE}", &node.to_string())
            .replace("{MASTER}", ["localhost", "node0"][rank]);
            cluster.start(node, BENCH, &variables)
        };
        let exits = [0, 1].map(start).each_mut().map(Process::wait);
        let context = format!("{} on {placement:?}: {exits:#?}", self.name);
        assert!(exits.iter().all(|exit| exit.status.success()), "{context}");
        expect_success(&exits);

        let has_plugin = self.plugin.is_some() && !self.warned_of.contains(&"NCCL_NET_PLUGIN");
        let network = if has_plugin { "nccl-net" } else { "tcp" };
        let path = if placement[1] == 0 { "shm" } else { network };
        assert!(exits[0].stdout.contains(&format!(",cpu,{path},2,")), "{context}");
        // A build without verbs has no use for NCCL_IB_HCA on one host.
        let is_due = |name: &str| name != "NCCL_IB_HCA" || cfg!(feature = "ib") || path == "tcp";
        let names = self.variables.lines().filter_map(|line| line.trim().split('=').next());
        for (name, exit) in names.flat_map(|name| exits.iter().map(move |exit| (name, exit))) {
            let is_subject =
                |line: &&str| [" is ", "="].iter().any(|it| line.contains(&format!("{name}{it}")));
            let expected = self.warned_of.contains(&name) && is_due(name);
            assert_eq!(
                exit.stderr.lines().filter(is_subject).count(),
                expected.into(),
                "{name}: {context}"
            );
        }
    }
}

#[test]
#[ignore = "needs root"]
fn every_site_runs_on_one_host_and_on_two() {
    let cluster = Cluster::new(Hosts::new(2));
    cluster.name("node0", &Hosts::address(0));
    for site in SITES {
        site.run(&cluster, [0, 0]);
        site.run(&cluster, [0, 1]);
    }
}
