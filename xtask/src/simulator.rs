//! The long runs of the deterministic simulator. The `rust` suite has a share of them.

use anyhow::Result;

use crate::cargo::{count_tests, plain};
use crate::suite::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// The seed that a failing test named
    seed: u64,
}

/// Runs the simulator's ignored tests that `filter` picks.
fn ignored(filter: &[&str], seed: Option<u64>) -> Result<Outcome> {
    let mut test = plain("test");
    test.args(["--package", "ccl-core", "--features", "simulator", "--lib"]);
    test.envs(seed.map(|seed| ("REPLAY", seed.to_string())));
    count_tests(test.args(["--", "--ignored", "--nocapture"]).args(filter))
}

pub fn test() -> Result<Outcome> {
    ignored(&["simulator::", "--skip", "::replay"], None)
}

pub fn replay(args: &Args) -> Result<()> {
    let outcome = ignored(&["simulator::tests::replay"], Some(args.seed))?;
    anyhow::ensure!(outcome == Outcome::PASSED, "seed {} violates an invariant", args.seed);
    Ok(())
}
