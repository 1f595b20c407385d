//! Ending a communicator's work, and making new communicators from it.

use ccl_core::{CallRecord, Result};

use super::{GpuCommunicator, connect};
use crate::{Child, UniqueId};

impl GpuCommunicator {
    /// Ends this communicator's work on all ranks, with [`Aborted`](crate::ErrorKind::Aborted), and
    /// lets this rank's streams drain. It can still be split or shrunk.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) {
        self.shared.job.revoke();
        self.shared.executor.status().stop();
    }

    /// Like [`revoke`](Self::revoke), and also ends a split, shrink or grow that another thread is
    /// in. It returns at once, and makes no CUDA call.
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        self.shared.job.abort();
        self.shared.executor.status().stop();
    }

    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank here. All ranks call this; those that pass `None` get none.
    #[doc(alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.child().split(color, key)
    }

    /// Makes a communicator of the ranks that are left. See [`Child::shrink`].
    pub fn shrink(&self) -> Result<Self> {
        self.child().shrink()
    }

    /// Makes a communicator without the `excluded` ranks. See [`Child::shrink_excluding`].
    #[doc(alias = "ncclCommShrink")]
    pub fn shrink_excluding(&self, excluded: &[usize]) -> Result<Self> {
        self.child().shrink_excluding(excluded)
    }

    /// Makes a communicator of `size` ranks: these, and then the new ones. See [`Child::grow`].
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
        self.shared.job.waiting_ranks()
    }

    /// Makes a communicator of these ranks, and then those that wait. See [`Child::admit`].
    pub fn admit(&self) -> Result<Self> {
        self.child().admit()
    }

    /// Starts a split, shrink, grow or admit whose communicator has settings of its own.
    pub fn child(&self) -> Child<'_, Self> {
        let connect = |job: &_| {
            let status = self.shared.executor.status();
            // Set-up may wait for the GPU, so a failed parent must stop its kernels.
            if self.shared.job.health().check().is_err() {
                status.stop();
            }
            connect::connect(job, self.device(), status.is_holding())
        };
        self.shared.job.child(connect, Self::assemble)
    }

    /// For each rank, its number in the communicator that this one was split or shrunk from. It is
    /// empty if there is none.
    pub fn parent_ranks(&self) -> &[usize] {
        self.shared.job.parent_ranks()
    }

    /// This rank's latest calls and all unfinished ones, oldest first. Of the calls that graphs
    /// replay, it has those that waited for more than about 0.2 s.
    #[doc(alias = "flight recorder")]
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.shared.job.recent_calls()
    }
}
