//! The crates in `examples`, which use ccl from outside the workspace.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::cargo::{self, count_tests};
use crate::shell::{Run, command, root, target};
use crate::suite::Outcome;

/// Makes `cargo` work on the example `name`, whose formatting this checks first.
fn in_example(name: &str, mut cargo: Command) -> Result<Command> {
    let folder = root().join("examples").join(name);
    cargo::copy_lock_file(&folder)?;
    cargo::plain("fmt").arg("--check").current_dir(&folder).run()?;
    cargo.arg("--target-dir").arg(target("")?).current_dir(folder);
    Ok(cargo)
}

pub fn test(name: &str) -> Result<Outcome> {
    count_tests(&mut in_example(name, cargo::plain("test"))?)
}

fn build(name: &str, cargo: Command) -> Result<PathBuf> {
    in_example(name, cargo)?.run()?;
    Ok(target("debug")?.join(format!("ccl-{name}")))
}

/// Runs `program` as the ranks of a job. It checks its own results.
fn run_ranks(ranks: &str, program: PathBuf) -> Result<Outcome> {
    let mut ccl = command(cargo::build_all()?.join("ccl"));
    ccl.args(["run", "-n", ranks]).arg(program).env("CCL_TIMEOUT", "120").run()?;
    Ok(Outcome::PASSED)
}

pub fn no_std() -> Result<Outcome> {
    command("timeout").arg("120").arg(build("no-std", cargo::plain("build"))?).run()?;
    Ok(Outcome::PASSED)
}

pub fn candle() -> Result<Outcome> {
    run_ranks("3", build("candle-training", cargo::plain("build"))?)
}

/// It has no `[patch]`, so it also shows that the `cuda` feature works on cust as published.
pub fn cudarc() -> Result<Outcome> {
    // cust needs only libcuda.so from a toolkit. A linker script that names the driver will do.
    fs::write(target("toolkit/lib64")?.join("libcuda.so"), "INPUT(libcuda.so.1)\n")?;
    let mut cargo = cargo::cargo("build")?;
    cargo.env("CUDA_LIBRARY_PATH", target("toolkit")?);
    run_ranks("2", build("cudarc-buffers", cargo)?)
}
