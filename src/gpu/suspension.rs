//! Lending a communicator's device memory to other work for a while.

use ccl_core::{ChildCall, Error, Result};
use ccl_cuda::MemoryUsage;

use super::connect::GpuBootstrap;
use super::{GpuCommunicator, Shared, statistics};
use crate::sys::lock;

impl GpuCommunicator {
    /// Waits for all earlier calls, and frees nearly all of this communicator's device memory. All
    /// ranks call this. Calls are then refused until [`resume`](Self::resume).
    ///
    /// Graphs, windows and registrations stay valid. Replaying a graph meanwhile is a CUDA error.
    #[doc(alias = "ncclCommSuspend")]
    pub fn suspend(&self) -> Result<()> {
        let shared @ Shared { job, executor, .. } = &*self.shared;
        let _alone = lock(&shared.suspending);
        shared.check()?;
        executor.refuse_calls().map_err(|error| error.in_call("suspend").on_rank(self.rank()))?;
        self.synchronize()?;
        let suspend = || {
            job.gather_for("suspend", &[])?;
            let _no_reader = statistics::publish(shared, &executor.readout()?)?;
            // SAFETY: each rank has refused calls, and waited for its own, before that gather.
            unsafe { executor.suspend(&GpuBootstrap::of(job)) }
        };
        job.record_child(ChildCall::Suspend, suspend)
            .map_err(|it| shared.fail(it.in_call("suspend")))
    }

    /// Undoes [`suspend`](Self::suspend). All ranks call this.
    ///
    /// If some rank's GPU has no room, all get an error and stay suspended, and may try again.
    #[doc(alias = "ncclCommResume")]
    pub fn resume(&self) -> Result<()> {
        let shared @ Shared { job, executor, .. } = &*self.shared;
        let (_alone, name) =
            (lock(&shared.suspending), |error: Error| error.in_call("resume").on_rank(self.rank()));
        shared.check()?;
        if !executor.is_suspended() {
            return Err(name(Error::invalid(
                "the communicator is not suspended",
                "resume it only once",
            )));
        }
        let resume = || {
            job.gather_for("resume", &[])?;
            executor.resume(&GpuBootstrap::of(job))
        };
        job.record_child(ChildCall::Resume, resume)
            .map_err(|it| shared.fail(name(it)))?
            .map_err(name)
    }

    /// The device memory that this rank holds for the communicator.
    #[doc(alias = "ncclCommMemStats")]
    pub fn memory_usage(&self) -> MemoryUsage {
        self.shared.executor.memory_usage()
    }
}
