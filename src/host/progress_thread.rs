//! The progress thread. It drives the calls that are detached, awaited as futures or dropped
//! unfinished, while no caller waits.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::executor::{Communicator, Submission};
use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::system_error_with;

use super::background::{Turn, Work};
use super::completion::{Action, Completion};
use super::driver::{Driver, deadline_after, panicked};
use crate::bootstrap::Job;

struct Shared {
    driver: Arc<Driver>,
    rank: usize,
    /// Tells the other ranks of a failure, and finds its root cause.
    report: Box<dyn Fn(Error) + Send + Sync>,
}

/// The handle of the progress thread. Dropping it stops the thread without joining it.
pub(super) struct ProgressThread {
    shared: Arc<Shared>,
    process: u32,
}

impl ProgressThread {
    pub fn start(driver: Arc<Driver>, job: &Job) -> Result<Self> {
        let shared =
            Arc::new(Shared { driver, rank: job.rank(), report: Box::new(job.reporter()) });
        let theirs = shared.clone();
        thread::Builder::new()
            .name("ccl-progress".into())
            .spawn(move || theirs.serve())
            .map_err(|cause| system_error_with("start a thread", cause, "raise `ulimit -u`"))?;
        Ok(Self { shared, process: std::process::id() })
    }

    /// Takes over a submission that is not done.
    pub fn adopt(&self, core: &mut Communicator, submission: Submission) -> Detached {
        let completion = self.shared.driver.background.add(core, submission);
        Detached::Running {
            submission,
            completion,
            thread: ThreadRef(Arc::downgrade(&self.shared)),
        }
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        // A forked child has no such thread, and may have copied a lock that it held.
        if self.process == std::process::id() {
            self.shared.driver.background.close();
            self.shared.driver.wake();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let background = &self.driver.background;
        loop {
            match background.next_work() {
                Work::Run(actions) => actions.into_iter().for_each(Action::run),
                Work::Drive(turn) => {
                    let start = Instant::now();
                    let outcome = catch_unwind(AssertUnwindSafe(|| self.drive(turn)));
                    if let Err(error) = outcome.unwrap_or_else(|_| Err(panicked())) {
                        self.fail(error);
                    }
                    background.end_turn(turn, start.elapsed());
                }
                Work::Exit => break,
            }
        }
        self.end_calls(dropped());
        background.take_due().into_iter().for_each(Action::run);
    }

    fn drive(&self, turn: Turn) -> Result<bool> {
        let awaited = |_: &mut Communicator| self.driver.background.awaited(turn);
        self.driver.enter(|state| self.driver.drive(state, Duration::ZERO, None, awaited))
    }

    fn fail(&self, error: Error) {
        if self.driver.background.is_closed() {
            return self.end_calls(dropped());
        }
        (self.report)(error.clone());
        self.end_calls(self.driver.health.check().err().unwrap_or(error));
    }

    fn end_calls(&self, error: Error) {
        let error = error.on_rank(self.rank);
        self.driver.enter(|mut state| self.driver.background.fail(&mut state.core, &error));
    }
}

fn dropped() -> Error {
    let problem = "the communicator was dropped before the call had ended";
    Error::new(ErrorKind::Aborted, problem, "wait for its calls before you drop it")
}

/// It is weak, so that a handle does not keep the links of a dropped communicator open. The thread
/// completes all calls before it lets go.
#[derive(Clone)]
pub(super) struct ThreadRef(Weak<Shared>);

/// A call that needs no caller to drive it. Once it has an outcome, no buffer is in use.
#[derive(Clone)]
pub(super) enum Detached {
    Ended(Result<()>),
    Running { submission: Submission, completion: Arc<Completion>, thread: ThreadRef },
}

impl Detached {
    pub fn outcome(&self) -> Option<&Result<()>> {
        match self {
            Self::Ended(outcome) => Some(outcome),
            Self::Running { completion, .. } => completion.outcome(),
        }
    }

    fn running(&self) -> Option<(Submission, Arc<Shared>)> {
        let Self::Running { submission, completion, thread } = self else { return None };
        completion.outcome().is_none().then(|| Some((*submission, thread.0.upgrade()?)))?
    }

    /// The outcome, for a caller that will ask again and does not drive.
    pub fn test(&self) -> Option<&Result<()>> {
        match self.running() {
            Some((_, shared)) if shared.driver.background.is_closed() => {
                shared.end_calls(dropped())
            }
            Some((_, shared)) => shared.driver.background.hurry(),
            None => {}
        }
        self.outcome()
    }

    /// Drives the call on this thread until it ends, or until `deadline`.
    fn wait(&self, deadline: Option<Instant>) -> Option<&Result<()>> {
        if let Some((submission, shared)) = self.running() {
            if shared.driver.background.is_closed() {
                shared.end_calls(dropped());
            } else if let Err(error) = shared.driver.wait_for(submission, deadline) {
                shared.fail(error);
            }
        }
        self.outcome()
    }

    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let outcome =
            if timeout.is_zero() { self.test() } else { self.wait(deadline_after(timeout)) };
        outcome.cloned().transpose().map(|done| done.is_some())
    }

    pub fn finish(&self) -> Result<()> {
        self.wait(None).expect("a wait without a deadline ends with the call").clone()
    }

    /// Adds `waker` to those that the call's end wakes.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        if let Self::Running { completion, .. } = self {
            drop(completion.add(Action::Wake(waker.clone())));
        }
        self.test().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// Like [`poll`](Self::poll), with `waker` in place of the earlier ones.
    pub fn poll_alone(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if let Self::Running { completion, .. } = self {
            completion.forget_wakers();
        }
        self.poll(waker)
    }

    /// Drops `buffers` once the call has ended.
    pub fn free(&mut self, buffers: impl Send + 'static) {
        if let Self::Running { completion, .. } = self {
            let refused = completion.add(Action::Free(ManuallyDrop::new(Box::new(buffers))));
            if let Some(Action::Free(buffers)) = refused {
                drop(ManuallyDrop::into_inner(buffers));
            }
            completion.forget_wakers();
        }
    }
}
