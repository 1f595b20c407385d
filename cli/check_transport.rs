//! `ccl check-transport`: runs the conformance suite on a transport.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use ccl::transports::{Catalog, Identity};
use ccl::{Error, Result, Settings};
use ccl_core::conformance::Suite;
use ccl_socket::system_error_with;
use clap::builder::PossibleValuesParser;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::alarm;

use crate::output;

/// A check that lasts this many times its patience is stuck in a call of the transport's.
const STUCK_AFTER: u32 = 10;

#[derive(clap::Args)]
pub struct Args {
    /// A built-in transport, or one from CCL_PLUGINS or NCCL_NET_PLUGIN
    name: String,
    /// Seconds to wait for something that must happen
    #[arg(long, default_value = "20", value_parser = clap::value_parser!(u32).range(1..=86_400))]
    patience: u32,
    /// Run one check, in this process, as for a debugger
    #[arg(long, value_name = "CHECK", value_parser = PossibleValuesParser::new(Suite::checks()))]
    only: Option<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let catalog = Catalog::load(&Settings::from_env()?)?;
    let name = args.name.trim();
    if !catalog.names().any(|known| known.eq_ignore_ascii_case(name)) {
        let known = catalog.names().collect::<Vec<_>>().join(", ");
        let remedy = format_args!("choose from: {known}, or load it with CCL_PLUGINS");
        return Err(Error::invalid(format_args!("there is no transport `{name}`"), remedy));
    }
    let passed = match &args.only {
        Some(check) => run_here(&catalog, name, check, args.patience)?,
        None => {
            // What this host lacks is then said once, and not by every check.
            catalog.open(name, &Identity::new(0, 2, [0; 16], random_secret()))?;
            run_each_apart(name, args.patience)?
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn random_secret() -> [u8; 16] {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).expect("Linux has random numbers");
    secret
}

fn run_here(catalog: &Catalog, name: &str, check: &str, patience: u32) -> Result<bool> {
    let _ = set_pdeathsig(Signal::SIGKILL);
    alarm::set(patience * STUCK_AFTER);
    let suite = Suite::new(|identity| catalog.open(name, identity));
    // SAFETY: this process has one thread, and the check that forks has opened no transport yet.
    let suite = unsafe { suite.with_patience(Duration::from_secs(patience.into())).with_fork() };
    let report = suite.run_where(|it| it == check);
    output::print(&report.to_string())?;
    Ok(report.passed())
}

/// Each check has a process of its own, so a transport that crashes or blocks fails only that one.
fn run_each_apart(name: &str, patience: u32) -> Result<bool> {
    let unstarted =
        |cause| system_error_with("start a process for a check", cause, "run one with --only");
    let mut failed = 0;
    for check in Suite::checks() {
        let mut command = Command::new(env::current_exe().map_err(unstarted)?);
        command.args(["check-transport", "--only", check, "--patience", &patience.to_string()]);
        let ended = command.args(["--", name]).stderr(Stdio::inherit()).output();
        let ended = ended.map_err(unstarted)?;
        let line = match ended.status.code() {
            Some(0 | 1) if !ended.stdout.is_empty() => {
                String::from_utf8_lossy(&ended.stdout).into()
            }
            _ if ended.status.signal() == Some(Signal::SIGALRM as i32) => {
                format!("FAILED   {check}: it never ended, so a method of the transport blocks\n")
            }
            _ => format!("FAILED   {check}: the transport ended the process ({})\n", ended.status),
        };
        failed += usize::from(!ended.status.success() || ended.stdout.is_empty());
        if !output::print(&line)? {
            break;
        }
    }
    output::print(&format!("\n{name}: {failed} of {} checks failed\n", Suite::checks().count()))?;
    Ok(failed == 0)
}
