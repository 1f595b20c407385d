//! Checks that read the source.

use anyhow::Result;

use crate::cargo::{plain, workspace};
use crate::install;
use crate::shell::{Run, command, root};
use crate::suite::Outcome;

/// Adds a part of the toolchain, such as clippy, unless `cargo SUBCOMMAND` works.
fn install_component(name: &str, subcommand: &str) -> Result<()> {
    if plain(subcommand).arg("--version").succeeds() {
        return Ok(());
    }
    command("rustup").args(["component", "add", name]).run()
}

pub fn rustfmt() -> Result<Outcome> {
    install_component("rustfmt", "fmt")?;
    plain("fmt").args(["--all", "--check"]).run()?;
    Ok(Outcome::PASSED)
}

pub fn install_clippy() -> Result<()> {
    install_component("clippy", "clippy")
}

pub fn clippy() -> Result<Outcome> {
    install_clippy()?;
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
    let sources = files.into_iter().filter(|file| !is_test(file));
    command(tools.join("mypy")).arg("--cache-dir=/dev/null").args(sources).run()?;
    Ok(Outcome::PASSED)
}
