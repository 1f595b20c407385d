//! `cargo xtask chaos`: kills the ranks of a job or disturbs their network at random, while they
//! recover.

use std::ffi::OsString;
use std::process::Stdio;

use anyhow::{Result, ensure};

use crate::cargo;
use crate::shell::{Run, command, target};
use crate::suite::Outcome;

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

/// A few faults of the network, with the build that the other tests use.
pub fn test_network() -> Result<Outcome> {
    if let Some(skipped) = crate::network::prepare_hosts()? {
        return Ok(skipped);
    }
    let words = ["--bench", "failures", "--", "chaos", "--faults=24", "--jobs=8"];
    cargo::workspace("test")?.args(words).run().map(|()| Outcome::PASSED)
}

/// A few kills and the example, with the build that the other tests use.
pub fn test() -> Result<Outcome> {
    for transport in ["shm", "tcp"] {
        let words = ["--bench", "failures", "--", "chaos", "--kills=30", "--transport", transport];
        cargo::workspace("test")?.args(words).run()?;
    }
    for root in ["file", "address"] {
        let words = ["--bench", "failures", "--", "chaos", "--kills=20", "--restart", root];
        cargo::workspace("test")?.args(words).run()?;
    }
    cargo::workspace("build")?.args(["--bins", "--tests", "--example", "elastic"]).run()?;
    let built = target("debug")?;
    let mut job = command(built.join("ccl"));
    job.args(["run", "-n", "4", "--restart", "1", "--"]).arg(built.join("examples/elastic"));
    let ended = job.stderr(Stdio::inherit()).output()?;
    let output = String::from_utf8(ended.stdout)?;
    let has_recovered = output.contains("3 ranks") && output.matches("4 ranks").count() == 2;
    let is_right = ended.status.success() && output.ends_with("y = 3.000 x + 1.000\n");
    ensure!(has_recovered && is_right, "the example printed {output}");
    Ok(Outcome::Ran { passed: 5, failed: 0 })
}
