//! Waits for a job's processes, passes signals on, and restarts a rank that fails or ends the job.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::process::{self, ExitCode};
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::libc::{self, SI_KERNEL};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::restarts::{Restarts, Verdict};
use super::{Launch, cannot_start};
use crate::output::print_error;

const FORWARDED: [Signal; 6] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
};

/// The signals that the other ranks get after a failure, and their delays. The first delay lets
/// them report their own errors.
const ESCALATION: [(Duration, Signal); 2] =
    [(Duration::from_secs(1), Signal::SIGTERM), (Duration::from_secs(4), Signal::SIGKILL)];

/// Starts a process as this rank, and gives its id.
type Start<'a> = &'a dyn Fn(usize, Option<&Restarts>) -> io::Result<u32>;

/// A process that did not exit with status 0.
struct Failure {
    rank: usize,
    status: u8,
    /// What to say of it, if anything.
    report: Option<String>,
}

pub struct Supervisor {
    signals: SignalFd,
    /// Those that were ignored at the start, as under `nohup`. The ranks ignore them too.
    ignored: SigSet,
    /// The ranks that we have not reaped, so their ids cannot be another process's.
    running: HashMap<Pid, usize>,
    /// When the first rank failed, and with what status.
    failure: Option<(Instant, u8)>,
    /// The signals that we have sent after a failure.
    escalated: SigSet,
    /// Whether we have had SIGINT, and so need not say that the ranks have.
    is_interrupted: bool,
    /// Whether we have had a signal that asks the job to end.
    is_ending: bool,
    /// The failures that have yet to be dealt with.
    failures: Vec<Failure>,
}

