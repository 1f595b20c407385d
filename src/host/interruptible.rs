//! Blocking calls that a language runtime can end on a signal.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use ccl_core::executor::Submission;
use ccl_core::{Call, RawBuffers, Result};

use super::Communicator;
use super::driver::deadline_after;

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

impl Communicator {
    /// Like [`run_raw`](Self::run_raw), but it asks `should_stop` about every 50 ms, with no lock
    /// held. If that returns `true` or panics, the communicator is aborted.
    ///
    /// # Safety
    ///
    /// As for [`run_raw`](Self::run_raw).
    #[doc(hidden)]
    pub unsafe fn run_raw_interruptible(
        &self,
        calls: &[(Call, RawBuffers)],
        should_stop: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        // SAFETY: passed on from the caller; `keep_waiting` returns only with no buffer in use.
        match unsafe { self.driver.run(calls, Some(CHECK_INTERVAL)) } {
            Ok(None) => Ok(()),
            Ok(Some(submission)) => self.keep_waiting(submission, should_stop),
            Err(error) => Err(self.report(error)),
        }
    }

    #[cold]
    fn keep_waiting(
        &self,
        submission: Submission,
        should_stop: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        loop {
            let answer = catch_unwind(AssertUnwindSafe(&mut *should_stop));
            if !matches!(answer, Ok(false)) {
                self.abort_and_release();
                return answer.map_or_else(|panic| resume_unwind(panic), |_| self.check());
            }
            let waited = self.driver.wait_for(submission, deadline_after(CHECK_INTERVAL));
            if waited.map_err(|error| self.report(error))? {
                return Ok(());
            }
        }
    }
}
