//! The `ccl` command.

mod bench;
mod launch;
mod output;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Collective communication between GPUs and CPUs, on one host or a cluster
#[derive(Parser)]
#[command(name = "ccl", version)]
enum Command {
    /// Time collectives and check their results
    Bench(bench::Args),
    /// Start a program as the ranks of a job on this host
    Run(run::Args),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Bench(args) => bench::run(&args),
        Command::Run(args) => run::run(&args),
    };
    result.unwrap_or_else(|error| {
        output::complain(error);
        ExitCode::FAILURE
    })
}
