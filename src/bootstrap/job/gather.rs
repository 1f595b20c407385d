//! All-gathers over the control channel, for set-up.

use std::sync::atomic::Ordering;
use std::time::Instant;

use ccl_core::control::{Member, Table};
use ccl_core::{Error, ErrorKind, Exchange, Health, Result};

use super::Job;
use crate::bootstrap::control::State;

impl Job {
    /// An all-gather among all ranks, which the communicator's failure ends.
    pub(in crate::bootstrap) fn gather(&self, mine: Vec<u8>) -> Result<Table> {
        // A rank that revokes has finished its set-up, so the others can finish theirs.
        let is_set_up = self.is_set_up.load(Ordering::Relaxed);
        self.gather_until(
            |member| member.start_gather_without(Vec::new(), mine),
            |member| self.health().check().err().filter(|_| is_set_up || !member.is_revoked()),
        )
    }

    /// The last step of an admission. Members take it only once they have agreed to use this job,
    /// so a newcomer that finishes it is a member.
    pub(in crate::bootstrap) fn confirm_admission(&self) -> Result<()> {
        self.gather(Vec::new()).map(drop)
    }

    /// An all-gather that outlasts the communicator's failure, and ends with that of `attempt`.
    pub(in crate::bootstrap) fn gather_in_recovery(
        &self,
        attempt: &Health,
        start: impl FnOnce(&mut Member) -> Result<()>,
    ) -> Result<Table> {
        self.gather_until(start, |_| attempt.check().err())
    }

    fn gather_until(
        &self,
        start: impl FnOnce(&mut Member) -> Result<()>,
        failure: impl Fn(&Member) -> Option<Error>,
    ) -> Result<Table> {
        let limit = self.settings().setup_timeout();
        self.control.act(|State { member, .. }| match failure(member) {
            Some(error) => Err(error),
            None => start(member),
        })?;
        let first_failure =
            |error| self.control.act(|state| failure(&state.member)).unwrap_or(error);
        let mut table = None;
        let ending = self.control.wait(Instant::now() + limit, |state| {
            table = table.take().or_else(|| state.member.take_gathered());
            match table {
                // This rank may exit as soon as it returns, so its part must be sent by then.
                Some(_) if state.is_flushed() => Some(Ok(())),
                _ => failure(&state.member).or_else(|| state.member.gather_obstacle()).map(Err),
            }
        });
        if let Some(table) = table {
            return Ok(table);
        }
        if let Some(Err(obstacle)) = ending {
            self.control.act(|state| state.member.abandon_gather(&obstacle));
            return Err(first_failure(obstacle));
        }
        let peer = self.control.act(|state| state.member.late_for_gather()).unwrap_or(self.rank());
        let seconds = limit.as_secs_f64();
        let problem = format_args!("rank {peer} did not take part in set-up within {seconds} s");
        let remedy = "make the same calls on every rank, or raise CCL_SETUP_TIMEOUT";
        let error = Error::new(ErrorKind::Timeout, problem, remedy).with_peer(peer);
        let obstacle = self.control.act(|state| state.obstacle());
        let error = obstacle.map(|obstacle| obstacle.explain(&error)).unwrap_or(error);
        self.control.act(|state| state.member.abandon_gather(&error));
        self.fail(error.clone());
        Err(first_failure(error))
    }
}

impl Exchange for &Job {
    fn rank(&self) -> usize {
        self.identity.rank
    }

    fn size(&self) -> usize {
        self.identity.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Table> {
        self.gather(mine.to_vec())
    }
}
