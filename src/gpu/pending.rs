//! Calls that are on a stream, and own their buffers meanwhile.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, mem, thread};

use ccl_core::{Error, Result};
use ccl_cuda::Event;

use super::Shared;
use super::waiting::{Backoff, End};

/// A call that did not start, and its buffers. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Refused<B> {
    /// Why.
    pub error: Error,
    /// The buffers, untouched.
    pub buffers: B,
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(&self.error).finish()
    }
}

impl<B> fmt::Display for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Refused<B> {}

/// A call on a stream. Waiting for it, or awaiting it on any executor, gives its buffers back.
///
/// The call goes on if this is dropped or leaked, and peers notice nothing. Its buffers are then
/// dropped once it has ended, or never.
#[must_use = "this owns the call's buffers"]
pub struct Pending<B: Send + 'static> {
    buffers: Option<B>,
    end: Arc<End>,
}

impl<B: Send + 'static> Pending<B> {
    pub(super) fn new(buffers: B, event: Event, shared: Arc<Shared>) -> Self {
        Self { buffers: Some(buffers), end: Arc::new(End { event, shared }) }
    }

    /// Whether the call has ended, well or not.
    pub fn is_done(&self) -> bool {
        self.end.is_reached()
    }

    /// Waits for the call.
    pub fn wait(mut self) -> Result<B> {
        wait_until(|| self.end.has_outcome());
        self.outcome()
    }

    /// Waits for the call, and gives the buffers back even if it failed. If its stream is
    /// [held](super::GpuCommunicator::hold_streams_on_failure), that is only once it is let go.
    pub fn finish(mut self) -> (B, Result<()>) {
        wait_until(|| self.is_done());
        self.conclude()
    }

    /// Gives the buffers back at once, for more work on the same stream.
    ///
    /// # Safety
    ///
    /// Until the call has ended, they are used only by work that is ordered after it, and are not
    /// dropped.
    pub unsafe fn into_buffers(mut self) -> B {
        self.take_buffers()
    }

    fn take_buffers(&mut self) -> B {
        self.buffers.take().expect("a call that has given its buffers back is not polled again")
    }

    /// Once [`End::has_outcome`]. A call that has not ended keeps its buffers.
    fn outcome(&mut self) -> Result<B> {
        if !self.is_done() {
            self.end.shared.check()?;
        }
        let (buffers, outcome) = self.conclude();
        outcome.map(|()| buffers)
    }

    fn conclude(&mut self) -> (B, Result<()>) {
        let End { event, shared } = &*self.end;
        let reached = event.is_reached().map_err(|error| shared.fail(error));
        let outcome = reached.and_then(|_| shared.report_fault());
        (self.take_buffers(), outcome)
    }
}

impl<B: Send + 'static> Unpin for Pending<B> {}

impl<B: Send + 'static> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        if !self.end.has_outcome() {
            self.end.shared.lookout.watch(&self.end, context.waker());
            return Poll::Pending;
        }
        Poll::Ready(self.outcome())
    }
}

impl<B: Send + 'static> Drop for Pending<B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            if self.is_done() {
                return;
            }
            // Without a thread they leak, since the GPU may still use them.
            let (buffers, end) = (mem::ManuallyDrop::new(buffers), self.end.clone());
            let _ = thread::Builder::new().name("ccl-orphan".into()).spawn(move || {
                wait_until(|| end.is_reached());
                drop(mem::ManuallyDrop::into_inner(buffers));
            });
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish()
    }
}

fn wait_until(is_over: impl Fn() -> bool) {
    let mut backoff = Backoff::new();
    while !is_over() {
        backoff.pause();
    }
}
