//! Starts the ranks of a job on this host.

mod cores;
mod environment;
mod restarts;
mod supervisor;

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::{env, io};

use ccl::Result;
use ccl_socket::{system_error, system_error_with};
use clap::builder::RangedU64ValueParser;
use environment::Environment;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, getppid};
use restarts::Restarts;
use supervisor::Supervisor;

use crate::output::print_error;

/// A larger count is almost certainly a mistake.
const MAX_LOCAL_RANKS: u64 = 4096;

/// Parses a number of ranks on one host.
pub fn rank_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_LOCAL_RANKS)
}

/// Runs this very command line as each of `ranks` processes.
pub fn respawn(ranks: usize, pin: bool) -> Result<ExitCode> {
    let program = env::current_exe().map_err(|error| system_error("find this program", error))?;
    let command: Vec<_> = [program.into()].into_iter().chain(env::args_os().skip(1)).collect();
    Launch { ranks, pin, keep_going: false, restart: None, command: &command, is_own: true }.run()
}

/// A job on this host.
pub struct Launch<'a> {
    pub ranks: usize,
    pub pin: bool,
    /// Whether the other ranks go on when one fails.
    pub keep_going: bool,
    /// How many times in all a rank that fails is started again.
    pub restart: Option<usize>,
    /// The program and its arguments.
    pub command: &'a [OsString],
    /// Whether the ranks are this program. They then print their own errors, so that the launcher
    /// need not report their exit status.
    pub is_own: bool,
}

impl Launch<'_> {
    /// Runs the job to its end, and gives the status of the first rank that failed and was not
    /// started again.
    pub fn run(&self) -> Result<ExitCode> {
        let mut supervisor =
            Supervisor::new().map_err(|error| system_error("watch for signals", error))?;
        let cores = self.pin.then(cores::in_order).transpose();
        let cores = cores.map_err(|error| system_error("list the cores", error))?;
        let folder = private_folder()?;
        let environment = match self.is_own {
            true => Environment::private(self.ranks, folder.path()),
            false => Environment::for_user(self.ranks, folder.path(), self.restart.is_some()),
        };
        let restarts = self.restart.map(|limit| Restarts::new(limit, self.ranks, folder.path()));
        if restarts.is_some() {
            let variables = environment.describe();
            print_error(format_args!(
                "to replace a rank by hand, set its CCL_RANK and {variables}"
            ));
        }
        let start = |rank: usize, restarts: Option<&Restarts>| {
            let mut command = Command::new(&self.command[0]);
            environment.apply(command.args(&self.command[1..]), rank);
            if let Some(restarts) = restarts {
                command.env("CCL_RUN_PROGRESS", restarts.new_progress_file(rank)?);
            }
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            configure_child(&mut command, cores.as_ref().map(|cores| cores[rank % cores.len()]));
            command.spawn().map(|child| child.id())
        };
        for rank in 0..self.ranks {
            match start(rank, restarts.as_ref()) {
                Ok(id) => supervisor.add(id, rank),
                Err(error) => return Ok(cannot_start(&self.command[0], &error)),
            }
        }
        let status = supervisor.wait_all(self, restarts, &start);
        status.map_err(|error| system_error("wait for the ranks", error))
    }
}

/// Says that `program` did not start, and gives the status that a shell would.
pub fn cannot_start(program: &OsString, error: &io::Error) -> ExitCode {
    let (status, remedy) = match error.kind() {
        io::ErrorKind::NotFound => (127, "give its path, or add its folder to PATH"),
        _ => (126, "check its permissions, and the limit on processes"),
    };
    print_error(format_args!("cannot start `{}`: {error}; {remedy}", program.display()));
    ExitCode::from(status)
}

/// The root file holds the job's secret, so no other user may get at it.
pub fn private_folder() -> Result<tempfile::TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("ccl-").permissions(Permissions::from_mode(0o700)).tempdir().map_err(|error| {
        let remedy = "set TMPDIR to a folder that you can write to";
        system_error_with("make a folder for the rendezvous file", error, remedy)
    })
}

/// Makes the child die with us even if we get `SIGKILL`, and pins it to `core`.
fn configure_child(command: &mut Command, core: Option<CpuSet>) {
    let launcher = getpid();
    let prepare = move || {
        set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != launcher {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        core.map_or(Ok(()), |core| sched_setaffinity(Pid::from_raw(0), &core))?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes system calls only, and takes no lock and no memory.
    unsafe { command.pre_exec(prepare) };
}
