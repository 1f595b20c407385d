//! Checks that a [`Transport`] keeps its contract.
//!
//! ```no_run
//! # use ccl_core::transport::{Identity, Transport};
//! # fn check(open: fn(&Identity) -> ccl_core::Result<Box<dyn Transport>>) {
//! let report = ccl_core::conformance::Suite::new(open).run();
//! assert!(report.passed(), "{report}");
//! # }
//! ```
//!
//! One thread drives all ranks in turn, so a method that blocks on a peer hangs the suite.
//! The checks whose names begin with "direct" are skipped for a transport without direct links.

mod closing;
mod delivery;
mod direct;
mod direct_flow;
mod flow;
mod hosts;
mod opening;
mod rig;
mod signals;
mod waking;

use std::boxed::Box;
use std::fmt;
use std::string::String;
use std::time::Duration;
use std::vec::Vec;

use crate::transport::{Identity, Transport};
use crate::types::{Error, Result};

type Open<'a> = dyn Fn(&Identity) -> Result<Box<dyn Transport>> + 'a;
type Check = fn(&Suite) -> Checked;
/// `Err` is the outcome of a check that did not run to its end.
type Checked<T = ()> = Result<T, Outcome>;

const CHECKS: &[(&str, Check)] = &[
    ("description", opening::description),
    ("order", delivery::order),
    ("sizes", delivery::sizes),
    ("back-pressure", delivery::back_pressure),
    ("channels", delivery::channels),
    ("loans", delivery::slots_and_arrivals),
    ("caller's memory", delivery::callers_memory),
    ("late connect", opening::late_connect),
    ("one-sided connect", opening::one_sided_connect),
    ("secret", opening::secret),
    ("replay", opening::replay),
    ("other host", hosts::other_host),
    ("wake-ups", waking::wake_ups),
    ("rest", waking::idle_sleep),
    ("flush", closing::flush),
    ("close", closing::close),
    ("broken pipe", signals::broken_pipe),
    ("peer death", closing::peer_death),
    ("cancel", closing::cancel),
    ("leaks", closing::leaks),
    ("direct description", direct::description),
    ("direct order", direct::order),
    ("direct sizes", direct::sizes),
    ("direct channels", direct::channels),
    ("direct depth", direct::depth),
    ("direct early send", direct::early_send),
    ("direct late connect", direct::late_connect),
    ("direct readiness", direct::readiness),
    ("direct secret", direct::secret),
    ("direct overflow", direct::overflow),
    ("direct close", direct::close),
    ("direct drop", direct::drop_with_receives),
    ("direct leaks", direct::leaks),
];

/// The checks, for one kind of transport.
pub struct Suite<'a> {
    open: Box<Open<'a>>,
    timeout: Duration,
    may_fork: bool,
}

impl<'a> Suite<'a> {
    /// `open` makes the transport of one rank. All ranks are on this host.
    pub fn new(open: impl Fn(&Identity) -> Result<Box<dyn Transport>> + 'a) -> Self {
        Self { open: Box::new(open), timeout: Duration::from_secs(20), may_fork: false }
    }

    /// Sets the timeout for anything that a check waits for. The default is 20 s.
    #[must_use]
    #[doc(alias("timeout", "with_timeout"))]
    pub fn with_patience(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Lets the check "peer death" fork a peer and kill it. Without this it is skipped.
    ///
    /// # Safety
    ///
    /// The transport must be safe to make and use in a forked child: it needs no lock, apart from
    /// the system allocator's, that another thread of this process may hold.
    #[must_use]
    pub unsafe fn with_fork(self) -> Self {
        Self { may_fork: true, ..self }
    }

    /// The names of all checks, in the order that they run.
    pub fn checks() -> impl Iterator<Item = &'static str> {
        CHECKS.iter().map(|(name, _)| *name)
    }

    /// Runs every check.
    pub fn run(&self) -> Report {
        self.run_where(|_| true)
    }

    /// Runs the checks whose names `wanted` accepts.
    pub fn run_where(&self, wanted: impl Fn(&str) -> bool) -> Report {
        let checks = CHECKS.iter().filter(|(name, _)| wanted(name));
        let outcome = |check: Check| {
            signals::without_sigpipe(|| check(self)).err().unwrap_or(Outcome::Passed)
        };
        Report(checks.map(|&(name, check)| (name, outcome(check))).collect())
    }
}

/// How one check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The transport did all that was asked.
    Passed,
    /// The check could not run, for this reason.
    Skipped(String),
    /// The transport broke its contract in this way.
    Failed(String),
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(std::format!("unexpected error: {error}"))
    }
}

/// The outcome of each check that was asked for. It prints as one line per check.
#[derive(Clone, Debug)]
pub struct Report(Vec<(&'static str, Outcome)>);

impl Report {
    /// Whether no check failed. Some may have been skipped.
    pub fn passed(&self) -> bool {
        !self.outcomes().any(|(_, outcome)| matches!(outcome, Outcome::Failed(_)))
    }

    /// Each check's name and outcome.
    pub fn outcomes(&self) -> impl Iterator<Item = (&str, &Outcome)> {
        self.0.iter().map(|(name, outcome)| (*name, outcome))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outcomes().try_for_each(|(name, outcome)| match outcome {
            Outcome::Passed => writeln!(f, "ok       {name}"),
            Outcome::Skipped(reason) => writeln!(f, "skipped  {name}: {reason}"),
            Outcome::Failed(reason) => writeln!(f, "FAILED   {name}: {reason}"),
        })
    }
}

/// Fails the check with a formatted message.
macro_rules! fail {
    ($($message:tt)+) => {
        return Err($crate::testing::conformance::Outcome::Failed(std::format!($($message)+)))
    };
}

/// Fails the check unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            $crate::testing::conformance::fail!($($message)+);
        }
    };
}

use {ensure, fail};
