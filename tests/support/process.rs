//! A child process that cannot outlive its test, or make it hang.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Long enough for a loaded machine: only a hang should reach it.
pub const DEADLINE: Duration = Duration::from_secs(180);
pub const POLL: Duration = Duration::from_millis(5);

/// A running child. Its output goes to unnamed files, so it never blocks on a full pipe.
pub struct Process {
    child: Child,
    stdout: File,
    stderr: File,
    deadline: Instant,
}

impl Process {
    /// Runs `command` to its end.
    pub fn run(command: &mut Command) -> Exit {
        Self::start(command).wait()
    }

    pub fn start(command: &mut Command) -> Self {
        Self::start_within(command, DEADLINE)
    }

    /// Any wait panics once `limit` has passed since the start.
    pub fn start_within(command: &mut Command, limit: Duration) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdin(Stdio::null());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, stdout, stderr, deadline: Instant::now() + limit }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Does nothing once the process has ended, as its id may then be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.status().is_none() {
            kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
        }
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn is_overdue(&self) -> bool {
        Instant::now() > self.deadline
    }

    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits until it has printed `text`, to either stream.
    pub fn wait_for(&mut self, text: &str) {
        loop {
            let cannot_print = self.status().is_some() || self.is_overdue();
            if self.stdout().contains(text) || self.stderr().contains(text) {
                return;
            }
            assert!(!cannot_print, "the process never printed {text:?}\n{self}");
            sleep(POLL);
        }
    }

    pub fn wait(&mut self) -> Exit {
        loop {
            if let Some(status) = self.status() {
                return Exit { status, stdout: self.stdout(), stderr: self.stderr() };
            }
            assert!(!self.is_overdue(), "the process passed its deadline\n{self}");
            sleep(POLL);
        }
    }
}

/// Reads by position, since the child shares the file's offset.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.stdout(), self.stderr())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How a process ended, and what it printed.
#[derive(Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Exit {
    /// Asserts that it ended well, and gives its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self}");
        self.stdout
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}{}", self.status, self.stdout, self.stderr)
    }
}
