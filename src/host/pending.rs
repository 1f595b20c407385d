//! Non-blocking calls, which own their buffers until they complete.

use std::fmt;
use std::os::fd::RawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ccl_core::executor::Submission;
use ccl_core::{Call, Op, RawBuffers, Result};

use super::driver::deadline_after;
use super::owned::Owned;
use super::progress_thread::{Detached, ProgressThread};
use super::{Communicator, Handle, HostElement, Request};

/// Calls that do not block. Any number may be in flight, in the order that they were started.
///
/// They advance while any thread is in a call of this communicator, or in
/// [`progress`](Self::progress). Once one has been [detached](Pending::detach), awaited or dropped
/// unfinished, a progress thread drives it. That thread is started only then, and sleeps on
/// descriptors.
impl Communicator {
    /// Starts an [`all_reduce`](Self::all_reduce) in place.
    #[doc(alias = "MPI_Iallreduce")]
    pub fn start_all_reduce<T: HostElement, B>(&self, data: B, op: Op) -> Pending<'_, B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(data, |data| Request::all_reduce(data, op))
    }

    /// Starts the call that `request` builds on `buffers`.
    ///
    /// ```
    /// # use ccl::{Builder, Request};
    /// # let comm = Builder::local(1)?.remove(0).build()?;
    /// let buffers = ([comm.rank() as u32], vec![0; comm.size()]);
    /// let pending = comm.start(buffers, |(mine, all)| Request::all_gather((&*mine, all)));
    /// let (_, all) = pending.wait()?;
    /// # assert_eq!(all, [0]);
    /// # Ok::<(), ccl::Error>(())
    /// ```
    #[doc(alias("MPI_Isend", "MPI_Irecv", "nonblocking"))]
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        request: impl for<'b> FnOnce(&'b mut B) -> Request<'b>,
    ) -> Pending<'_, B> {
        self.start_group(buffers, |buffers| vec![request(buffers)])
    }

    /// Starts the [`group`](Self::group) that `requests` builds on `buffers`.
    pub fn start_group<B: Send + 'static>(
        &self,
        buffers: B,
        requests: impl for<'b> FnOnce(&'b mut B) -> Vec<Request<'b>>,
    ) -> Pending<'_, B> {
        let buffers = Owned::new(buffers);
        // SAFETY: the buffers are kept until the calls have ended.
        let started = unsafe { self.submit_requests(&buffers, requests) };
        Pending { comm: self, started, detached: None, buffers: Some(buffers) }
    }

    /// Starts a group of calls on raw pointers. `owner` is kept until
    /// they have ended.
    ///
    /// # Safety
    ///
    /// As for [`run_raw`](Self::run_raw), until `owner` is given back or dropped.
    pub unsafe fn start_raw<B: Send + 'static>(
        &self,
        calls: &[(Call, RawBuffers)],
        owner: B,
    ) -> Pending<'_, B> {
        let buffers = Some(Owned::new(owner));
        // SAFETY: passed on from the caller.
        Pending { comm: self, started: unsafe { self.submit(calls) }, detached: None, buffers }
    }

    /// Does a bounded amount of work for the calls in flight, and returns whether there was any.
    pub fn progress(&self) -> Result<bool> {
        let polled = self.driver.enter(|mut state| self.driver.poll(&mut state));
        polled.map_err(|error| self.report(error))
    }

    /// For an event loop that is about to sleep: descriptors, one of which becomes readable when
    /// [`progress`](Self::progress) has work. With `None`, call `progress` again within a
    /// millisecond. Call this again after any other use of the communicator.
    pub fn descriptors(&self) -> Result<Option<Vec<RawFd>>> {
        let armed = self.driver.enter(|mut state| {
            // The progress thread would consume the events that the caller waits for.
            if self.driver.background.has_calls() {
                return Ok(None);
            }
            let descriptors = self.driver.arm(&mut state)?;
            if self.driver.poll(&mut state)? {
                self.driver.wake();
            }
            Ok(descriptors)
        });
        armed.map_err(|error| self.report(error))
    }

    /// # Safety
    ///
    /// Until the calls have ended, `buffers` and all that they borrow stay valid and untouched.
    pub(super) unsafe fn submit_requests<B>(
        &self,
        buffers: &Owned<B>,
        requests: impl for<'b> FnOnce(&'b mut B) -> Vec<Request<'b>>,
    ) -> Result<Submission> {
        // SAFETY: passed on from the caller.
        let requests = requests(unsafe { &mut *buffers.as_ptr() }).into_iter();
        let calls: Result<Vec<_>> =
            requests.map(|it| it.resolve(self.rank(), self.size())).collect();
        // SAFETY: the requests borrow only from `buffers`, or for ever.
        calls.and_then(|calls| unsafe { self.submit(&calls) })
    }

    /// # Safety
    ///
    /// As for [`start_raw`](Self::start_raw).
    unsafe fn submit(&self, calls: &[(Call, RawBuffers)]) -> Result<Submission> {
        let submitted = self.driver.enter(|mut state| {
            state.core.journal().set_caller(0);
            state.idle_since = None;
            // SAFETY: passed on from the caller.
            unsafe { state.core.submit(calls) }
        });
        submitted.map_err(|error| self.report(error))
    }

    /// Hands a call to the progress thread, unless it has ended. With `polls`, it polls once first.
    pub(super) fn detach(&self, started: Result<Submission>, polls: bool) -> Detached {
        let submission = match started {
            Ok(submission) => submission,
            Err(error) => return Detached::Ended(Err(error)),
        };
        let detached = self.driver.enter(|mut state| {
            if (polls || state.core.is_cancelled()) && !state.core.is_done(submission) {
                self.driver.poll(&mut state)?;
            }
            if state.core.is_done(submission) {
                return Ok(Detached::Ended(Ok(())));
            }
            let start = || ProgressThread::start(self.driver.clone(), &self.job);
            match self.progress_thread.get_or_init(start) {
                Ok(thread) => Ok(thread.adopt(&mut state.core, submission)),
                Err(error) => Err(state.core.stop(error.clone())),
            }
        });
        if let Ok(Detached::Running { .. }) = detached {
            self.driver.background.resume();
        }
        detached.unwrap_or_else(|error| Detached::Ended(Err(self.report(error))))
    }
}

