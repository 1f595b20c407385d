//! `ccl run`: starts a program as the ranks of a job on this host.

use std::ffi::OsString;
use std::process::ExitCode;

use ccl::Result;

use crate::launch::{self, Launch};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = launch::rank_count())]
    ranks: usize,
    /// Pin each rank to a core
    #[arg(long)]
    pin: bool,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Start a rank again when it fails, at most N times in all
    #[arg(long, value_name = "N")]
    restart: Option<usize>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Args { ranks, pin, keep_going, restart, ref command } = *args;
    Launch { ranks, pin, keep_going, restart, command, is_own: false }.run()
}
