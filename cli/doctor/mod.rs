//! `ccl doctor`: what will go wrong here, and how to fix it.

mod all_reduce;
mod finding;
#[cfg(feature = "gpu")]
mod gpu;
mod host;
mod job;
mod pairs;
mod variables;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use ccl::{Builder, Error, ErrorKind, Result, Settings};
use ccl_socket::system_error_with;
use ccl_socket::tcp::Obstacle;
use finding::{Finding, Level};
use host::Host;
use job::Job;

use crate::install_paths::InstallPaths;
use crate::launch::{self, Launch};
use crate::output::{Format, print};

/// How long a check may wait, unless `CCL_TIMEOUT` is set.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Short enough for a link that is stuck to fail with its cause, before that timeout.
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// How to print the findings
    #[arg(long, default_value = "text", ignore_case = true)]
    format: Format,
    /// Marks a rank that the command started itself, and says where it reports.
    #[arg(long, hide = true)]
    report_to: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let findings = match Settings::from_env() {
        Err(error) => {
            let others = Host::check(&Settings::default()).findings.into_iter();
            let others = others.filter(|it| it.topic != "settings" || it.level != Level::Ok);
            [Level::Failure.error("settings", &error)].into_iter().chain(others).collect()
        }
        Ok(mut settings) => {
            settings.timeout.get_or_insert(DEFAULT_TIMEOUT);
            if Settings::variable("CCL_PEER_TIMEOUT").is_none() {
                settings.peer_timeout = DEFAULT_PEER_TIMEOUT;
            }
            settings.exit_on_failure = false;
            let host = Host::check(&settings);
            match &args.report_to {
                Some(file) => return report_all_reduce(settings, &host, file),
                None if Builder::is_launched() => across_hosts(settings, host),
                None => on_this_host(host),
            }
        }
    };
    if !findings.is_empty() {
        print(&finding::render(&findings, args.format))?;
    }
    Ok(if has_failure(&findings) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn has_failure(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| finding.level == Level::Failure)
}

/// Adds the all-reduce checks. They run on one rank for each GPU, and at least two.
fn on_this_host(Host { mut findings, gpus, .. }: Host) -> Vec<Finding> {
    let run_ranks = || {
        let folder = launch::private_folder()?;
        let file = folder.path().join("findings");
        let command: [OsString; 4] = [
            InstallPaths::find()?.program.into(),
            "doctor".into(),
            "--report-to".into(),
            (&file).into(),
        ];
        let (ranks, command) = (gpus.max(2), &command);
        Launch { ranks, pin: false, keep_going: false, restart: None, command, is_own: true }
            .run()?;
        fs::read(file).ok().and_then(|bytes| finding::decode(&bytes)).ok_or_else(|| {
            let remedy = "see the messages above, and run `ccl bench`";
            Error::new(
                ErrorKind::PeerLost,
                "the ranks of the all-reduce check ended without a result",
                remedy,
            )
        })
    };
    findings.extend(run_ranks().unwrap_or_else(|it| vec![Level::Failure.error("all-reduce", &it)]));
    findings
}

fn report_all_reduce(settings: Settings, host: &Host, file: &Path) -> Result<ExitCode> {
    let findings = Job::join(settings).and_then(|job| all_reduce::run(&job, host));
    let findings = findings.unwrap_or_else(|it| vec![Level::Failure.error("all-reduce", &it)]);
    if Builder::local_rank() == Some(0) {
        fs::write(file, finding::encode(&findings)).map_err(|error| {
            let action = format_args!("write {}", file.display());
            system_error_with(action, error, "set TMPDIR to a folder with room")
        })?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Rank 0 reports for all. Ranks that fail in bootstrap each report for themselves.
fn across_hosts(settings: Settings, host: Host) -> Vec<Finding> {
    let job = match Job::join(settings) {
        Ok(job) => job,
        Err(error) => return [host.findings, vec![job_failure(&error)]].concat(),
    };
    let mut findings = host.findings.clone();
    let mut check = || {
        findings = job.share_findings(&host.findings)?;
        findings.extend(pairs::run(&job)?);
        findings.extend(all_reduce::run(&job, &host)?);
        Ok::<_, Error>(())
    };
    if let Err(error) = check() {
        let mut failure = job_failure(&error);
        let known = error.peer().filter(|&peer| peer < job.hosts.len());
        failure.hosts.extend(known.map(|peer| job.name(peer)));
        findings.push(failure);
    }
    if job.comm.rank() == 0 { findings } else { Vec::new() }
}

/// The topic is the likely cause.
fn job_failure(error: &Error) -> Finding {
    let topic = match Obstacle::of_remedy(error.remedy()) {
        Some(Obstacle::Firewall) => "firewall",
        Some(Obstacle::Mtu) => "MTU",
        Some(Obstacle::NoRoute) => "interfaces",
        _ => "job",
    };
    Level::Failure.error(topic, error)
}
