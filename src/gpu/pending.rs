//! Calls that are on a stream, and own their buffers meanwhile.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use ccl_core::{Error, Result};

use super::call_end::CallEnd;
use super::poller::Backoff;

const GIVEN_BACK: &str = "a call that has given its buffers back is not used again";

/// A call that did not start, and its buffers. Either its arguments were wrong, or the communicator
/// had already failed. `?` turns it into an [`Error`].
#[doc(alias("StartError", "EnqueueError"))]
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
/// dropped once it has ended, on one thread that the communicator starts for that, or never.
#[doc(alias("Work", "Request", "Handle"))]
#[must_use = "this owns the call's buffers"]
pub struct Pending<B: Send + 'static> {
    buffers: Option<B>,
    end: Arc<CallEnd>,
}

impl<B: Send + 'static> Pending<B> {
    pub(super) fn new(buffers: B, end: CallEnd) -> Self {
        Self { buffers: Some(buffers), end: Arc::new(end) }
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

    /// Waits for up to `timeout`, and returns whether the call has succeeded. After `false` it goes
    /// on. The buffers stay here in any case, and a timeout of zero only tests.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        wait_until(|| self.end.has_outcome() || start.elapsed() >= timeout);
        if self.is_done() {
            return self.end.outcome().map(|()| true);
        }
        if self.end.shared.executor.status().is_holding() {
            self.end.shared.check()?;
        }
        Ok(false)
    }

    /// Chains a collective to this call, on the same buffers and with no wait on the host. `next`
    /// passes its argument to that collective as the buffers. The result ends when both have, and
    /// fails if either does.
    ///
    /// The stream may differ, but a call of another communicator is refused. A refusal gives this
    /// call back.
    ///
    /// ```no_run
    /// # use ccl::gpu::{GpuBuffer, GpuCommunicator, Stream};
    /// # fn sum(comm: &GpuCommunicator, data: GpuBuffer<f32>, stream: &Stream) -> ccl::Result<()> {
    /// let scattered = comm.reduce_scatter(data, ccl::Op::Sum, stream)?;
    /// let data = scattered.then(|data| comm.all_gather(data, stream))?.wait()?;
    /// # Ok(())
    /// # }
    /// ```
    #[doc(alias = "chain")]
    pub fn then(
        self,
        next: impl FnOnce(Self) -> Result<Pending<Self>, Refused<Self>>,
    ) -> Result<Self, Refused<Self>> {
        let mut later = next(self)?;
        // The later call's end comes after this one's, and covers its outputs.
        let buffers = Some(later.take_buffers().take_buffers());
        Ok(Self { buffers, end: later.end.clone() })
    }

    /// Waits for the call, and gives the buffers back even if it failed. If its stream is
    /// [held](super::GpuCommunicator::hold_streams_on_failure), that is only once it is released.
    ///
    /// No peer writes to them afterwards, unless they are
    /// [registered](super::GpuCommunicator::register). To ensure that after a failure, a
    /// [`GpuBuffer`](super::GpuBuffer) that peers could write is copied to new memory at the same
    /// address. While the GPU has no room for the copy, reading or writing the buffer gives an
    /// error, and calls on it are refused.
    pub fn finish(mut self) -> (B, Result<()>) {
        wait_until(|| self.is_done());
        let (buffers, outcome) = (self.take_buffers(), self.end.outcome());
        if outcome.is_err() {
            // SAFETY: the call has ended, and the buffers are still here.
            unsafe { self.end.detach_output() };
        }
        (buffers, outcome)
    }

    /// Gives the buffers back at once, for your own work on the same stream. For another collective,
    /// use [`then`](Self::then).
    ///
    /// # Safety
    ///
    /// Until the call has ended, they are used only by work that is ordered after it, and are not
    /// dropped. If the call fails, a peer may go on writing its output, as after
    /// [`enqueue_raw`](super::GpuCommunicator::enqueue_raw).
    pub unsafe fn into_buffers(mut self) -> B {
        self.take_buffers()
    }

    pub(super) fn buffers(&self) -> &B {
        self.buffers.as_ref().expect(GIVEN_BACK)
    }

    pub(super) fn end(&self) -> &Arc<CallEnd> {
        &self.end
    }

    fn take_buffers(&mut self) -> B {
        self.buffers.take().expect(GIVEN_BACK)
    }

    /// Once [`CallEnd::has_outcome`]. A call that has not ended keeps its buffers.
    fn outcome(&mut self) -> Result<B> {
        if !self.is_done() {
            self.end.shared.check()?;
        }
        let buffers = self.take_buffers();
        match self.end.outcome() {
            Ok(()) => Ok(buffers),
            Err(error) => {
                // SAFETY: the call has ended.
                unsafe { self.end.drop_buffers(buffers) };
                Err(error)
            }
        }
    }
}

impl<B: Send + 'static> Unpin for Pending<B> {}

impl<B: Send + 'static> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        if !self.end.has_outcome() {
            self.end.shared.poller.watch(&self.end, context.waker());
            return Poll::Pending;
        }
        Poll::Ready(self.outcome())
    }
}

impl<B: Send + 'static> Drop for Pending<B> {
    fn drop(&mut self) {
        let Some(buffers) = self.buffers.take().filter(|_| mem::needs_drop::<B>()) else { return };
        if self.is_done() {
            // SAFETY: the call has ended.
            unsafe { self.end.drop_buffers(buffers) };
        } else {
            self.end.shared.dropped.keep(self.end.clone(), Box::new(buffers));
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
