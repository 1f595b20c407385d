//! Runs part of a test as the ranks of a job, by starting the test program again for each rank.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::ops::{Index, IndexMut};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fmt, thread};

use super::process::{DEADLINE, POLL};
use super::{Exit, Process};

/// Holds `JOB:RANK` in a child, where `JOB` counts the jobs of its test.
const ROLE: &str = "TEST_JOB_AND_RANK";
/// Proves that a child ran its body, since the harness also succeeds when no test matches.
const STARTED: &str = "the rank has started";

thread_local! {
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

/// A job to start. Each rank gets the variables that `ccl run` would set, so `from_env` works.
///
/// Every rank runs the test from its top, skips earlier jobs, runs its body and exits. So
/// call this on the test's own thread, and keep side effects out of the code before it or behind
/// [`Ranks::is_rank`].
pub struct Ranks {
    environments: Vec<Vec<(OsString, Option<OsString>)>>,
    wrappers: Vec<Vec<OsString>>,
    deadline: Duration,
}

impl Ranks {
    pub fn new(count: usize) -> Self {
        let (environments, wrappers) = (vec![Vec::new(); count], vec![Vec::new(); count]);
        Self { environments, wrappers, deadline: DEADLINE }
    }

    /// Whether this process is a rank, and not the test that starts them.
    pub fn is_rank() -> bool {
        env::var_os(ROLE).is_some()
    }

    /// Sets a variable on every rank.
    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        (0..self.environments.len()).fold(self, |ranks, rank| ranks.rank_env(rank, name, &value))
    }

    /// Sets a variable on one rank.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environments[rank].push((name.into(), Some(value.as_ref().into())));
        self
    }

    /// Removes a variable on every rank.
    pub fn env_remove(mut self, name: &str) -> Self {
        self.environments.iter_mut().for_each(|list| list.push((name.into(), None)));
        self
    }

    /// Starts one rank through a program that execs it, such as `ip netns exec NAME`.
    pub fn wrap(mut self, rank: usize, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.wrappers[rank].extend(words.into_iter().map(|word| word.as_ref().into()));
        self
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Runs `body(rank)` on every rank, and asserts that all succeed.
    pub fn run(self, body: impl FnOnce(usize)) {
        self.supervise(body, Job::expect_success);
    }

    /// Runs `body(rank)` on every rank, while this process runs `supervisor`. Ranks that are
    /// left after that are killed.
    pub fn supervise(self, body: impl FnOnce(usize), supervisor: impl FnOnce(&mut Job)) {
        let job = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1);
        if let Ok(role) = env::var(ROLE) {
            if let Some(rank) = role.strip_prefix(&format!("{job}:")) {
                println!("{STARTED}");
                body(rank.parse().unwrap());
                process::exit(0);
            }
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let root = format!("file:{}", folder.path().join("root").display());
        let start =
            |rank| Process::start_within(&mut self.command(job, rank, &root), self.deadline);
        supervisor(&mut Job { ranks: (0..self.environments.len()).map(start).collect() });
    }

    fn command(&self, job: usize, rank: usize, root: &str) -> Command {
        let program = env::current_exe().unwrap().into_os_string();
        let mut words = self.wrappers[rank].iter().chain([&program]);
        let mut command = Command::new(words.next().unwrap());
        let test = thread::current().name().expect("the harness names a test's thread").to_owned();
        command.args(words).args([&test, "--exact", "--include-ignored", "--nocapture", "-q"]);
        command.env(ROLE, format!("{job}:{rank}")).env("NCCL_SOCKET_IFNAME", "=lo");
        command.env("CCL_RANK", rank.to_string()).env("CCL_ROOT", root);
        command.env("CCL_WORLD_SIZE", self.environments.len().to_string());
        for (name, value) in &self.environments[rank] {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}

/// The running ranks. `job[rank]` is one of them.
pub struct Job {
    ranks: Vec<Process>,
}

impl Job {
    /// Waits for every rank, however it ends.
    pub fn wait(&mut self) -> Vec<Exit> {
        self.wait_until(|_| false);
        self.ranks.iter_mut().map(Process::wait).collect()
    }

    /// Waits for every rank, and panics with all their output as soon as one fails.
    pub fn expect_success(&mut self) {
        let failed = |rank: &mut Process| rank.status().is_some_and(|status| !status.success());
        self.wait_until(failed);
        if let Some(rank) = self.ranks.iter_mut().position(failed) {
            panic!("rank {rank} ended with {}\n{self}", self.ranks[rank].wait().status);
        }
        let all_started = self.ranks.iter().all(|rank| rank.stdout().contains(STARTED));
        assert!(all_started, "a rank never reached its body\n{self}");
    }

    fn wait_until(&mut self, stop: impl Fn(&mut Process) -> bool) {
        while self.ranks.iter_mut().any(|rank| rank.status().is_none()) {
            if self.ranks.iter_mut().any(&stop) {
                return;
            }
            assert!(!self.ranks[0].is_overdue(), "the job passed its deadline\n{self}");
            thread::sleep(POLL);
        }
    }
}

impl Index<usize> for Job {
    type Output = Process;

    fn index(&self, rank: usize) -> &Process {
        &self.ranks[rank]
    }
}

impl IndexMut<usize> for Job {
    fn index_mut(&mut self, rank: usize) -> &mut Process {
        &mut self.ranks[rank]
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ranks = self.ranks.iter().enumerate();
        ranks.try_for_each(|(rank, process)| writeln!(f, "--- rank {rank}\n{process}"))
    }
}
