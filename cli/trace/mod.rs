//! `ccl trace`: records running jobs into a file for Perfetto.

mod clocks;
mod file;
mod recording;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use ccl::{Error, ErrorKind, Result, RunningCommunicator};
use ccl_core::MAX_SPANS;

use self::recording::Recording;
use crate::output::{Replacement, print, print_error};
use crate::running::{each, none_running, seconds};

#[derive(clap::Args)]
pub struct Args {
    /// Record only the communicators that this process has a rank in
    #[arg(value_name = "PID")]
    process: Option<u32>,
    /// How long to record
    #[arg(short, long, value_parser = seconds, default_value = "3")]
    seconds: f64,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "ccl-trace.json")]
    output: PathBuf,
    /// The most calls and waits of each rank [default: 500,000 over the number of ranks, or 1,000]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=MAX_SPANS as i64))]
    max_events: Option<u32>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // A bad path should not wait for the recording, nor an interrupt leave a draft behind.
    Replacement::open(&args.output)?;
    let (duration, most) = (Duration::from_secs_f64(args.seconds), args.max_events);
    let mut recordings = Vec::new();
    let mut communicators = RunningCommunicator::all(args.process)?;
    let mut silence = None;
    for (recording, communicator) in
        each(&mut communicators, Recording::prepare).into_iter().zip(communicators)
    {
        match recording {
            Ok(recording) => recordings.push((recording, communicator)),
            Err(reason) => silence = reason.inspect(|it| print_error(it)).or(silence),
        }
    }
    if recordings.is_empty() {
        let remedy = "see `ccl status`";
        let silent = |_| Error::new(ErrorKind::Unavailable, "no rank can be asked", remedy);
        return Err(silence.map_or_else(|| none_running(args.process), silent));
    }
    recording::record(&mut recordings, duration, most);
    let recordings: Vec<_> = recordings.into_iter().map(|(recording, _)| recording).collect();
    recordings.iter().flat_map(Recording::warnings).for_each(print_error);
    Replacement::open(&args.output)?.write(|out| file::write(&recordings, out))?;
    let tracks = || recordings.iter().flat_map(|it| it.ranks.values());
    let events: usize = tracks().map(|rank| rank.spans.len()).sum();
    let error = tracks().map(|rank| rank.clock.error()).max().unwrap_or(0).div_ceil(1000);
    let aligned = (error > 0).then(|| format!(", with hosts' clocks aligned within {error} us"));
    print(&format!(
        "wrote {events} calls and waits of {} ranks to {}{}; open it in Perfetto\n",
        tracks().count(),
        args.output.display(),
        aligned.unwrap_or_default(),
    ))?;
    Ok(ExitCode::SUCCESS)
}
