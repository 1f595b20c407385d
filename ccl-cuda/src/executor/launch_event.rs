//! A caller's event that tells when a launch starts.

use std::ffi::c_void;

use ccl_core::Result;

use crate::driver::RawStream;
use crate::driver::bindings::cuda;
use crate::executor::Executor;
use crate::launch::Capture;

impl Executor {
    /// Records `event` where a launch on `stream` could start: after the stream's work and after
    /// all earlier launches. Any later, and a peer that waits for the event's waiter would hang.
    ///
    /// # Safety
    ///
    /// `event` and `stream` are live.
    pub unsafe fn record_next_launch(&self, event: *mut c_void, stream: RawStream) -> Result<()> {
        let _entered = self.device.enter()?;
        let mut launcher = self.lock();
        launcher.check_active()?;
        let order = &mut launcher.order;
        // SAFETY: the context is current, and the caller vouches for the rest.
        unsafe {
            if let Some(capture) = Capture::of(stream)? {
                order.begin_captured(stream, &capture, &self.stream)?;
                order.end_captured(stream)?;
            } else {
                order.begin_without_launch(stream, &self.stream)?;
                order.end(stream)?;
            }
            (cuda().cuEventRecord)(event, stream).or("record the launch's event")
        }
    }
}
