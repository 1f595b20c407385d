//! Set-up as a future.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::{fmt, thread};

use ccl_core::Result;
use ccl_socket::system_error;

use super::Canceller;
use crate::sys::lock;

/// A communicator that is being set up on a thread of its own. It works on any executor.
///
/// Dropping it cancels the set-up, which the other ranks see as this rank's failure to join.
#[must_use = "dropping it cancels the set-up"]
#[doc(alias = "nonblocking", alias = "ncclInProgress")]
pub struct Connecting<C> {
    shared: Arc<Mutex<Shared<C>>>,
    /// Until the outcome has been handed over.
    canceller: Option<Canceller>,
}

struct Shared<C> {
    outcome: Option<thread::Result<Result<C>>>,
    waker: Option<Waker>,
}

impl<C: Send + 'static> Connecting<C> {
    pub(crate) fn spawn(
        canceller: Canceller,
        build: impl FnOnce() -> Result<C> + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Mutex::new(Shared { outcome: None, waker: None }));
        let theirs = shared.clone();
        let spawned = thread::Builder::new().name("ccl-set-up".into()).spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(build));
            let mut shared = lock(&theirs);
            shared.outcome = Some(outcome);
            let waker = shared.waker.take();
            drop(shared);
            waker.into_iter().for_each(Waker::wake);
        });
        if let Err(cause) = spawned {
            lock(&shared).outcome = Some(Ok(Err(system_error("start a thread", cause))));
        }
        Self { shared, canceller: Some(canceller) }
    }
}

impl<C> Future for Connecting<C> {
    type Output = Result<C>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<C>> {
        let mut shared = lock(&self.shared);
        let Some(outcome) = shared.outcome.take() else {
            shared.waker = Some(context.waker().clone());
            return Poll::Pending;
        };
        drop(shared);
        self.canceller = None;
        Poll::Ready(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<C> Drop for Connecting<C> {
    fn drop(&mut self) {
        self.canceller.iter().for_each(Canceller::cancel);
    }
}

impl<C> fmt::Debug for Connecting<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}
