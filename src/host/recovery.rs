//! Recovery from a failure, with fewer ranks or with more.

use ccl_core::{CallRecord, Result};

use super::Communicator;
use crate::{Child, UniqueId};

impl Communicator {
    /// Ends this communicator's work on all ranks, with [`Aborted`](crate::ErrorKind::Aborted). It
    /// can still be split or shrunk.
    #[doc(alias("ncclCommRevoke", "MPIX_Comm_revoke"))]
    pub fn revoke(&self) {
        self.job.revoke();
    }

    /// Makes a communicator of the ranks that are left. See [`Child::shrink`].
    #[doc(alias = "MPIX_Comm_shrink")]
    pub fn shrink(&self) -> Result<Self> {
        self.child().shrink()
    }

    /// Makes a communicator without the `excluded` ranks. See [`Child::shrink_excluding`].
    #[doc(alias = "ncclCommShrink")]
    pub fn shrink_excluding(&self, excluded: &[usize]) -> Result<Self> {
        self.child().shrink_excluding(excluded)
    }

    /// Makes a communicator of `size` ranks: this one's, followed by the new ranks. See
    /// [`Child::grow`].
    #[doc(alias = "ncclCommGrow")]
    pub fn grow(&self, size: usize, id: Option<UniqueId>) -> Result<Self> {
        self.child().grow(size, id)
    }

    /// How many processes wait to join this [elastic](crate::Builder::elastic) job. It is one
    /// atomic load.
    ///
    /// Ranks learn it at different times, and those from 8 on may never. So combine their answers,
    /// as by an all-reduce, before all of them [`admit`](Self::admit).
    #[inline]
    pub fn waiting_ranks(&self) -> usize {
        self.job.waiting_ranks()
    }

    /// Makes a communicator of these ranks, and then those that wait. See [`Child::admit`].
    pub fn admit(&self) -> Result<Self> {
        self.child().admit()
    }

    /// Starts a split, shrink, grow or admit whose communicator has settings of its own.
    pub fn child(&self) -> Child<'_, Self> {
        self.job.child(Self::connect, Self::assemble)
    }

    /// For each rank, its number in the communicator that this one was split or shrunk from. It is
    /// empty if there is none.
    #[doc(alias = "MPI_Group_translate_ranks")]
    pub fn parent_ranks(&self) -> &[usize] {
        self.job.parent_ranks()
    }

    /// This rank's latest calls, finished or not, oldest first.
    #[doc(alias = "flight recorder")]
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.job.recent_calls()
    }
}
