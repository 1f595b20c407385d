//! Starts and ends worker processes, and reads what they report.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use tempfile::TempDir;

/// If no worker reports for this long, the job hangs.
const REPORT_TIMEOUT: Duration = Duration::from_secs(60);

/// A time that all processes agree on.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Reports `event` to the supervisor. It is one write, since all workers share one pipe.
pub fn report(event: &str, numbers: impl IntoIterator<Item = u64>) {
    let head = [process::id().into(), now().as_nanos() as u64];
    let numbers: Vec<_> = head.into_iter().chain(numbers).map(|it| it.to_string()).collect();
    io::stdout().write_all(format!("{event} {}\n", numbers.join(" ")).as_bytes()).unwrap();
}

pub struct Report {
    pub event: String,
    pub worker: u32,
    pub time: Duration,
    pub numbers: Vec<u64>,
}

impl Report {
    fn parse(line: &str) -> Self {
        let (event, numbers) = line.split_once(' ').unwrap();
        let mut numbers = numbers.split(' ').map(|number| number.parse().unwrap());
        let (worker, time) = (numbers.next().unwrap() as u32, numbers.next().unwrap());
        let time = Duration::from_nanos(time);
        Self { event: event.into(), worker, time, numbers: numbers.collect() }
    }
}

pub struct WorkerPool {
    pub ranks: usize,
    pub transport: String,
    /// They override the usual ones.
    pub variables: Vec<(&'static str, String)>,
    workers: BTreeMap<u32, Child>,
    pipe: PipeWriter,
    reports: Receiver<Report>,
    folder: TempDir,
}

impl WorkerPool {
    pub fn new(ranks: usize, transport: &str) -> Self {
        let ((reader, pipe), (sender, reports)) = (io::pipe().unwrap(), channel());
        let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(Report::parse(&line))));
        let (transport, folder) = (transport.into(), tempfile::tempdir().unwrap());
        Self {
            ranks,
            transport,
            variables: Vec::new(),
            workers: BTreeMap::new(),
            pipe,
            reports,
            folder,
        }
    }

    /// Starts a worker. With a `rank` it joins the initial job, and without one it is a spare.
    pub fn start(&mut self, role: &[&str], rank: Option<usize>) -> u32 {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(role).args(["--ranks", &self.ranks.to_string()]);
        command.env("CCL_TRANSPORT", &self.transport).env("NCCL_SOCKET_IFNAME", "=lo");
        let (rank, size) =
            (rank.map(|it| it.to_string()).unwrap_or_default(), self.ranks.to_string());
        command.envs([("CCL_RANK", &rank), ("CCL_WORLD_SIZE", &size)]);
        command.envs([("RANK", &rank), ("WORLD_SIZE", &size)]);
        command.env("CCL_ROOT", format!("file:{}", self.folder.path().join("root").display()));
        command.envs(self.variables.iter().cloned());
        command.stdin(Stdio::piped()).stdout(self.pipe.try_clone().unwrap());
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let worker = command.spawn().unwrap();
        self.workers.entry(worker.id()).or_insert(worker).id()
    }

    pub fn tell(&mut self, worker: u32, numbers: &[u64]) {
        let input = self.workers.get_mut(&worker).and_then(|worker| worker.stdin.take());
        input.unwrap().write_all(bytemuck::cast_slice(numbers)).unwrap();
    }

    /// Sends SIGKILL, and returns without waiting for its effect.
    pub fn kill(&mut self, worker: u32) {
        self.workers.get_mut(&worker).map(Child::kill);
    }

    /// Forgets the workers that have ended. None may have ended by a panic.
    pub fn reap(&mut self) {
        self.workers.retain(|id, worker| {
            let status = worker.try_wait().unwrap();
            let code = status.and_then(|status| status.code());
            assert!(code.is_none_or(|code| code == 0), "worker {id} failed");
            status.is_none()
        });
    }

    pub fn next_within(&self, limit: Duration) -> Option<Report> {
        self.reports.recv_timeout(limit).ok()
    }

    pub fn next_before(&self, end: Duration) -> Option<Report> {
        self.next_within(end.checked_sub(now())?)
    }

    pub fn next(&mut self) -> Report {
        let seconds = 0..REPORT_TIMEOUT.as_secs();
        let report = seconds.into_iter().find_map(|_| {
            self.next_within(Duration::from_secs(1)).or_else(|| {
                self.reap();
                None
            })
        });
        report.expect("the job hangs")
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.workers.values_mut().for_each(|worker| _ = worker.kill());
        self.workers.values_mut().for_each(|worker| _ = worker.wait());
    }
}

/// The quantile at `share`, which is from 0 to 1.
pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// Turns a counter into well-mixed bits.
pub fn mix(seed: u64) -> u64 {
    ccl_core::split_mix64(seed, 0)
}
