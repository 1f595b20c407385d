//! Tells the user of failures and long waits, whether or not the program asks.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::sync::Arc;

use ccl_core::{ErrorKind, Journal};
use log::LevelFilter;
use nix::libc;

use super::Job;

/// `EX_SOFTWARE`, which scripts can tell from a program's own failures.
const FAILURE_STATUS: i32 = 70;
const CALLS_LOGGED: usize = 8;

/// A warning must be seen, so without a logger it goes to standard error.
pub(super) fn warn(text: &str) {
    if log::max_level() == LevelFilter::Off { print(text) } else { log::warn!("{text}") }
}

/// Logs the job's failure as soon as it is known, unless the program asked for it. Under
/// `CCL_EXIT_ON_FAILURE` that is the end of the process.
pub(super) fn install(job: &Job) {
    let (rank, exits) = (job.rank(), job.settings().exit_on_failure);
    let (journal, node) = (Arc::clone(&job.journal), Arc::downgrade(&job.node));
    job.health().on_failure(move |error| {
        if error.kind() == ErrorKind::Aborted {
            return;
        }
        let (error, calls) = (error.clone().on_rank(rank), recent_calls(rank, &journal));
        if !exits {
            log::error!("{error}");
            return log::warn!("{calls}");
        }
        // The others must hear the cause before they see this process go.
        node.upgrade().inspect(|node| node.act(|_| ()));
        print(&format!("{error}\n{calls}\nexiting, since CCL_EXIT_ON_FAILURE is set"));
        // SAFETY: it takes no pointer. Exit handlers are passed over, as they may wait for a GPU.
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

/// In one piece, so that the ranks' lines do not mix.
fn print(text: &str) {
    _ = io::stderr().write_all(format!("ccl: {text}\n").as_bytes());
}
