//! The `ccl` command on hosts, as a job script would start it.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::CCL;
use crate::support::{Exit, Hosts, Process};

/// A small and a large all-reduce, whose results it checks.
pub const BENCH: &str = "bench -b 8 -e 256K -f 32768 -n 1 --format csv";

/// Hosts that resolve only the names that a test gives them.
pub struct Cluster {
    pub hosts: Hosts,
    folder: TempDir,
}

impl Cluster {
    pub fn new(hosts: Hosts) -> Self {
        let cluster = Self { hosts, folder: tempfile::tempdir().unwrap() };
        fs::write(cluster.folder().join("nsswitch.conf"), "hosts: files\n").unwrap();
        (0..3).for_each(|host| cluster.name_on(host, "localhost", "127.0.0.1"));
        cluster
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Makes `name` resolve to `ip` on every host, also for processes that are running.
    pub fn name(&self, name: &str, ip: &str) {
        (0..3).for_each(|host| self.name_on(host, name, ip));
    }

    pub fn name_on(&self, host: usize, name: &str, ip: &str) {
        let path = self.folder().join(format!("hosts{host}"));
        let mut file = OpenOptions::new().append(true).create(true).open(path).unwrap();
        file.write_all(format!("{ip} {name}\n").as_bytes()).unwrap();
    }

    /// `variables` has a `NAME=value` on each line, or between spaces if it is one line.
    pub fn command(&self, host: usize, words: &str, variables: &str) -> Command {
        let script = format!(
            r#"mount -nt sysfs sysfs /sys; cd "$0"; mount -n --bind hosts{host} /etc/hosts
            mount -n --bind nsswitch.conf /etc/nsswitch.conf; exec "$@""#
        );
        let mut command = self.hosts.command(host, "unshare");
        command.args(["--mount", "sh", "-ec", &script]).arg(self.folder()).arg(CCL);
        command.args(words.split(' ')).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        let pairs = variables.split(if variables.contains('\n') { '\n' } else { ' ' });
        command.envs(pairs.filter_map(|pair| pair.trim().split_once('=')));
        command
    }

    pub fn start(&self, host: usize, words: &str, variables: &str) -> Process {
        Process::start(&mut self.command(host, words, variables))
    }

    /// Runs rank `r` on host `placement[r]`, with `variables(r)`. Its rank and the size are in
    /// PyTorch's variables if those hold `MASTER_ADDR`, and else in ccl's.
    pub fn run(
        &self,
        placement: &[usize],
        words: &str,
        variables: impl Fn(usize) -> String,
    ) -> Vec<Exit> {
        let start = |(rank, &host): (usize, &usize)| {
            let variables = variables(rank);
            let prefix = if variables.contains("MASTER_ADDR") { "" } else { "CCL_" };
            let size = placement.len();
            self.start(
                host,
                words,
                &format!("{prefix}RANK={rank} {prefix}WORLD_SIZE={size} {variables}"),
            )
        };
        let mut ranks: Vec<_> = placement.iter().enumerate().map(start).collect();
        ranks.iter_mut().map(Process::wait).collect()
    }
}

#[track_caller]
pub fn expect_success(exits: &[Exit]) {
    assert!(exits.iter().all(|exit| exit.status.success()), "{exits:#?}");
    assert!(exits[0].stdout.contains(",cpu,"), "{exits:#?}");
}

/// Asserts that a process has failed, and that one line of its output holds all of `parts`.
#[track_caller]
pub fn expect_failure(exit: &Exit, parts: &[&str]) {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    let mut lines = exit.stderr.lines().chain(exit.stdout.lines());
    assert!(exit.status.code() == Some(1) && lines.any(has_all), "{parts:?}: {exit}");
}
