//! Tasks for people who work on ccl. Run them as `cargo xtask TASK`.

mod background;
mod bare;
mod c_interface;
mod cargo;
mod chaos;
mod compare;
mod compatibility;
mod dependents;
mod dist;
mod features;
mod gpu;
mod guest;
mod host;
mod install;
mod launchers;
mod layers;
mod lint;
mod mps;
mod network;
mod outside;
mod python;
mod report;
mod shell;
mod simulator;
mod suite;
mod suites;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Tasks for people who work on ccl
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, and run them
    Test(test::Args),
    /// Run a program in an emulated machine that has Soft-RoCE NICs
    Guest(guest::Args),
    /// Tell what happens in one job of the deterministic simulator
    Replay(simulator::Args),
    /// Build the archive and the Python wheel, in target/dist
    Dist,
    /// Build a wheel with what this machine has, as `pip install` does
    Wheel(dist::local::Args),
    /// Kill ranks at random while their job shrinks and grows, and time its recovery
    Chaos(chaos::Args),
    /// Time ccl and its peers side by side
    #[command(subcommand)]
    Compare(compare::Comparison),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(args) => test::run(&args),
        Task::Guest(args) => guest::run(&args),
        Task::Replay(args) => simulator::replay(&args),
        Task::Dist => dist::run(),
        Task::Wheel(args) => dist::local::run(&args),
        Task::Chaos(args) => chaos::run(&args),
        Task::Compare(comparison) => compare::run(&comparison),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
