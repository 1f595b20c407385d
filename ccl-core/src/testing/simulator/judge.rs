//! The promises that a job is held to.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt::Arguments;

use super::Run;
use super::fault::Harm;
use super::job::Job;
use super::step::Step;
use super::world::{Status, World};
use crate::types::{Error, ErrorKind};

/// How far a process has come, after set-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Calling,
    Shrinking,
    Finished,
}

/// Communicators go by their names here.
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

    pub(super) fn judge_result(&mut self, job: &Job, step: &Step, is_right: bool) {
        self.record.calls += 1;
        if !is_right {
            self.convict(format_args!("wrong result: {} in {step:?}", job.describe()));
        }
    }

    pub(super) fn judge_error(&mut self, job: &Job, error: &Error) {
        let blamed = error.peer().and_then(|peer| job.nodes.get(peer));
        let status = blamed.map(|node| self.processes[self.nodes[*node].process].status);
        let who = job.describe();
        match self.faults.harm {
            _ if matches!(error.kind(), ErrorKind::Protocol | ErrorKind::InvalidArgument) => {
                self.convict(format_args!("broken protocol: {who} reports: {error}"));
            }
            Harm::None => self.convict(format_args!("false alarm: {who} reports: {error}")),
            Harm::Crash if status != Some(Status::Crashed) => {
                self.convict(format_args!("wrong blame: {who} reports: {error}"));
            }
            _ => {}
        }
    }

    pub(super) fn judge_shrink(&mut self, parent: u64, nodes: &[usize]) {
        let first = self.record.children.entry(parent).or_insert_with(|| nodes.into()).clone();
        if first != nodes {
            self.convict(format_args!(
                "split: one job went on as nodes {first:?} and as {nodes:?}"
            ));
        }
    }

    pub(super) fn judge_endings(&mut self) {
        for process in 0..self.processes.len() {
            let stage = self.record.stages.get(&process).copied();
            let must_finish = match self.faults.harm {
                Harm::None => true,
                Harm::Crash => stage.is_some(),
                Harm::Severe => false,
            };
            if matches!(self.processes[process].status, Status::Running | Status::Frozen) {
                self.convict(format_args!("hang: process {process} stays at the stage {stage:?}"));
            } else if let Some(error) = self.record.last_errors.remove(&process)
                && must_finish
            {
                self.convict(format_args!("needless loss: process {process} gave up: {error}"));
            }
        }
    }

    fn convict(&mut self, violation: Arguments<'_>) {
        if self.record.violation.is_none() {
            self.note(format_args!("VIOLATION {violation}"));
            (self.record.violation, self.is_over) = (Some(violation.to_string()), true);
        }
    }

    pub(super) fn summary(self) -> Run {
        let Record { violation, calls, children, .. } = self.record;
        let (digest, faults) = (self.digest, self.faults.struck);
        Run { violation, digest, calls, faults, shrinks: children.len() }
    }
}
