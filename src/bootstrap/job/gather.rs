//! All-gathers over the control channel, for set-up.

use std::time::Instant;

use ccl_core::control::{Member, Table};
use ccl_core::{Error, ErrorKind, Exchange, Health, Result};

use super::Job;
use crate::bootstrap::control::State;

impl Job {
    /// An all-gather among the ranks that are not `excluded`. A failure of `health` ends it.
    pub(in crate::bootstrap) fn gather(
        &self,
        excluded: &[usize],
        mine: Vec<u8>,
        health: &Health,
    ) -> Result<Table> {
        self.gather_until(excluded, mine, |_| health.check().err())
    }

    fn gather_until(
        &self,
        excluded: &[usize],
        mine: Vec<u8>,
        failure: impl Fn(&Member) -> Option<Error>,
    ) -> Result<Table> {
        let limit = self.settings().setup_timeout();
        self.control.act(|State { member, .. }| match failure(member) {
            Some(error) => Err(error),
            None => member.start_gather_without(excluded.into(), mine),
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
        let remedy = "make the same calls on every rank, or raise CCL_TIMEOUT";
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
        // A rank that revokes has finished its set-up, so the others can finish theirs.
        let failure =
            |member: &Member| self.health().check().err().filter(|_| !member.is_revoked());
        self.gather_until(&[], mine.to_vec(), failure)
    }
}
