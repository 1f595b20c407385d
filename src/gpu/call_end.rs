//! The end of a call that owns its buffers.

use std::ops::Range;
use std::sync::Arc;

use ccl_core::Result;
use ccl_cuda::{Event, allocation};
use smallvec::SmallVec;

use super::Shared;

/// The point in its stream at which a call has ended.
pub(super) struct CallEnd {
    pub event: Event,
    pub shared: Arc<Shared>,
    /// Unique in the communicator, and higher for later calls.
    pub number: u64,
    /// The device addresses that peers may have been allowed to write, in this call or in those
    /// that it is chained to.
    pub outputs: SmallVec<[Range<u64>; 1]>,
    /// False for a type of the caller's, whose drop may hand the memory on, to a pool for example.
    pub drop_frees_output: bool,
}

impl CallEnd {
    /// After an error of the context, nothing runs in it.
    pub fn is_reached(&self) -> bool {
        self.event.is_reached().unwrap_or(true)
    }

    /// Whether the call has ended, or has failed on a stream that is held and so will not end.
    pub fn has_outcome(&self) -> bool {
        let is_holding = self.shared.executor.status().is_holding();
        is_holding && self.shared.check().is_err() || self.is_reached()
    }

    /// The call's outcome, once the end has been reached. A failure is passed on to all ranks.
    pub fn outcome(&self) -> Result<()> {
        self.event.is_reached().map_err(|error| self.shared.fail(error))?;
        self.shared.report_fault()
    }

    /// Ensures that no peer writes the output any more, even if the call has failed.
    ///
    /// # Safety
    ///
    /// The end has been reached, and the call's buffers have not been given back or dropped.
    pub unsafe fn detach_output(&self) {
        if self.shared.executor.status().has_fault() {
            // SAFETY: the call still owns its outputs, and its kernel and all earlier ones have ended.
            self.outputs.iter().for_each(|output| unsafe { allocation::detach(output) });
        }
    }

    /// Drops the call's buffers. It reports no failure, since a forked child may be the caller.
    ///
    /// # Safety
    ///
    /// The end has been reached.
    pub unsafe fn drop_buffers<B>(&self, buffers: B) {
        if !self.drop_frees_output {
            // SAFETY: passed on from the caller, and the buffers are still here.
            unsafe { self.detach_output() };
        }
        drop(buffers);
    }
}
