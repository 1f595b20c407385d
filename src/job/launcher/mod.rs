//! What the program that started this process says about the job.

use ccl_core::{Error, ErrorKind, Result};

use super::place::Place;
use crate::settings::Variables;

/// This process's rank and the job's size.
pub(super) fn position(variables: Variables) -> Result<(usize, usize)> {
    variables.number("CCL_RANK")?.zip(variables.number("CCL_WORLD_SIZE")?).ok_or_else(no_launcher)
}

pub(super) fn is_launched(variables: Variables) -> bool {
    variables.text("CCL_RANK").is_some()
}

pub(super) fn local_rank(variables: Variables) -> Option<usize> {
    variables.number("CCL_LOCAL_RANK").ok()?
}

pub(super) fn place(variables: Variables) -> Result<Place> {
    let root = variables.text("CCL_ROOT").ok_or_else(no_launcher)?;
    Ok(match root.strip_prefix("file:") {
        Some(path) => Place::File(path.into()),
        None => Place::Address { address: root, source: "CCL_ROOT", tag: String::new() },
    })
}

fn no_launcher() -> Error {
    Error::new(
        ErrorKind::InvalidSetting,
        "this process was not started as part of a job",
        "start it with `ccl run`, or set CCL_RANK, CCL_WORLD_SIZE and CCL_ROOT",
    )
}
