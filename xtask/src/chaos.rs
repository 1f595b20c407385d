//! `cargo xtask chaos`: kills the ranks of a job at random, while it shrinks and grows.

use std::ffi::OsString;

use anyhow::Result;

use crate::cargo;
use crate::shell::Run;
use crate::test::Outcome;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Passed on to the benchmark, whose --help lists them
    #[arg(allow_hyphen_values = true)]
    options: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    cargo::plain("bench").args(["--bench", "failures", "--", "chaos"]).args(&args.options).run()
}

/// A few kills, with the build that the other tests use.
pub fn test() -> Result<Outcome> {
    for transport in ["shm", "tcp"] {
        let words = ["--bench", "failures", "--", "chaos", "--kills=30", "--transport", transport];
        cargo::workspace("test")?.args(words).run()?;
    }
    Ok(Outcome::Ran { passed: 2, failed: 0 })
}
