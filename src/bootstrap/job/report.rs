//! Logs a communicator's failure, whether or not the program checks for one.

use std::fmt::Write as _;
use std::sync::Arc;

use ccl_core::{ErrorKind, Journal};
use nix::libc;

use super::Job;
use crate::logging::FAILURE;
use crate::sys::print;

/// `EX_SOFTWARE`, which scripts can tell from a program's own failures.
const FAILURE_STATUS: i32 = 70;
const CALLS_LOGGED: usize = 8;

/// Logs the job's failure as soon as it is known, unless the program aborted it. Under
/// `CCL_EXIT_ON_FAILURE` it then ends the process.
pub fn install(job: &Job) {
    let (rank, exits) = (job.rank(), job.settings().exit_on_failure);
    let (journal, control) = (Arc::clone(&job.journal), Arc::downgrade(&job.control));
    job.health().on_failure(move |error| {
        if error.kind() == ErrorKind::Aborted {
            return;
        }
        let (error, calls) = (error.clone().on_rank(rank), recent_calls(rank, &journal));
        if !exits {
            log::error!(target: FAILURE, "{error}");
            return log::warn!(target: FAILURE, "{calls}");
        }
        // Peers must get the cause before they see this process's sockets close.
        control.upgrade().inspect(|control| control.act(|_| ()));
        print(&format!("{error}\n{calls}\nexiting, since CCL_EXIT_ON_FAILURE is set"));
        // SAFETY: it takes no pointer. Exit handlers are skipped, as they may wait for a GPU.
        unsafe { libc::_exit(FAILURE_STATUS) }
    });
}

fn recent_calls(rank: usize, journal: &Journal) -> String {
    let calls = journal.recent();
    let waiting = calls.iter().position(|call| !call.is_finished()).unwrap_or(calls.len());
    let mut text = format!("rank {rank}: recent calls:");
    for call in calls.iter().skip(waiting.saturating_sub(CALLS_LOGGED - 1)).take(CALLS_LOGGED) {
        _ = write!(text, "\n  {call}{}", if call.is_finished() { "" } else { ", unfinished" });
    }
    if calls.is_empty() { text + " none" } else { text }
}
