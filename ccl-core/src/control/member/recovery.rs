//! A member's part in recovering from a failure.

use alloc::vec::Vec;
use core::time::Duration;

use super::super::agreement::{Ballots, Fact, check_quorum};
use super::super::errors::lost;
use super::super::message::Message;
use super::super::overlay::Absence;
use super::Member;
use crate::types::{Error, ErrorKind, Result};

impl Member {
    /// Ends the communicator's work on all ranks, and blames nobody.
    pub fn revoke(&mut self) {
        let problem = format_args!("rank {} revoked the communicator", self.overlay.rank);
        let error = Error::new(ErrorKind::Aborted, problem, "shrink it, or make a new one");
        self.adopt(error.clone(), error);
    }

    /// Whether the failure is that some rank has revoked the communicator.
    pub fn is_revoked(&self) -> bool {
        self.announcement
            .as_ref()
            .is_some_and(|announcement| announcement.kind() == ErrorKind::Aborted)
    }

    /// Starts an all-gather that ends with the same result on all ranks that survive it, whether
    /// or not the communicator has failed. The last one must have been taken.
    ///
    /// A rank that dies meanwhile may be in the result or not.
    pub fn start_agreement(&mut self, mine: Vec<u8>) {
        self.agreement.start(mine, &mut self.overlay);
    }

    /// The result of the agreement, once there is one. It is an error if this rank may not
    /// continue: the others expelled it, or it is on the minority side of a partition.
    pub fn take_agreed(&mut self) -> Option<Result<Ballots>> {
        if let Some(ballots) = self.agreement.take() {
            let is_listed = ballots.iter().any(|(rank, _)| *rank == self.overlay.rank);
            if is_listed {
                return Some(Ok(ballots));
            }
            self.be_expelled();
        }
        self.expulsion.clone().or_else(|| check_quorum(&self.overlay).err()).map(Err)
    }

    /// The earliest that any rank can have had the last agreement's result.
    pub fn agreed_at(&self) -> Duration {
        self.agreement.accepted_at
    }

    /// Expels the ranks that have not started the agreement, as if they were silent.
    pub fn expel_laggards(&mut self) {
        for rank in self.agreement.missing(&self.overlay) {
            self.fail(lost(rank, "did not join the others in time, and was left out"));
            self.overlay.lose(rank, Absence::Silent);
        }
    }

    /// Stops being a member, for the reason `error`. To the others it is as if this rank had died.
    pub fn withdraw(&mut self, error: Error) {
        self.fail(error.clone());
        self.expulsion.get_or_insert(error);
        self.overlay.close_all(&Message::Withdrawn);
    }

    /// Tells every rank that this communicator is void, so that none continues with it alone.
    pub fn disband(&mut self) {
        self.overlay.close_all(&Message::Disbanded);
        let problem = "the job did not grow after all, and goes on without its newcomers";
        self.withdraw(Error::new(ErrorKind::PeerLost, problem, "join again"));
    }

    /// An expelled rank reports no failure to peers, since its view of them is out of date.
    pub(super) fn be_expelled(&mut self) {
        let error = lost(self.overlay.rank, "kept the others waiting until they gave it up");
        self.overlay.close_all(&Message::Withdrawn);
        self.withdraw(error);
    }

    /// Returns `None` for a fact that no correct peer sends.
    pub(super) fn learn(&mut self, facts: Vec<Fact>) -> Option<()> {
        for fact in facts {
            match fact {
                Fact::Absent { rank, .. } if rank == self.overlay.rank => self.be_expelled(),
                fact => self.agreement.learn(fact, &mut self.overlay)?,
            }
        }
        Some(())
    }

    /// Absences are gossiped from the failure on, not only once some rank shrinks. By then, the
    /// far side of a partition could not be told from ranks that have died.
    pub(super) fn recover(&mut self) {
        let is_needed = self.failure.is_some() || self.agreement.is_open();
        if is_needed && self.directory.is_some() && self.expulsion.is_none() {
            self.overlay.repair();
            self.agreement.advance(&mut self.overlay);
            self.agreement.gossip(&mut self.overlay);
        }
    }
}
