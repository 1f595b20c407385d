//! The `ccl` command.

mod launch;
mod output;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Collective communication between GPUs and CPUs, on one host or a cluster
#[derive(Parser)]
#[command(name = "ccl", version)]
enum Command {
    /// Start a program as the ranks of a job on this host
    Run(run::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(args) => run::run(&args),
    };
    result.unwrap_or_else(|error| {
        output::complain(error);
        ExitCode::FAILURE
    })
}
