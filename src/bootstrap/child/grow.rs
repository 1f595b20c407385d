//! Growing a communicator by new ranks.

use std::sync::Arc;

use ccl_core::{ChildCall, Error, ErrorKind, Health, Result};

use super::{Child, Vote};
use crate::bootstrap::job::{Job, check_position, forward_failure};
use crate::bootstrap::rendezvous::Rendezvous;
use crate::bootstrap::root::{RootLocation, UniqueId};

impl<C> Child<'_, C> {
    /// Makes a communicator of `size` ranks, in which the parent's ranks keep their numbers. All
    /// of them call this, and each new process builds a communicator as one of the added ranks.
    ///
    /// Rendezvous is through `id`, which one member or more passes. If none does, it is through
    /// the file or address of the job's first rendezvous. In an
    /// [elastic](crate::Builder::elastic) job, the new ranks are then the lowest that wait there.
    ///
    /// It succeeds on all members that survive it, or on none. The parent stays as it is.
    #[doc(alias = "ncclCommGrow")]
    pub fn grow(self, size: usize, id: Option<UniqueId>) -> Result<C> {
        self.run("grow", |_| {
            let parent = self.parent;
            check_position(0, size)?;
            if size <= parent.size() {
                let problem = format_args!("{} ranks cannot grow to {size}", parent.size());
                return Err(Error::invalid(problem, "ask for more ranks than there are"));
            }
            parent.record_child(ChildCall::Grow(size), || self.grow_to(size, id))
        })
    }

    fn grow_to(&self, size: usize, id: Option<UniqueId>) -> Result<C> {
        let parent = self.parent;
        let mine = id.map(|id| id.to_bytes().to_vec());
        // One byte says that this member is elastic, and so that the job's root is still open.
        let mine = mine.unwrap_or_else(|| self.attendance.iter().map(|_| 1).collect());
        let offers = parent.gather_for("grow", &mine);
        let id = offers.iter().flatten().find_map(|offer| offer[..].try_into().ok());
        let from_lobby = id.is_none() && offers.iter().flatten().any(|offer| *offer == [1]);
        let job = offers.and_then(|_| match from_lobby {
            true => self.join_waiting("grow", Some(size - parent.size())),
            false => self.join_new_ranks(size, id.map(UniqueId::from_bytes)),
        });
        self.extend(job, from_lobby)
    }

    /// Makes a communicator of `job`, which has the parent's ranks and more, if all members can.
    pub(super) fn extend(&self, job: Result<Job>, from_lobby: bool) -> Result<C> {
        let parent = self.parent;
        let assemble = job.as_ref().map_err(Error::clone).and_then(&self.connect);
        let vote = if assemble.is_ok() { Vote::HasGrown } else { Vote::HasNotGrown };
        let outcome = parent.agree(vote, &[], &self.attempt).and_then(|ballots| {
            let dissent = ballots.iter().find(|(_, vote)| *vote != [Vote::HasGrown as u8]);
            let assemble = assemble?;
            dissent.map_or(Ok(assemble), |(rank, _)| Err(self.failed_on(*rank)))
        });
        if let (Ok(job), Err(_)) = (&job, &outcome) {
            job.control.act(|state| state.member.disband());
        }
        let (assemble, job) = (outcome?, job?);
        if from_lobby {
            // The members have agreed, so a failure now is the new communicator's first.
            _ = job.confirm_admission().map_err(|error| job.fail(error));
            self.attendance.iter().for_each(|attendance| attendance.forget_waiting());
        }
        Ok(assemble(job))
    }

    fn join_new_ranks(&self, size: usize, id: Option<UniqueId>) -> Result<Job> {
        let parent = self.parent;
        let location = id.map(|id| RootLocation::Ids(vec![id]));
        let location =
            location.or_else(|| parent.setup.reusable_root.clone()).ok_or_else(|| {
                let problem =
                    "no member passed an id, and the job did not meet at a file or address";
                Error::invalid(problem, "make a UniqueId on one member, and pass it there")
            })?;
        // A failure of the parent ends the rendezvous, since a dead member will never join.
        let (setup, during_rendezvous) = (self.setup(), Arc::<Health>::default());
        forward_failure(&during_rendezvous, &setup.health);
        forward_failure(parent.health(), &during_rendezvous);
        Rendezvous::new(setup, (parent.rank(), size)).join(&location)
    }

    fn failed_on(&self, rank: usize) -> Error {
        self.parent.health().check().err().unwrap_or_else(|| {
            let problem = format_args!("rank {rank} could not join the new ranks");
            let remedy = "find the cause in its output, and try again";
            Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(rank)
        })
    }
}
