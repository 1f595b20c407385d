//! Runs the suites that only compile beside the others, which leave the cores idle much of the time.

use std::fs::{self, File};
use std::process;

use anyhow::{Context, Result};

use crate::report::Report;
use crate::shell::{command, target};
use crate::suite::Suite;
use crate::{cargo, lint};

/// Installs what those suites need, so that no two installers run at once.
pub fn prepare() -> Result<()> {
    cargo::install_build_packages()?;
    lint::install_clippy()
}

/// Runs `suite` in a process of its own, and gives its output too.
pub fn run(suite: &Suite) -> Result<(String, Report)> {
    // Cargo locks its folder, so in the usual one the other suites would have to wait.
    let folder = target("background")?;
    let path = folder.join("output");
    let file = File::create(&path)?;
    // At idle priority it takes no time from tests that have deadlines.
    let mut child = command("chrt");
    // Not `current_exe`, which a build of the workspace may have replaced by now.
    child.args(["--idle", "0", &format!("/proc/{}/exe", process::id()), "test", suite.name]);
    // Nothing here runs a kernel, and the suite `rust` compiles them.
    child.env("CARGO_TARGET_DIR", folder).env("NVCC", "true").env_remove("CCL_CUDA_ARCHS");
    let status =
        child.stdout(file.try_clone()?).stderr(file).status().context("cannot run chrt")?;
    let output = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    let parts = Report::split_off(&output).filter(|(_, it)| status.success() == (it.failed == 0));
    let (output, report) = parts.with_context(|| format!("it ended with {status}:\n{output}"))?;
    Ok((output.to_owned(), report))
}
