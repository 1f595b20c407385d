//! Ending a communicator's work, and making new communicators from it.

use ccl_core::{Error, ErrorKind, Result};

use super::GpuCommunicator;

impl GpuCommunicator {
    /// Ends this communicator's work on all ranks, and lets this rank's streams drain.
    pub fn abort(&self) {
        let (rank, remedy) = (self.rank(), "make a new communicator");
        let problem = format_args!("rank {rank} aborted the communicator");
        self.shared.job.fail(Error::new(ErrorKind::Aborted, problem, remedy).with_peer(rank));
        self.shared.executor.status().stop();
    }

    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank here. All ranks call this; those that pass `None` get none.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        let holds = self.shared.executor.status().is_holding();
        let job = self.shared.job.split(color, key)?;
        job.map(|job| Self::new(job, self.device(), holds)).transpose()
    }
}
