//! Checks that read the source.

use anyhow::Result;

use crate::cargo::{plain, workspace};
use crate::install;
use crate::shell::{Run, command, root};
use crate::test::Outcome;

pub fn rustfmt() -> Result<Outcome> {
    install::rust_component("rustfmt", "fmt")?;
    plain("fmt").args(["--all", "--check"]).run()?;
    Ok(Outcome::PASSED)
}

pub fn clippy() -> Result<Outcome> {
    install::rust_component("clippy", "clippy")?;
    workspace("clippy")?.args(["--all-targets", "--", "-D", "warnings"]).run()?;
    Ok(Outcome::PASSED)
}

pub fn rustdoc() -> Result<Outcome> {
    workspace("doc")?.arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    Ok(Outcome::PASSED)
}

/// Runs ruff on all Python files, and mypy on those that are not tests.
pub fn python() -> Result<Outcome> {
    let tools = install::python_tools()?;
    let ruff = || {
        let mut ruff = command(tools.join("ruff"));
        ruff.env("RUFF_NO_CACHE", "true");
        ruff
    };
    let files = ruff().args(["check", "--show-files"]).read()?;
    let files: Vec<_> = files.lines().filter(|file| file.ends_with(".py")).collect();
    if files.is_empty() {
        return Ok(Outcome::Ran { passed: 0, failed: 0 });
    }
    ruff().arg("check").run()?;
    ruff().args(["format", "--check"]).run()?;
    let is_test = |file: &str| {
        let within = file.strip_prefix(&*root().to_string_lossy()).unwrap_or(file);
        within.contains("/tests/")
    };
    for file in files.into_iter().filter(|file| !is_test(file)) {
        command(tools.join("mypy")).args(["--strict", "--cache-dir=/dev/null", file]).run()?;
    }
    Ok(Outcome::PASSED)
}
