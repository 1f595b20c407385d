//! Shrinking a communicator to its survivors.

use ccl_core::{ChildCall, Error, ErrorKind, Result};

use super::{Child, Vote};
use crate::bootstrap::job::Job;

impl<C> Child<'_, C> {
    /// Makes a communicator of the ranks that are left, in their order. It revokes the parent,
    /// which brings the other ranks out of their calls, and all of them then call this.
    ///
    /// All survivors get the same communicator, whoever dies meanwhile; a late death shows as its
    /// first failure. A rank that does not call within the set-up timeout is left out.
    ///
    /// Silent ranks may be running beyond a network partition, so this fails unless the callers
    /// outnumber them, or equal them and include the lowest rank.
    #[doc(alias = "MPIX_Comm_shrink", alias = "NCCL_SHRINK_ABORT")]
    pub fn shrink(self) -> Result<C> {
        self.run("shrink", |has_shrunk| {
            if *has_shrunk {
                let problem = "the survivors have already gone on from this communicator";
                return Err(Error::invalid(problem, "use the one that the first shrink made"));
            }
            self.parent.record_child(ChildCall::Shrink, || self.shrink_to_survivors(has_shrunk))
        })
    }

    fn shrink_to_survivors(&self, has_shrunk: &mut bool) -> Result<C> {
        let mut job = self.survivors(self.parent, has_shrunk)?;
        loop {
            let error = match job.form(None).and_then(|()| (self.connect)(&job)) {
                Ok(assemble) => return Ok(assemble(job)),
                Err(error) => error,
            };
            self.attempt.check()?;
            if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted) {
                return Err(self.in_parent(&error, &job));
            }
            // Some ranks may have returned with this job, so there is no way back to the
            // parent. They will shrink it too.
            let next = self.survivors(&job, has_shrunk);
            let mut next = next.map_err(|error| self.in_parent(&error, &job))?;
            next.parent_ranks.iter_mut().for_each(|it| *it = job.parent_ranks()[*it]);
            job = next;
        }
    }

    /// The job of the survivors of `job`, with its directory.
    fn survivors(&self, job: &Job, has_shrunk: &mut bool) -> Result<Job> {
        job.revoke();
        let mut listener = self.listen()?;
        *has_shrunk = true;
        loop {
            // A rank that was still growing has now seen the failure, and will vote again.
            let ballots = job.agree(Vote::Shrink, &listener.peer_info, &self.attempt)?;
            let member = |(rank, bytes): &(usize, Vec<u8>)| {
                Some((*rank, bytes.strip_prefix(&[Vote::Shrink as u8])?.to_vec()))
            };
            if let Some(members) = ballots.iter().map(member).collect::<Option<Vec<_>>>() {
                listener.advertised_at = job.control.act(|state| state.member.agreed_at());
                let (child, peer_infos) = self.start(listener, members.into_iter())?;
                child.control.act(|state| state.member.set_directory(peer_infos));
                return Ok(child);
            }
        }
    }
}
