//! Calls that are on a stream, and own their buffers meanwhile.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, mem, thread};

use ccl_core::{Error, Result};
use ccl_cuda::Event;

use super::Shared;
use super::waiting::Backoff;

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
    end: Arc<Event>,
    shared: Arc<Shared>,
}

impl<B: Send + 'static> Pending<B> {
    pub(super) fn new(buffers: B, end: Event, shared: Arc<Shared>) -> Self {
        Self { buffers: Some(buffers), end: Arc::new(end), shared }
    }

    /// Whether the call has ended, well or not.
    pub fn is_done(&self) -> bool {
        has_ended(&self.end)
    }

    /// Waits for the call.
    pub fn wait(self) -> Result<B> {
        let (buffers, outcome) = self.finish();
        outcome.map(|()| buffers)
    }

    /// Waits for the call, and gives the buffers back even if it failed.
    pub fn finish(mut self) -> (B, Result<()>) {
        await_end(&self.end);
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

    fn conclude(&mut self) -> (B, Result<()>) {
        let reached = self.end.is_reached().map_err(|error| self.shared.fail(error));
        (self.take_buffers(), reached.and_then(|_| self.shared.report_fault()))
    }
}

impl<B: Send + 'static> Unpin for Pending<B> {}

impl<B: Send + 'static> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        if !self.is_done() {
            self.shared.lookout.watch(&self.end, context.waker());
            return Poll::Pending;
        }
        let (buffers, outcome) = self.conclude();
        Poll::Ready(outcome.map(|()| buffers))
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
                await_end(&end);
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

/// After an error of the context, nothing runs in it.
fn has_ended(end: &Event) -> bool {
    end.is_reached().unwrap_or(true)
}

fn await_end(end: &Event) {
    let mut backoff = Backoff::new();
    while !has_ended(end) {
        backoff.pause();
    }
}
