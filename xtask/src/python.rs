//! The tests of the Python package, and its comparison with Gloo.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::cargo::{self, cargo, count_tests};
use crate::dist::wheel::add_bindings;
use crate::install;
use crate::mps::Mps;
use crate::shell::{Run, command, empty_folder, target};
use crate::suite::Outcome;

const NEWEST_TORCH: &str = "2.16";
const OLDEST_TORCH: &str = "2.11";

#[derive(clap::Args)]
pub struct Args {
    /// The processes of the job
    #[arg(long, default_value_t = 2)]
    ranks: u32,
}

/// A Python that has PyTorch `version`, and the package with the binaries in `built`.
fn python(version: &str, built: &Path) -> Result<Command> {
    let packages = [&format!("torch=={version}.*"), "numpy", "pytest", "expecttest"];
    let environment = install::pip(&format!("ccl/torch-{version}"), &packages)?;
    let site = target("python")?;
    empty_folder(&site.join("ccl/bin"))?;
    add_bindings(built, &site.join("ccl"))?;
    fs::copy(built.join("ccl"), site.join("ccl/bin/ccl"))?;
    let mut python = command(environment.join("bin/python"));
    python.env("PYTHONPATH", site);
    Ok(python)
}

fn pytest(version: &str, marks: &str) -> Result<Command> {
    let mut pytest = python(version, &cargo::build_all()?)?;
    pytest.args(["-m", "pytest", "-q", "-p", "no:cacheprovider", "ccl-python/tests", "-m", marks]);
    Ok(pytest)
}

pub fn on_host() -> Result<Outcome> {
    count_tests(&mut pytest(NEWEST_TORCH, "not gpu")?)
}

pub fn on_oldest_torch() -> Result<Outcome> {
    count_tests(&mut pytest(OLDEST_TORCH, "not gpu")?)
}

pub fn on_gpu() -> Result<Outcome> {
    let mut pytest = pytest(OLDEST_TORCH, "gpu")?;
    let cupy = ["-m", "pip", "install", "--quiet", "cupy-cuda13x[ctk]==14.*"];
    command(pytest.get_program()).args(cupy).run()?;
    count_tests(Mps::start()?.serve(&mut pytest))
}

pub fn upstream() -> Result<Outcome> {
    let (built, mut totals) = (cargo::build_all()?, [0; 2]);
    for version in [OLDEST_TORCH, NEWEST_TORCH] {
        let outcome = count_tests(python(version, &built)?.arg("ccl-python/tests/upstream.py"))?;
        let Outcome::Ran { passed, failed } = outcome else { return Ok(outcome) };
        totals = [totals[0] + passed, totals[1] + failed];
    }
    Ok(Outcome::Ran { passed: totals[0], failed: totals[1] })
}

fn release_python() -> Result<Command> {
    cargo("build")?.args(["--release", "-p", "ccl", "-p", "ccl-python"]).run()?;
    python(NEWEST_TORCH, &target("release")?)
}

pub fn kills() -> Result<Outcome> {
    release_python()?.arg("ccl-python/tests/kills.py").run()?;
    Ok(Outcome::PASSED)
}

pub fn compare(args: &Args) -> Result<()> {
    let script = "ccl-python/benches/against_gloo.py";
    release_python()?.args([script, "--ranks", &args.ranks.to_string()]).run()
}
