//! Runs cargo. All checks and tests share one feature set and one profile, so that nothing is
//! compiled twice.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, io};

use anyhow::{Result, anyhow, ensure};

use crate::install;
use crate::shell::{Run, command, root, target};
use crate::suite::Outcome;

/// Installs what the build scripts need from the system.
pub fn install_build_packages() -> Result<()> {
    install::apt(&["g++", "libclang-dev", "libibverbs-dev", "pkg-config"])
}

/// `cargo SUBCOMMAND`, with all that any crate's build needs installed.
pub fn cargo(subcommand: &str) -> Result<Command> {
    static NVCC: OnceLock<Result<PathBuf>> = OnceLock::new();
    let nvcc = NVCC.get_or_init(|| install_build_packages().and_then(|()| install::nvcc()));
    let mut cargo = plain(subcommand);
    cargo.env("NVCC", nvcc.as_ref().map_err(|error| anyhow!("{error:#}"))?);
    Ok(cargo)
}

/// `cargo SUBCOMMAND`, for work that needs nothing installed.
pub fn plain(subcommand: &str) -> Command {
    let mut cargo = command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.arg(subcommand);
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let describes_xtask = |prefix| name.to_string_lossy().starts_with(prefix);
        if describes_xtask("CARGO_PKG_") || describes_xtask("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// `cargo SUBCOMMAND` on every crate, with every feature.
pub fn workspace(subcommand: &str) -> Result<Command> {
    let mut cargo = cargo(subcommand)?;
    cargo.args(["--workspace", "--all-features", "--locked"]);
    Ok(cargo)
}

/// Gives the crate in `folder` the workspace's versions, most of which are built already.
pub fn copy_lock_file(folder: &Path) -> Result<()> {
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(())
}

/// Builds every program and library, and gives their folder.
pub fn build_all() -> Result<PathBuf> {
    // With the tests selected, dependencies have the features that the other suites build.
    workspace("build")?.args(["--lib", "--bins", "--tests"]).run()?;
    target("debug")
}

/// Runs `cargo test ARGUMENTS` on the workspace. Pick tests by `--test NAME` and by filters, as
/// `--package` would change the features and build everything again.
pub fn test(arguments: &[&str]) -> Result<Outcome> {
    count_tests(workspace("test")?.arg("--no-fail-fast").args(arguments))
}

/// Runs a command that prints what Rust's test harness does, and counts the results.
pub fn count_tests(command: &mut Command) -> Result<Outcome> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let (mut passed, mut failed) = (0, 0);
    let output = child.stdout.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        if let Some((more_passed, more_failed)) = parse_summary(&line) {
            passed += more_passed;
            failed += more_failed;
        }
    }
    let status = child.wait()?;
    ensure!(status.success() || failed > 0, "{} ended with {status}", command.describe());
    ensure!(passed + failed > 0, "{} ran no test", command.describe());
    Ok(Outcome::Ran { passed, failed })
}

fn parse_summary(line: &str) -> Option<(usize, usize)> {
    let (_, counts) = line.strip_prefix("test result: ")?.split_once(". ")?;
    let (passed, rest) = counts.split_once(" passed; ")?;
    Some((passed.parse().ok()?, rest.split_once(" failed")?.0.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printing(text: &str, status: u8) -> Result<Outcome> {
        let script = "echo \"$1\" >&1; exit $2";
        count_tests(command("sh").args(["-c", script, "sh", text, &status.to_string()]))
    }

    #[test]
    fn a_summary_line_is_counted() {
        let line = "test result: FAILED. 12 passed; 3 failed; 1 ignored; 0 measured";
        assert_eq!(parse_summary(line), Some((12, 3)));
        assert_eq!(parse_summary("test result_is_right ... ok"), None);
    }

    #[test]
    fn running_no_test_is_a_failure() {
        assert!(printing("", 0).unwrap_err().to_string().contains("ran no test"));
        assert!(printing("", 101).unwrap_err().to_string().contains("101"));
    }
}
