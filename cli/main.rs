//! The `ccl` command.

mod bench;
mod check_transport;
mod doctor;
mod duplicate;
mod exec;
mod hardware;
mod info;
mod install_paths;
mod launch;
mod model;
mod output;
mod run;
mod running;
mod status;
mod trace;
mod tune;

use std::process::ExitCode;

use clap::Parser;

/// Collective communication between GPUs and CPUs, on one host or a cluster
#[derive(Parser)]
#[command(name = "ccl", version)]
enum Command {
    /// Time collectives and check their results
    Bench(bench::Args),
    /// Show which algorithm a call gets on a described cluster, and why
    Plan(model::plan::Args),
    /// Time a collective on a modelled cluster of any size
    Simulate(model::simulate::Args),
    /// Measure a job's links and algorithms, and write a file for CCL_CONFIG
    Tune(tune::Args),
    /// Start a program as the ranks of a job on this host
    Run(run::Args),
    /// Show what the ranks of your running jobs are doing, who is holding up whom, and which is slow
    Status(status::Args),
    /// Record your running jobs for some seconds, into a file for Perfetto
    Trace(trace::Args),
    /// Run a program on ccl in place of NCCL
    Exec(exec::Args),
    /// Show this installation, every NCCL on this machine, and its GPUs and NICs
    Info(info::Args),
    /// Find what would go wrong here or across a job's hosts, and how to fix it
    Doctor(doctor::Args),
    /// Run the conformance suite on a transport
    CheckTransport(check_transport::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    ccl::init_logger();
    let result = match command {
        Command::Bench(args) => bench::run(&args),
        Command::Plan(args) => model::plan::run(&args),
        Command::Simulate(args) => model::simulate::run(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Exec(args) => exec::run(&args),
        Command::Info(args) => info::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::CheckTransport(args) => check_transport::run(&args),
    };
    result.unwrap_or_else(|error| {
        output::print_error(error);
        ExitCode::FAILURE
    })
}
