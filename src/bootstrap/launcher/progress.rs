//! Tells `ccl run --restart` how far this process has got, so that it can tell a replacement that
//! came too late from a rank that is still at work.

use std::fs::OpenOptions;
use std::io::Write;

use crate::settings::process_variable;

#[derive(Clone, Copy)]
pub enum Progress {
    Joined,
    /// The job has ended while this process was waiting.
    Late,
}

/// The launcher has made the file, and reads its last line.
pub fn report(progress: Progress) {
    let line = match progress {
        Progress::Joined => "joined\n",
        Progress::Late => "late\n",
    };
    if let Some(path) = process_variable("CCL_RUN_PROGRESS") {
        _ = OpenOptions::new().append(true).open(path).map(|mut it| it.write_all(line.as_bytes()));
    }
}
