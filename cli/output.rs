//! Printing that, unlike `println!`, does not panic when the reader has gone.

use std::fmt::Display;
use std::io::{self, Write};

use ccl::Result;
use ccl_socket::system_error_with;

/// The forms of a report.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Writes to standard output. Returns whether anyone still reads it.
pub fn print(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(system_error_with("write the output", error, "send it somewhere else")),
    }
}

/// Writes a line to standard error in one piece, so that the ranks' lines do not mix.
pub fn print_error(message: impl Display) {
    let _ = io::stderr().write_all(format!("ccl: {message}\n").as_bytes());
}
