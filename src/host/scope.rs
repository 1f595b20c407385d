//! Calls that run in the background on borrowed buffers.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccl_core::{Op, Result};

use super::owned::Owned;
use super::progress_thread::Detached;
use super::{Communicator, HostElement, Request};
use crate::sys::lock;

impl Communicator {
    /// Runs `body`, which may start calls on borrowed buffers, and then waits for those calls. They
    /// run in the background meanwhile.
    ///
    /// It returns the error of `body`, or else the first one that no handle's `wait` or `finish` has
    /// returned. If `body` panics with a call in flight, the communicator is aborted.
    ///
    /// ```
    /// # use ccl::{Builder, Op};
    /// # let comm = Builder::local(1)?.remove(0).build()?;
    /// let mut gradients = vec![0.0_f32; 1 << 20];
    /// comm.scope(|scope| {
    ///     for bucket in gradients.chunks_mut(1 << 18) {
    ///         bucket.fill(1.0); // This overlaps with the earlier buckets' calls.
    ///         scope.start_all_reduce(bucket, Op::Avg);
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(gradients[0], 1.0);
    /// # Ok::<(), ccl::Error>(())
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let comm = ccl::Builder::local(1)?.remove(0).build()?;
    /// comm.scope(|scope| {
    ///     let mut local = [1.0_f32];
    ///     std::mem::forget(scope.start_all_reduce(&mut local, ccl::Op::Sum));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn scope<'env, T>(&'env self, body: impl FnOnce(&Scope<'env>) -> Result<T>) -> Result<T> {
        let scope = Scope { comm: self, calls: Mutex::default() };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let value = body(&scope);
            let waited = scope.wait_for_all();
            value.and_then(|value| waited.map(|()| value))
        }));
        outcome.unwrap_or_else(|panic| {
            // Peers may never make the matching calls, since this rank skips the rest of `body`.
            if lock(&scope.calls).iter().any(|it| it.call.outcome().is_none()) {
                self.abort_and_release();
            }
            resume_unwind(panic)
        })
    }
}

/// A call's buffers, until its handle takes them.
type Slot<B> = Mutex<Option<Owned<B>>>;

trait AnySlot: Send + Sync {
    fn is_taken(&self) -> bool;
}

impl<B: Send> AnySlot for Slot<B> {
    fn is_taken(&self) -> bool {
        lock(self).is_none()
    }
}

/// The scope keeps each call and its buffers itself, so a handle may be dropped or leaked.
struct ScopedCall<'env> {
    call: Detached,
    buffers: Arc<dyn AnySlot + 'env>,
}

/// Starts calls whose buffers may be borrowed for `'env`. See [`Communicator::scope`].
pub struct Scope<'env> {
    comm: &'env Communicator,
    /// The mutex also makes `'env` invariant, so that it cannot shrink to a shorter borrow.
    calls: Mutex<Vec<ScopedCall<'env>>>,
}

impl<'env> Scope<'env> {
    /// Like [`Communicator::start_all_reduce`].
    pub fn start_all_reduce<T: HostElement, B>(&self, data: B, op: Op) -> ScopedHandle<'_, B>
    where
        B: AsMut<[T]> + Send + 'env,
    {
        self.start(data, |data| Request::all_reduce(data, op))
    }

    /// Like [`Communicator::start`].
    pub fn start<B: Send + 'env>(
        &self,
        buffers: B,
        request: impl for<'b> FnOnce(&'b mut B) -> Request<'b>,
    ) -> ScopedHandle<'_, B> {
        self.start_group(buffers, |buffers| vec![request(buffers)])
    }

    /// Like [`Communicator::start_group`].
    pub fn start_group<B: Send + 'env>(
        &self,
        buffers: B,
        requests: impl for<'b> FnOnce(&'b mut B) -> Vec<Request<'b>>,
    ) -> ScopedHandle<'_, B> {
        self.forget_finished();
        let buffers = Owned::new(buffers);
        // SAFETY: the scope keeps the buffers, and ends the call within `'env`.
        let started = unsafe { self.comm.submit_requests(&buffers, requests) };
        let (call, buffers) =
            (self.comm.detach(started, false), Arc::new(Mutex::new(Some(buffers))));
        lock(&self.calls).push(ScopedCall { call: call.clone(), buffers: buffers.clone() });
        ScopedHandle { call, buffers, scope: PhantomData }
    }

    /// Keeps a scope that lasts for a whole job from growing. It runs once for each doubling.
    fn forget_finished(&self) {
        let mut calls = lock(&self.calls);
        if calls.len() < calls.capacity() {
            return;
        }
        let is_finished = |it: &mut ScopedCall<'_>| {
            it.call.outcome().is_some_and(|outcome| outcome.is_ok() || it.buffers.is_taken())
        };
        let finished: Vec<_> = calls.extract_if(.., is_finished).collect();
        let unfinished = calls.len();
        calls.reserve(unfinished);
        // Dropping buffers runs user code.
        drop(calls);
        drop(finished);
    }

    fn wait_for_all(&self) -> Result<()> {
        let mut first = Ok(());
        for ScopedCall { call, buffers } in lock(&self.calls).iter() {
            let outcome = call.finish();
            if !buffers.is_taken() {
                first = first.and(outcome);
            }
        }
        first
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(self.comm).finish()
    }
}

/// A call of a [`Scope`]. Wait for it to use its buffers before the scope ends.
pub struct ScopedHandle<'scope, B> {
    call: Detached,
    buffers: Arc<Slot<B>>,
    scope: PhantomData<&'scope ()>,
}

impl<B> ScopedHandle<'_, B> {
    /// Whether the call has succeeded or failed.
    pub fn is_done(&self) -> bool {
        self.call.test().is_some()
    }

    /// Drives the call to its end on this thread.
    pub fn wait(self) -> Result<B> {
        let (buffers, outcome) = self.finish();
        outcome.map(|()| buffers)
    }

    /// Like [`Handle::wait_timeout`](crate::Handle::wait_timeout).
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        self.call.wait_timeout(timeout)
    }

    /// Like [`wait`](Self::wait), but also returns the buffers of a call that failed.
    pub fn finish(self) -> (B, Result<()>) {
        let outcome = self.call.finish();
        let buffers = Owned::take(&mut lock(&self.buffers));
        (buffers, outcome)
    }
}

impl<B> fmt::Debug for ScopedHandle<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedHandle").field("is_done", &self.call.outcome().is_some()).finish()
    }
}
