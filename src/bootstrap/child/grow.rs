//! Taking newcomers in.

use std::sync::Arc;

use ccl_core::{Error, ErrorKind, Health, Result};

use super::super::builder::check_position;
use super::super::place::Place;
use super::super::rendezvous::Rendezvous;
use super::{Child, Job, Vote, pass_on};
use crate::UniqueId;

impl<C> Child<'_, C> {
    /// Makes a communicator of `size` ranks, in which the parent's ranks keep their numbers. All
    /// of them call this, and each newcomer builds a communicator as one of the added ranks.
    ///
    /// They meet through `id`, which one member or more passes. If none does, they meet again at
    /// the file or address where the job first met.
    ///
    /// It succeeds on all members that survive it, or on none. The parent stays as it is.
    pub fn grow(self, size: usize, id: Option<UniqueId>) -> Result<C> {
        self.run("grow", |_| {
            let parent = self.parent;
            check_position(0, size)?;
            if size <= parent.size() {
                let problem = format_args!("{} ranks cannot grow to {size}", parent.size());
                return Err(Error::invalid(problem, "ask for more ranks than there are"));
            }
            let job = self.meet_newcomers(size, id);
            let assemble = job.as_ref().map_err(Error::clone).and_then(&self.connect);
            let vote = if assemble.is_ok() { Vote::HasGrown } else { Vote::HasNotGrown };
            let verdict = parent.agree(vote, &[], &self.attempt).and_then(|ballots| {
                let dissent = ballots.iter().find(|(_, vote)| *vote != [Vote::HasGrown as u8]);
                let assemble = assemble?;
                dissent.map_or(Ok(assemble), |(rank, _)| Err(self.failed_on(*rank)))
            });
            if let (Ok(job), Err(_)) = (&job, &verdict) {
                job.node.act(|state| state.member.disband());
            }
            Ok(verdict?(job?))
        })
    }

    fn meet_newcomers(&self, size: usize, id: Option<UniqueId>) -> Result<Job> {
        let parent = self.parent;
        let mine = id.map(|id| id.to_bytes().to_vec()).unwrap_or_default();
        let offers = parent.gather(&[], mine, parent.health())?;
        let id = offers.iter().find_map(|offer| offer[..].try_into().ok());
        let place = id.map(|id| Place::Ids(vec![UniqueId::from_bytes(id)]));
        let place = place.or_else(|| parent.setup.home.clone()).ok_or_else(|| {
            let problem = "no member passed an id, and the job did not meet at a file or address";
            Error::invalid(problem, "make a UniqueId on one member, and pass it there")
        })?;
        // A member that has died will never come.
        let (setup, while_meeting) = (self.setup(), Arc::<Health>::default());
        pass_on(&while_meeting, &setup.health);
        pass_on(parent.health(), &while_meeting);
        Rendezvous::new(setup, (parent.rank(), size)).join(&place)
    }

    fn failed_on(&self, rank: usize) -> Error {
        self.parent.health().check().err().unwrap_or_else(|| {
            let problem = format_args!("rank {rank} could not join the newcomers");
            let remedy = "find the cause in its output, and try again";
            Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(rank)
        })
    }
}
