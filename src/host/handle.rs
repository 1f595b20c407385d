//! A call that runs in the background, and does not borrow its communicator.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ccl_core::Result;

use super::owned::Owned;
use super::progress_thread::Detached;

/// A call that runs in the background, from [`Pending::detach`](crate::Pending::detach). Waiting for
/// it, or awaiting it on any executor, gives its buffers back.
///
/// If this is dropped or leaked, the call goes on. Dropping the communicator ends the call with
/// [`Aborted`](crate::ErrorKind::Aborted).
#[doc(alias("MPI_Request", "Work"))]
#[must_use = "this owns the call's buffers"]
pub struct Handle<B: Send + 'static> {
    call: Detached,
    buffers: Option<Owned<B>>,
}

impl<B: Send + 'static> Handle<B> {
    pub(super) fn new(call: Detached, buffers: Option<Owned<B>>) -> Self {
        Self { call, buffers }
    }

    /// Whether the call has succeeded or failed.
    #[doc(alias = "MPI_Test")]
    pub fn is_done(&self) -> bool {
        self.call.test().is_some()
    }

    /// Drives the call to its end on this thread.
    #[doc(alias = "MPI_Wait")]
    pub fn wait(self) -> Result<B> {
        let (buffers, outcome) = self.finish();
        outcome.map(|()| buffers)
    }

    /// Drives the call on this thread for up to `timeout`, and returns whether it has succeeded.
    /// After `false` it goes on in the background. After an error no buffer is in use. Several
    /// threads may wait at once, and a timeout of zero only tests.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        self.call.wait_timeout(timeout)
    }

    /// Like [`wait`](Self::wait), but also returns the buffers of a call that failed. It may follow
    /// an error from `(&mut handle).await`.
    pub fn finish(mut self) -> (B, Result<()>) {
        let outcome = self.call.finish();
        (Owned::take(&mut self.buffers), outcome)
    }

    /// Like the future's `poll`, but it leaves the buffers in place, and every waker that it has
    /// been given is woken. That happens on the progress thread, with no lock held.
    #[doc(hidden)]
    pub fn poll_done(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.call.poll(context.waker())
    }
}

impl<B: Send + 'static> Unpin for Handle<B> {}

impl<B: Send + 'static> Future for Handle<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        ready!(self.call.poll_alone(context.waker()))?;
        Poll::Ready(Ok(Owned::take(&mut self.buffers)))
    }
}

impl<B: Send + 'static> Drop for Handle<B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            self.call.free(buffers);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Handle<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("is_done", &self.call.outcome().is_some()).finish()
    }
}
