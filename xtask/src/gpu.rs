//! The GPU tests, on a real GPU or on the emulated one.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::mps::Mps;
use crate::shell::{Run, command, target};
use crate::suite::Outcome;
use crate::{cargo, install};

fn tests() -> Result<Command> {
    let mut cargo = cargo::workspace("test")?;
    cargo.args(["--test", "gpu", "--", "--ignored"]);
    Ok(cargo)
}

pub fn test() -> Result<Outcome> {
    test_on_gpu(tests()?)
}

/// A newer GPU's driver compiles the PTX that the build has beside Pascal's code.
pub fn test_as_pascal() -> Result<Outcome> {
    let mut tests = tests()?;
    tests.env("CCL_CUDA_ARCHS", "61");
    test_on_gpu(tests)
}

fn test_on_gpu(mut tests: Command) -> Result<Outcome> {
    let mps = Mps::start()?;
    tests.args(["--skip", "emulated_only::"]);
    cargo::count_tests(mps.serve(&mut tests))
}

/// Builds the emulated GPU's driver, and gives the folder to put in `LD_LIBRARY_PATH`.
pub fn emulated_driver() -> Result<PathBuf> {
    install::apt(&["g++", "make"])?;
    let folder = target("emulated-gpu")?;
    let mut make = command("make");
    make.args(["-sj4", "-C", "tests/emulated-gpu"]);
    make.env("NVCC", install::nvcc()?).env("OUT", &folder).run()?;
    Ok(folder)
}

/// This checks the logic of kernels and host code, and says nothing about a real GPU.
pub fn test_emulated() -> Result<Outcome> {
    let mut tests = tests()?;
    tests.args(["--skip", "above_32_bits"]);
    // Whether emulated hosts warn of unused verbs must not depend on what the real one has.
    tests.env("NCCL_IB_DISABLE", "1");
    cargo::count_tests(tests.env("LD_LIBRARY_PATH", emulated_driver()?))
}
