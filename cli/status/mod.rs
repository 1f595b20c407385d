//! `ccl status`: shows running jobs from outside.

mod json;
mod prometheus;
mod sample;
mod slowest;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use ccl::{Result, RunningCommunicator};

use self::sample::{Sample, View};
use crate::output::{Replacement, print};
use crate::running::{each, none_running, seconds};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Prometheus,
}

#[derive(clap::Args)]
pub struct Args {
    /// Show only the communicators that this process has a rank in
    #[arg(value_name = "PID")]
    process: Option<u32>,
    /// JSON is one line for each report
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
    /// Report again after each interval, until interrupted
    #[arg(long)]
    watch: bool,
    /// The time over which the slowest rank is found. It should span several of the job's steps
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "1")]
    interval: f64,
    /// Replace this file with each report, in one step, as a node exporter needs
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // A file is emptied when its job has ended, so that no old figures stay in it.
    let needs_ranks = !args.watch && args.output.is_none();
    let mut communicators = Vec::new();
    let mut due = Instant::now();
    let mut earlier = sample(&mut communicators, args.process)?;
    loop {
        if needs_ranks && earlier.is_empty() {
            return Err(none_running(args.process));
        }
        due = Instant::now().max(due + Duration::from_secs_f64(args.interval));
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let mut latest = sample(&mut communicators, args.process)?;
        if needs_ranks && latest.is_empty() {
            // The job has just ended.
            latest = std::mem::take(&mut earlier);
        }
        let view = |sample| View::new(sample, &earlier);
        if !report(args, &latest.iter().map(view).collect::<Vec<_>>())? || !args.watch {
            return Ok(ExitCode::SUCCESS);
        }
        earlier = latest;
    }
}

/// Brings `known` up to date, and asks all of them.
fn sample(known: &mut Vec<RunningCommunicator>, process: Option<u32>) -> Result<Vec<Sample>> {
    // One that is known remembers which of its ranks answers.
    let keep = |found: RunningCommunicator| {
        known.iter().position(|it| it.id == found.id).map_or(found, |at| known.swap_remove(at))
    };
    *known = RunningCommunicator::all(process)?.into_iter().map(keep).collect();
    Ok(each(known, Sample::take).into_iter().flatten().collect())
}

/// Returns whether anyone still reads the reports.
fn report(args: &Args, views: &[View<'_>]) -> Result<bool> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    let report = match args.format {
        Format::Text if views.is_empty() => format!("{}\n", none_running(args.process).problem()),
        Format::Text => text::report(views),
        Format::Json => json::report(views),
        Format::Prometheus => prometheus::report(views),
    };
    match &args.output {
        Some(path) => {
            Replacement::open(path)?.write(|file| file.write_all(report.as_bytes())).map(|()| true)
        }
        None if !args.watch || args.format == Format::Json => print(&report),
        None if io::stdout().is_terminal() => print(&format!("{CLEAR_SCREEN}{report}")),
        None => print(&format!("{report}\n")),
    }
}
