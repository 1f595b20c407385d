//! `ccl status`: shows running jobs from outside.

use std::process::ExitCode;

use ccl::{Error, ErrorKind, Result};

use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// Show only the communicators that this process has a rank in
    #[arg(value_name = "PID")]
    process: Option<u32>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let communicators = ccl::running_communicators(args.process)?;
    if communicators.is_empty() {
        let place = args.process.map_or("on this host".into(), |id| format!("in process {id}"));
        return Err(Error::new(
            ErrorKind::Unavailable,
            format_args!("no rank of yours is running {place}"),
            "run this as the job's user, on the host and in the container of one of its ranks",
        ));
    }
    print(&communicators.join("\n")).map(|_| ExitCode::SUCCESS)
}
