//! The processes of one job, and the checks on what they print.

use std::collections::BTreeSet;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fmt, mem};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::support::{Hosts, Process};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(4);
/// A job that has not settled by then hangs.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(60);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    Fork,
    Hang,
    WrongValue,
    FalseAlarm,
    NeedlessLoss,
}

impl Violation {
    pub const ALL: [Self; 5] =
        [Self::Fork, Self::Hang, Self::WrongValue, Self::FalseAlarm, Self::NeedlessLoss];

    pub fn title(self) -> &'static str {
        match self {
            Self::Fork => "forks",
            Self::Hang => "hangs",
            Self::WrongValue => "wrong values or crashes",
            Self::FalseAlarm => "errors after a fault that should go unnoticed",
            Self::NeedlessLoss => "jobs that ended though one side had a quorum",
        }
    }
}

struct Rank {
    process: Process,
    host: usize,
    /// Set while it is frozen, and once it has been killed.
    is_silenced: bool,
}

impl Rank {
    fn steps(&self) -> usize {
        self.process.stdout().lines().filter(|line| *line == "step").count()
    }

    /// The ranks of each communicator that it has been in, as bits.
    fn memberships(&self) -> Vec<u64> {
        let parse = |line: &str| line.strip_prefix("members ")?.parse().ok();
        self.process.stdout().lines().filter_map(parse).collect()
    }

    fn runs(&mut self) -> bool {
        !self.is_silenced && self.process.status().is_none()
    }
}

pub struct Job {
    ranks: Vec<Rank>,
    counted_steps: usize,
    _folder: TempDir,
}

impl Job {
    /// Starts rank `r` on host `placement[r]`.
    pub fn start(hosts: &Hosts, placement: &[usize]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let start = |(rank, &host): (usize, &usize)| {
            let mut command: Command = hosts.command(host, env::current_exe().unwrap());
            command.arg("network-rank").env_remove("NCCL_SOCKET_IFNAME");
            command.env("CCL_RANK", rank.to_string());
            command.env("CCL_WORLD_SIZE", placement.len().to_string());
            command.env("CCL_ROOT", format!("file:{}", folder.path().join("root").display()));
            command.env("CCL_PEER_TIMEOUT", PEER_TIMEOUT.as_secs().to_string());
            Rank { process: Process::start(&mut command), host, is_silenced: false }
        };
        let ranks = placement.iter().enumerate().map(start).collect();
        Self { ranks, counted_steps: 0, _folder: folder }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn signal(&mut self, rank: usize, signal: Signal) {
        self.ranks[rank].process.signal(signal);
        self.ranks[rank].is_silenced = signal != Signal::SIGCONT;
    }

    /// Waits until the ranks that still run are one communicator, which makes progress.
    pub fn settle(&mut self) -> Result<(), Violation> {
        let start = Instant::now();
        let before: Vec<_> = self.ranks.iter().map(Rank::steps).collect();
        while start.elapsed() < SETTLING_TIMEOUT {
            let running: Vec<_> = (0..self.size()).filter(|it| self.ranks[*it].runs()).collect();
            self.check()?;
            let set = running.iter().fold(0, |set, rank| set | 1 << rank);
            let goes_on = |&rank: &usize| {
                self.ranks[rank].memberships().last() == Some(&set)
                    && self.ranks[rank].steps() > before[rank] + 2
            };
            if running.iter().all(goes_on) {
                return Ok(());
            }
            sleep(LOOK_INTERVAL);
        }
        Err(Violation::Hang)
    }

    /// Whether any rank has seen an error.
    pub fn has_failed(&self) -> bool {
        self.ranks.iter().any(|rank| rank.process.stdout().contains("failed: "))
    }

    pub fn has_ended(&mut self) -> bool {
        !self.ranks.iter_mut().any(Rank::runs)
    }

    /// How many steps the job has made since the last call.
    pub fn take_steps(&mut self) -> usize {
        let steps = self.ranks.iter().map(Rank::steps).max().unwrap_or(0);
        steps - mem::replace(&mut self.counted_steps, steps)
    }

    /// A job that never forks only loses ranks, so each of its communicators holds all later ones.
    fn check(&mut self) -> Result<(), Violation> {
        let sets: BTreeSet<_> = self.ranks.iter().flat_map(Rank::memberships).collect();
        if !sets.iter().is_sorted_by(|smaller, larger| *smaller & *larger == **smaller) {
            return Err(Violation::Fork);
        }
        for (index, rank) in self.ranks.iter_mut().enumerate().filter(|(_, it)| !it.is_silenced) {
            if let Some(status) = rank.process.status().filter(|status| !status.success()) {
                eprintln!("rank {index} has ended with {status}");
                return Err(Violation::WrongValue);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, rank) in self.ranks.iter().enumerate() {
            let output = rank.process.to_string().replace("step\n", "");
            write!(
                f,
                "rank {index} on host {}, after {} steps:\n{output}",
                rank.host,
                rank.steps()
            )?;
        }
        Ok(())
    }
}
