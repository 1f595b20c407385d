//! Printing that, unlike `println!`, does not panic when the reader has gone.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes a line to standard error in one piece, so that the ranks' lines do not mix.
pub fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("ccl: {message}\n").as_bytes());
}
