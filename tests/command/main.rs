//! The `ccl` command, as its users run it.

#![cfg(feature = "cli")]

mod bench;
mod check_transport;
mod doctor;
mod install;
mod launchers;
mod planning;
mod run;
#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use support::{Exit, Process};

const CCL: &str = env!("CARGO_BIN_EXE_ccl");

/// `ccl` with the given words.
fn ccl(words: &str) -> Command {
    let mut command = Command::new(CCL);
    command.args(words.split_whitespace());
    command
}

/// Asserts that `command` fails without a panic, and that its message holds `expected`.
#[track_caller]
fn refused(command: &mut Command, expected: &str) -> Exit {
    let exit = Process::run(command);
    assert!(exit.status.code().is_some_and(|code| code != 0), "{command:?}: {exit}");
    assert!(
        exit.stderr.contains(expected) && !exit.stderr.contains("panicked"),
        "{command:?}: {exit}"
    );
    exit
}
