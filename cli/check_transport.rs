//! `ccl check-transport`: runs the conformance suite on a transport.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use ccl::transports::Catalog;
use ccl::{Error, Result, Settings};
use ccl_core::conformance::Suite;
use ccl_socket::system_error_with;
use clap::builder::PossibleValuesParser;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::alarm;

use crate::{hardware, output};

/// A check that lasts this many timeouts is blocked in a method of the transport.
const STUCK_AFTER: u32 = 10;

#[derive(clap::Args)]
pub struct Args {
    /// A built-in transport, or one from CCL_PLUGINS or NCCL_NET_PLUGIN
    name: String,
    /// Seconds to wait for something that must happen
    #[arg(long = "patience", visible_alias = "timeout", value_name = "SECONDS")]
    #[arg(default_value = "20", value_parser = clap::value_parser!(u32).range(1..=86_400))]
    timeout: u32,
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
        Some(check) => run_in_this_process(&catalog, name, check, args.timeout)?,
        None => {
            // Report a missing device or library once, and not from every check.
            hardware::try_transport(&catalog, name)?;
            run_each_in_a_process(name, args.timeout)?
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_in_this_process(catalog: &Catalog, name: &str, check: &str, timeout: u32) -> Result<bool> {
    let _ = set_pdeathsig(Signal::SIGKILL);
    alarm::set(timeout * STUCK_AFTER);
    let suite = Suite::new(|identity| catalog.open(name, identity));
    // SAFETY: this process has one thread, and the check that forks has opened no transport yet.
    let suite = unsafe { suite.with_patience(Duration::from_secs(timeout.into())).with_fork() };
    let report = suite.run_where(|it| it == check);
    output::print(&report.to_string())?;
    Ok(report.passed())
}

/// Each check has a process of its own, so a transport that crashes or blocks fails only that one.
fn run_each_in_a_process(name: &str, timeout: u32) -> Result<bool> {
    let spawn_error =
        |cause| system_error_with("start a process for a check", cause, "run one with --only");
    let (mut failed, mut skipped) = (0, 0);
    for check in Suite::checks() {
        let mut command = Command::new(env::current_exe().map_err(spawn_error)?);
        command.args(["check-transport", "--only", check, "--patience", &timeout.to_string()]);
        let ended = command.args(["--", name]).stderr(Stdio::inherit()).output();
        let ended = ended.map_err(spawn_error)?;
        let line: String = match ended.status.code() {
            Some(0 | 1) if !ended.stdout.is_empty() => {
                String::from_utf8_lossy(&ended.stdout).into()
            }
            _ if ended.status.signal() == Some(Signal::SIGALRM as i32) => {
                format!("FAILED   {check}: it never ended, so a method of the transport blocks\n")
            }
            _ => format!("FAILED   {check}: the transport ended the process ({})\n", ended.status),
        };
        failed += usize::from(!ended.status.success() || ended.stdout.is_empty());
        skipped += usize::from(line.starts_with("skipped"));
        if !output::print(&line)? {
            break;
        }
    }
    let (all, rest) = (Suite::checks().count(), format!(", and {skipped} were skipped"));
    let rest = if skipped > 0 { &*rest } else { "" };
    output::print(&format!("\n{name}: {failed} of {all} checks failed{rest}\n"))?;
    Ok(failed == 0)
}
