//! The invariants that a simulated job is checked against.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::{Arguments, Debug};

use super::Run;
use super::fault::Severity;
use super::job::Job;
use super::world::{Status, World};
use crate::types::{Error, ErrorKind};

/// How far a process has come, after set-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Calling,
    Shrinking,
    Finished,
}

/// What the checks need to remember. Communicators are keyed by [`Job::name`].
#[derive(Default)]
pub struct Record {
    /// By root.
    pub check_ins: BTreeMap<usize, usize>,
    /// How many ranks have started each step of each communicator.
    pub arrivals: BTreeMap<(u64, usize), usize>,
    /// Why each process gave up.
    pub last_errors: BTreeMap<usize, Error>,
    pub stages: BTreeMap<usize, Stage>,
    /// The nodes that each communicator was shrunk to.
    children: BTreeMap<u64, Vec<usize>>,
    calls: usize,
    violation: Option<String>,
}

impl World {
    pub(super) fn reach(&mut self, process: usize, stage: Stage) {
        self.note(format_args!("process {process} is at the stage {stage:?}"));
        self.record.stages.insert(process, stage);
    }

    pub(super) fn check_result(&mut self, job: &Job, step: &dyn Debug, is_right: bool) {
        self.record.calls += 1;
        if !is_right {
            self.record_violation(format_args!("wrong result: {} in {step:?}", job.describe()));
        }
    }

    pub(super) fn check_error(&mut self, job: &Job, error: &Error) {
        let blamed = error.peer().and_then(|peer| job.nodes.get(peer));
        let status = blamed.map(|node| self.processes[self.nodes[*node].process].status);
        let who = job.describe();
        match self.faults.severity {
            _ if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::InvalidArgument) => {
                self.record_violation(format_args!("broken protocol: {who} reports: {error}"));
            }
            Severity::None => {
                self.record_violation(format_args!("false alarm: {who} reports: {error}"))
            }
            Severity::Crash if status != Some(Status::Crashed) => {
                self.record_violation(format_args!("wrong blame: {who} reports: {error}"));
            }
            _ => {}
        }
    }

    pub(super) fn check_shrink(&mut self, parent: u64, nodes: &[usize]) {
        let first = self.record.children.entry(parent).or_insert_with(|| nodes.into()).clone();
        if first != nodes {
            self.record_violation(format_args!(
                "split: one job went on as nodes {first:?} and as {nodes:?}"
            ));
        }
    }

    pub(super) fn check_endings(&mut self) {
        // Across hosts, a crash that no survivor has seen on a connection counts against the quorum.
        let is_lost = |process: &usize| {
            self.processes[*process].status == Status::Crashed
                || !self.record.stages.contains_key(process)
        };
        let size = self.processes.len();
        let is_outvoted = |error: &Error| error.problem().contains("may not go on");
        let outvoted = self.record.last_errors.values().filter(|it| is_outvoted(it)).count();
        let may_lack_quorum = (0..size).filter(is_lost).count() >= outvoted
            && self.processes.iter().any(|it| it.host != self.processes[0].host);
        for process in 0..size {
            let stage = self.record.stages.get(&process).copied();
            let must_finish = match self.faults.severity {
                Severity::None => true,
                Severity::Crash => stage.is_some(),
                Severity::Severe => false,
            };
            if matches!(self.processes[process].status, Status::Running | Status::Frozen) {
                self.record_violation(format_args!(
                    "hang: process {process} stays at the stage {stage:?}"
                ));
            } else if let Some(error) = self.record.last_errors.remove(&process)
                && must_finish
                && !(may_lack_quorum && is_outvoted(&error))
            {
                self.record_violation(format_args!(
                    "needless loss: process {process} gave up: {error}"
                ));
            }
        }
    }

    fn record_violation(&mut self, violation: Arguments<'_>) {
        if self.record.violation.is_none() {
            self.note(format_args!("VIOLATION {violation}"));
            (self.record.violation, self.is_over) = (Some(violation.to_string()), true);
        }
    }

    pub(super) fn summary(self) -> Run {
        let Record { violation, calls, children, .. } = self.record;
        let (digest, faults) = (self.digest, self.faults.injected);
        Run { violation, digest, calls, faults, shrinks: children.len() }
    }
}