impl Supervisor {
    /// Call this before starting any child. It blocks signals only in this thread and those started
    /// later.
    pub fn new() -> nix::Result<Self> {
        // SAFETY: this sets no handler. An inherited SIG_IGN would discard the ranks' statuses.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let watched: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
        watched.thread_block()?;
        // Orphans of a rank's wrapper script then become our children.
        set_child_subreaper(true)?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&watched, flags)?;
        Ok(Self {
            signals,
            ignored: FORWARDED.into_iter().filter(|it| is_ignored(*it)).collect(),
            running: HashMap::new(),
            failure: None,
            escalated: SigSet::empty(),
            is_interrupted: false,
            is_ending: false,
            failures: Vec::new(),
        })
    }

    pub fn add(&mut self, id: u32, rank: usize) {
        self.running.insert(Pid::from_raw(id.cast_signed()), rank);
    }

    pub fn wait_all(
        &mut self,
        launch: &Launch,
        mut restarts: Option<Restarts>,
        start: Start,
    ) -> nix::Result<ExitCode> {
        let mut escalation = if launch.keep_going { &[] } else { &ESCALATION[..] };
        while !self.running.is_empty() {
            let next = self.failure.zip(escalation.first());
            let timeout = match next.map(|((at, _), &(pause, signal))| (at + pause, signal)) {
                // A thread that started earlier, such as the GPU driver's, may swallow SIGCHLD.
                None => PollTimeout::from(250_u8),
                Some((due, signal)) if due <= Instant::now() => {
                    self.signal_all(signal);
                    self.escalated.add(signal);
                    escalation = &escalation[1..];
                    continue;
                }
                Some(_) => PollTimeout::from(50_u8),
            };
            poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], timeout)?;
            self.forward_signals()?;
            let successes = self.reap(launch);
            self.handle_failures(launch, (restarts.as_mut(), &successes), start);
            let Some(restarts) = &mut restarts else { continue };
            successes.into_iter().for_each(|rank| restarts.note_success(rank));
            let running = self.running_ranks();
            if restarts.are_all_late(&running) {
                for rank in self.failures.iter().map(|it| it.rank).chain(running) {
                    print_error(format_args!("the job has finished without the new rank {rank}"));
                }
                break;
            }
        }
        Ok(ExitCode::from(self.failure.map_or(0, |(_, status)| status)))
    }

    fn forward_signals(&mut self) -> nix::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo.cast_signed())?;
            // Signals from the terminal's keys already reach the whole process group.
            let from_keys = info.ssi_code == SI_KERNEL && signal != Signal::SIGHUP;
            self.is_interrupted |= signal == Signal::SIGINT;
            self.is_ending |= !self.ignored.contains(signal)
                && !matches!(signal, Signal::SIGCHLD | Signal::SIGUSR1 | Signal::SIGUSR2);
            if signal != Signal::SIGCHLD && !from_keys {
                self.signal_all(signal);
            }
        }
        Ok(())
    }

    /// Returns the ranks that have exited with status 0.
    fn reap(&mut self, launch: &Launch) -> Vec<usize> {
        let mut successes = Vec::new();
        while let Some((id, status)) = next_ended() {
            let Some(rank) = self.running.remove(&id) else { continue };
            let (code, what, should_report) = if libc::WIFSIGNALED(status) {
                let number = libc::WTERMSIG(status);
                let name = match Signal::try_from(number) {
                    Ok(ours) if self.escalated.contains(ours) => {
                        format!("{ours}, as another had failed")
                    }
                    Ok(signal) => signal.to_string(),
                    Err(_) => format!("signal {number}"),
                };
                (
                    128 + number,
                    format!("was ended by {name}"),
                    number != libc::SIGINT || !self.is_interrupted,
                )
            } else {
                let code = libc::WEXITSTATUS(status);
                (code, format!("exited with status {code}"), !launch.is_own)
            };
            let report = should_report.then(|| format!("rank {rank} {what}"));
            match code {
                0 => successes.push(rank),
                _ => self.failures.push(Failure { rank, status: code as u8, report }),
            }
        }
        successes
    }

    /// The `successes` that were reaped together with a failure may have come after it.
    fn handle_failures(
        &mut self,
        launch: &Launch,
        (mut restarts, successes): (Option<&mut Restarts>, &[usize]),
        start: Start,
    ) {
        for failure in std::mem::take(&mut self.failures) {
            let goes_on = !self.is_ending && (self.failure.is_none() || launch.keep_going);
            if let Some(restarts) = restarts.as_deref_mut().filter(|_| goes_on) {
                match restarts.judge(failure.rank, &[&self.running_ranks(), successes].concat()) {
                    Verdict::Restart(number) => {
                        let (report, limit) = (failure.report.unwrap_or_default(), restarts.limit);
                        print_error(format_args!("{report}; restarting it ({number} of {limit})"));
                        match start(failure.rank, Some(restarts)) {
                            Ok(id) => self.add(id, failure.rank),
                            Err(error) => {
                                cannot_start(&launch.command[0], &error);
                                self.failure.get_or_insert((Instant::now(), failure.status));
                            }
                        }
                        continue;
                    }
                    Verdict::Postpone => {
                        self.failures.push(failure);
                        continue;
                    }
                    Verdict::Fail => {}
                }
            }
            failure.report.into_iter().for_each(print_error);
            self.failure.get_or_insert((Instant::now(), failure.status));
        }
    }

    fn running_ranks(&self) -> Vec<usize> {
        self.running.values().copied().collect()
    }

    fn signal_all(&self, signal: Signal) {
        for &id in self.running.keys() {
            let _ = kill(id, signal);
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Reaps one child that has ended. nix's `waitpid` loses those that a real-time signal ended.
fn next_ended() -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: `status` is writable.
    let id = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    (id > 0).then_some((Pid::from_raw(id), status))
}

/// The ranks that are left, and the processes that we have inherited from the others.
fn children() -> Vec<Pid> {
    let list = fs::read_to_string(format!("/proc/self/task/{}/children", process::id()));
    list.unwrap_or_default().split_whitespace().flat_map(str::parse).map(Pid::from_raw).collect()
}

impl Drop for Supervisor {
    /// Kills every remaining process of a job that failed, or that replacements have missed.
    fn drop(&mut self) {
        if self.failure.is_none() && self.running.is_empty() {
            return;
        }
        self.signal_all(Signal::SIGKILL);
        let end = |id: &Pid| kill(*id, Signal::SIGKILL).and_then(|()| waitpid(*id, None)).is_ok();
        while children().into_iter().filter(end).count() > 0 {}
    }
}
