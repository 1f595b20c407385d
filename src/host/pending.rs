//! Non-blocking calls, which own their buffers until they complete.

use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};

use ccl_core::executor::Submission;
use ccl_core::{Call, Op, RawBuffers, Result};

use super::driver::POLL_TIME;
use super::progress_thread::{ProgressThread, Watch};
use super::{Communicator, HostElement, Request};

/// Calls that do not block. Any number may be in flight, in the order that they were started.
///
/// They advance while any thread is in a call of this communicator, or in
/// [`progress`](Self::progress). Once one has been awaited or dropped unfinished, a progress thread
/// drives it. That thread is started only then, and sleeps on descriptors.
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
        // SAFETY: nothing else touches the buffers until the calls have ended.
        let requests = requests(unsafe { &mut *buffers.0.as_ptr() }).into_iter();
        let calls: Result<Vec<_>> =
            requests.map(|it| it.resolve(self.rank(), self.size())).collect();
        // SAFETY: the requests borrow only from `buffers`, which outlive the calls, or for ever.
        let started = calls.and_then(|calls| unsafe { self.submit(&calls) });
        Pending { comm: self, started, buffers: Some(buffers) }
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
        Pending { comm: self, started: unsafe { self.submit(calls) }, buffers }
    }

    /// Does a bounded amount of work for the calls in flight, and returns whether there was any.
    pub fn progress(&self) -> Result<bool> {
        self.driver.enter(|mut state| state.core.poll()).map_err(|error| self.report(error))
    }

    /// For an event loop that is about to sleep: descriptors, one of which becomes readable when
    /// [`progress`](Self::progress) has work. With `None`, call `progress` again within a
    /// millisecond. Call this again after any other use of the communicator.
    pub fn descriptors(&self) -> Result<Option<Vec<RawFd>>> {
        let armed = self.driver.enter(|mut state| {
            // The progress thread would consume the events that the caller waits for.
            if matches!(self.progress_thread.get(), Some(Ok(thread)) if thread.is_busy()) {
                return Ok(None);
            }
            let descriptors = self.driver.arm(&mut state)?;
            if state.core.poll()? {
                self.driver.wake();
            }
            Ok(descriptors)
        });
        armed.map_err(|error| self.report(error))
    }

    /// # Safety
    ///
    /// As for [`start_raw`](Self::start_raw).
    unsafe fn submit(&self, calls: &[(Call, RawBuffers)]) -> Result<Submission> {
        let submitted = self.driver.enter(|mut state| {
            state.core.journal().set_caller(0);
            // SAFETY: passed on from the caller.
            unsafe { state.core.submit(calls) }
        });
        submitted.map_err(|error| self.report(error))
    }

    fn progress_thread(&self) -> Result<&ProgressThread> {
        let start = || ProgressThread::start(self.driver.clone(), self.job.reporter());
        self.progress_thread.get_or_init(start).as_ref().map_err(Clone::clone)
    }
}

/// A `Box` without its `noalias` guarantee, so that moving it leaves pointers into it valid.
struct Owned<B>(NonNull<B>);

// SAFETY: it owns its `B`.
unsafe impl<B: Send> Send for Owned<B> {}

impl<B> Owned<B> {
    fn new(buffers: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(buffers))))
    }

    fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, and `self` is not dropped.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Owned<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A call in flight. Waiting for it, or awaiting it on any executor, gives its buffers back.
///
/// If this is dropped, the call goes on and peers notice nothing; the buffers are dropped once it
/// has ended. If it is leaked, so are they, and the call advances only along with others. Dropping
/// the communicator ends its calls, and fails those of peers that still need them.
#[doc(alias("MPI_Request", "Work"))]
#[must_use = "this owns the call's buffers"]
pub struct Pending<'a, B: Send + 'static> {
    comm: &'a Communicator,
    started: Result<Submission>,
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

    /// Drives the call to its end on this thread.
    #[doc(alias = "MPI_Wait")]
    pub fn wait(self) -> Result<B> {
        let (buffers, outcome) = self.finish();
        outcome.map(|()| buffers)
    }

    /// Like [`wait`](Self::wait), but also returns the buffers of a call that failed. It may follow
    /// an error from `(&mut pending).await`.
    pub fn finish(mut self) -> (B, Result<()>) {
        let outcome = self.started.clone().and_then(|submission| {
            let driver = &self.comm.driver;
            let waited = driver.enter(|state| {
                driver.wait(state, POLL_TIME, |core| {
                    (!core.is_done(submission)).then_some(submission)
                })
            });
            waited.map_err(|error| self.comm.report(error))
        });
        (self.take_buffers(), outcome)
    }

    /// Call this only after the call has ended.
    fn take_buffers(&mut self) -> B {
        self.buffers.take().expect("a call gives its buffers back only once").into_inner()
    }

    /// Returns whether the call has succeeded. If it is still running, sets the watch that
    /// `watch` makes. After an error no buffer is in use.
    fn poll_or_watch(&mut self, watch: impl FnOnce(&mut Self) -> Watch) -> Result<bool> {
        let (comm, submission) = (self.comm, self.started.clone()?);
        let polled = comm.driver.enter(|mut state| {
            if !state.core.is_done(submission) {
                state.core.poll()?;
            }
            if state.core.is_done(submission) {
                return Ok((true, None));
            }
            let progress_thread = comm.progress_thread().map_err(|error| state.core.stop(error))?;
            Ok((false, progress_thread.watch(&mut state, submission, watch(self))))
        });
        polled.map(|(is_done, _replaced)| is_done).map_err(|error| comm.report(error))
    }
}

impl<B: Send + 'static> Unpin for Pending<'_, B> {}

impl<B: Send + 'static> Future for Pending<'_, B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        let waker = context.waker().clone();
        match self.poll_or_watch(|_| Watch::Wake(waker))? {
            true => Poll::Ready(Ok(self.take_buffers())),
            false => Poll::Pending,
        }
    }
}

impl<B: Send + 'static> Drop for Pending<'_, B> {
    fn drop(&mut self) {
        if self.buffers.is_some() {
            let hand_over =
                |it: &mut Self| Watch::Free(ManuallyDrop::new(Box::new(it.buffers.take())));
            // The communicator keeps a failure, and later calls return it.
            let _ = self.poll_or_watch(hand_over);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish()
    }
}
