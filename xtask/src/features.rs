//! Checks that the `ccl` crate builds whichever features are picked.

use std::fs;

use anyhow::{Result, ensure};

use crate::cargo::{cargo, plain};
use crate::shell::{Run, root};
use crate::suite::Outcome;

const COMMAND_LINE_CRATES: [&str; 5] = ["clap", "console", "indicatif", "serde_json", "tempfile"];

fn features() -> Result<Vec<String>> {
    let manifest = fs::read_to_string(root().join("Cargo.toml"))?;
    let table = manifest.lines().skip_while(|line| *line != "[features]").skip(1);
    let names =
        table.take_while(|line| !line.starts_with('[')).filter_map(|it| it.split_once(" = ["));
    Ok(names.map(|(name, _)| name.to_owned()).filter(|name| name != "default").collect())
}

fn check(features: &str) -> Result<()> {
    println!("features: [{features}]");
    let options = ["--quiet", "--locked", "--package", "ccl", "--no-default-features"];
    cargo("clippy")?.args(options).args(["--features", features, "--", "-D", "warnings"]).run()
}

/// The other suites turn every feature on, so this one turns them off.
pub fn few() -> Result<Outcome> {
    let mut library = features()?;
    library.retain(|name| name != "cli");
    let mut tree = plain("tree");
    tree.args(["--locked", "--package", "ccl", "--no-default-features", "--prefix", "none"]);
    let tree = tree.args(["--edges", "normal", "--features", &library.join(",")]).read()?;
    for name in tree.lines().filter_map(|line| line.split(' ').next()) {
        ensure!(!COMMAND_LINE_CRATES.contains(&name), "the library depends on {name}");
    }
    let sets = ["", "cli", "default"];
    sets.into_iter().try_for_each(check)?;
    Ok(Outcome::Ran { passed: 1 + sets.len(), failed: 0 })
}

pub fn every_combination() -> Result<Outcome> {
    let features = features()?;
    ensure!(!features.is_empty(), "Cargo.toml lists no features");
    for set in 0..1 << features.len() {
        let chosen = features.iter().enumerate().filter(|(bit, _)| set >> bit & 1 == 1);
        check(&chosen.map(|(_, name)| name.as_str()).collect::<Vec<_>>().join(","))?;
    }
    Ok(Outcome::Ran { passed: 1 << features.len(), failed: 0 })
}