/// A call in flight. Waiting for it, or awaiting it on any executor, gives its buffers back. To
/// overlap it with work on this thread, or to store it, [`detach`](Self::detach) it.
///
/// If this is dropped, the call goes on and peers notice nothing; the buffers are dropped once it
/// has ended. If it is leaked, so are they, and the call advances only along with others. Dropping
/// the communicator ends its calls, and fails those of peers that still need them.
#[doc(alias("MPI_Request", "Work"))]
#[must_use = "this owns the call's buffers"]
pub struct Pending<'a, B: Send + 'static> {
    comm: &'a Communicator,
    started: Result<Submission>,
    /// Set once this has been polled as a future.
    detached: Option<Detached>,
    buffers: Option<Owned<B>>,
}

impl<B: Send + 'static> Pending<'_, B> {
    /// Whether the call has succeeded or failed. This makes no progress.
    #[doc(alias = "MPI_Test")]
    pub fn is_done(&self) -> bool {
        let Ok(submission) = self.started else { return true };
        let core = &self.comm.driver.lock().core;
        core.is_done(submission) || core.is_cancelled()
    }

    /// Lets the call run in the background, with no async runtime. The handle does not borrow the
    /// communicator, so one struct can hold both.
    ///
    /// ```
    /// # use ccl::{Builder, Op};
    /// # let comm = Builder::local(1)?.remove(0).build()?;
    /// let sums = comm.start_all_reduce(vec![1.0_f32; 1 << 20], Op::Sum).detach();
    /// // Compute here.
    /// let sums = sums.wait()?;
    /// # assert_eq!(sums[0], 1.0);
    /// # Ok::<(), ccl::Error>(())
    /// ```
    #[doc(alias("background", "overlap"))]
    pub fn detach(mut self) -> Handle<B> {
        let call = self.detached.take();
        let call = call.unwrap_or_else(|| self.comm.detach(self.started.clone(), false));
        Handle::new(call, self.buffers.take())
    }

    /// Drives the call to its end on this thread.
    #[doc(alias = "MPI_Wait")]
    pub fn wait(self) -> Result<B> {
        let (buffers, outcome) = self.finish();
        outcome.map(|()| buffers)
    }

    /// Drives the call on this thread for up to `timeout`, and returns whether it has succeeded.
    /// After `false` it is still in flight. After an error no buffer is in use.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let waited = self.comm.driver.wait_for(self.started.clone()?, deadline_after(timeout));
        waited.map_err(|error| self.comm.report(error))
    }

    /// Like [`wait`](Self::wait), but also returns the buffers of a call that failed. It may follow
    /// an error from `(&mut pending).await`.
    pub fn finish(mut self) -> (B, Result<()>) {
        let outcome = self.started.clone().and_then(|submission| {
            let waited = self.comm.driver.wait_for(submission, None);
            waited.map(drop).map_err(|error| self.comm.report(error))
        });
        (Owned::take(&mut self.buffers), outcome)
    }

    fn detached(&mut self) -> &mut Detached {
        self.detached.get_or_insert_with(|| self.comm.detach(self.started.clone(), true))
    }
}

impl<B: Send + 'static> Unpin for Pending<'_, B> {}

impl<B: Send + 'static> Future for Pending<'_, B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        ready!(self.detached().poll_alone(context.waker()))?;
        Poll::Ready(Ok(Owned::take(&mut self.buffers)))
    }
}

impl<B: Send + 'static> Drop for Pending<'_, B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            // The communicator keeps a failure, and later calls return it.
            self.detached().free(buffers);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish()
    }
}
