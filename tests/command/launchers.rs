//! `ccl bench` under real launchers, on hosts that are network namespaces.
//!
//! `cargo xtask test` installs each launcher, and names its program in a variable.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::CCL;
use crate::support::{Hosts, Process};

const BENCH: [&str; 8] = ["bench", "alltoall", "-b", "64", "-e", "64K", "--format=csv", "-n2"];

fn program(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

/// Starts two jobs at once, which must not join each other, and checks the size and paths of each.
fn expect_two_jobs(ranks: usize, paths: &str, launcher: impl Fn(usize) -> Command) {
    let jobs = [0, 1].map(|job| Process::start(launcher(job).arg(CCL).args(BENCH)));
    for mut job in jobs {
        let table = job.wait().success();
        let rows: Vec<_> = table.lines().filter(|row| row.starts_with("alltoall")).collect();
        let is_right = |row: &&str| {
            row.starts_with(&format!("alltoall,cpu,{paths},{ranks},")) && row.ends_with(",0")
        };
        assert!(rows.len() == 12 && rows.iter().all(is_right), "{table}");
    }
}

/// A program that runs its arguments on host 0 or 1, by the parity of the variable `rank`.
fn host_wrapper(hosts: &Hosts, folder: &Path, rank: &str) -> PathBuf {
    let [even, odd] = [0, 1].map(|host| hosts.prefix(host).join(" "));
    let script =
        format!("#!/bin/sh\n[ $(({rank} % 2)) = 0 ] && exec {even} \"$@\"\nexec {odd} \"$@\"\n");
    let path = folder.join("deal");
    fs::write(&path, script).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// Hydra hands each rank a socket, which reaches it from any host.
fn hydra(mpiexec: &Path) {
    let (hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
    let host_wrapper = host_wrapper(&hosts, folder.path(), "PMI_RANK");
    let path = [mpiexec.parent().unwrap().into()].into_iter();
    let path = env::join_paths(path.chain(env::split_paths(&env::var_os("PATH").unwrap())));
    expect_two_jobs(4, "shm+tcp", |_| {
        let mut command = hosts.command(0, mpiexec);
        command.args("-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -n 4".split(' '));
        command.arg(&host_wrapper).env("PATH", path.as_ref().unwrap());
        command
    });
}

#[test]
#[ignore = "needs root and MPICH"]
fn mpich() {
    hydra(&program("TEST_MPICH"));
}

#[test]
#[ignore = "needs root and Intel MPI"]
fn intel_mpi() {
    hydra(&program("TEST_INTEL_MPI"));
}

/// mpirun starts its daemon on the second host through a stand-in for ssh.
#[test]
#[ignore = "needs root and Open MPI"]
fn open_mpi() {
    let (hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
    let agent = folder.path().join("agent");
    let enter = hosts.prefix(1).join(" ");
    let script =
        format!("#!/bin/sh\nshift\nexec {enter} unshare --uts sh -c \"hostname far; $*\"\n");
    fs::write(&agent, script).unwrap();
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();
    expect_two_jobs(4, "shm+tcp", |_| {
        let mut command = hosts.command(0, program("TEST_OPEN_MPI"));
        command.args("--allow-run-as-root --bind-to none -n 4 --host".split(' '));
        command.arg(format!("{}:2,{}:2", Hosts::address(0), Hosts::address(1)));
        command.env("PRTE_MCA_plm_ssh_agent", &agent).env("OMPI_MCA_plm_rsh_agent", &agent);
        command.env("TMPDIR", folder.path());
        command
    });
}

#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun() {
    let hosts = Hosts::new(1);
    for (rendezvous, port) in [("--master-addr=127.0.0.1", 29400), ("--rdzv-backend=c10d", 29500)] {
        expect_two_jobs(3, "shm", |job| {
            let mut command = hosts.command(0, program("TEST_TORCHRUN"));
            command.args([
                "--nproc-per-node=3",
                "--no-python",
                "--local-addr=127.0.0.1",
                rendezvous,
            ]);
            command.arg(format!("--rdzv-endpoint=127.0.0.1:{}", port + 10 * job));
            command
        });
    }
}

/// The second agent's worker fails once. The first agent restarts its own because the other has
/// joined again, which it does not count.
#[test]
#[ignore = "needs root and PyTorch"]
fn torchrun_restart() {
    let (hosts, folder) = (Hosts::new(2), tempfile::tempdir().unwrap());
    let script = r#"[ -e "started$NODE" ] && { echo "restart $TORCHELASTIC_RESTART_COUNT"; exec "$0" "$@"; }
        touch "started$NODE"; "$0" "$@"; [ $NODE = 0 ] && exec sleep 1000; exit 1"#;
    let mut agents = [0, 1].map(|node| {
        let mut command = hosts.command(node, program("TEST_TORCHRUN"));
        command.args("--nnodes=2 --nproc-per-node=1 --max-restarts=1 --no-python".split(' '));
        command.args("--rdzv-backend=c10d --rdzv-endpoint=10.0.0.1:29400 --rdzv-id=7".split(' '));
        command.arg(format!("--rdzv-conf=is_host={}", node == 0));
        command.arg(format!("--local-addr={}", Hosts::address(node)));
        command.args(["sh", "-c", script, CCL]).args(BENCH).env("NODE", node.to_string());
        Process::start(command.env("CCL_TIMEOUT", "60").current_dir(&folder))
    });
    let outputs = agents.each_mut().map(|agent| agent.wait().success());
    assert!(outputs[0].contains("restart 0") && outputs[1].contains("restart 1"), "{outputs:?}");
    assert_eq!(outputs.concat().matches("alltoall,cpu,tcp,2,").count(), 24, "{outputs:?}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurm() {
    let (hosts, folder) = (Hosts::new(1), tempfile::tempdir().unwrap());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let (at, host) = (folder.path().display(), nix::unistd::gethostname().unwrap());
    let (host, address) = (host.to_str().unwrap().split('.').next().unwrap(), Hosts::address(0));
    let config = format!(
        "ClusterName=test\nSlurmctldHost={host}({address})\nAuthInfo=socket={at}/munge\n\
         StateSaveLocation={at}\nSlurmdSpoolDir={at}\nSlurmctldPidFile={at}/controller.pid\n\
         SlurmdPidFile={at}/node.pid\nProctrackType=proctrack/linuxproc\nMailProg=/bin/true\n\
         SelectType=select/cons_tres\nSlurmdParameters=config_overrides\n\
         NodeName=localhost NodeAddr={address} CPUs=8\nPartitionName=all Nodes=ALL Default=YES\n"
    );
    fs::write(folder.path().join("slurm.conf"), config).unwrap();
    let run = |words: &str| {
        let mut words = words.split(' ');
        let mut command = hosts.command(0, words.next().unwrap());
        command.args(words).env("SLURM_CONF", folder.path().join("slurm.conf"));
        command
    };
    Process::run(&mut run(&format!("mungekey --keyfile={at}/key"))).success();
    let files = format!("--key-file={at}/key --pid-file={at}/munge.pid --seed-file={at}/seed");
    let mut munge = Process::start(&mut run(&format!("munged -F -f --socket={at}/munge {files}")));
    munge.wait_for("work thread");
    let mut controller = Process::start(&mut run("slurmctld -D"));
    controller.wait_for("Running as primary controller");
    let _node = Process::start(&mut run("slurmd -D -N localhost"));
    for exchange in ["none", "pmi2", "pmix"] {
        expect_two_jobs(3, "shm", |_| run(&format!("srun -n 3 --mpi={exchange}")));
    }
}
