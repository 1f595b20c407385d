//! The progress thread. It drives the calls that no caller is blocked in: those awaited as futures,
//! and those dropped unfinished.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::Duration;

use ccl_core::executor::Submission;
use ccl_core::{Error, Result};
use ccl_socket::system_error_with;

use super::driver::{Driver, State, panicked};

/// What to do when a submission has ended.
pub(super) enum Watch {
    Wake(Waker),
    /// Drop these buffers. They leak if the call is never seen to end.
    Free(ManuallyDrop<Box<dyn Send>>),
}

impl Watch {
    /// This runs user code, whose panic must not end the thread that other calls rely on.
    fn fire(self) {
        let _ = catch_unwind(AssertUnwindSafe(|| match self {
            Self::Wake(waker) => waker.wake(),
            Self::Free(buffers) => drop(ManuallyDrop::into_inner(buffers)),
        }));
    }
}

struct Shared {
    driver: Arc<Driver>,
    /// Locked after the driver, if both are.
    watches: Mutex<BTreeMap<Submission, Watch>>,
    is_closed: AtomicBool,
}

/// The handle of the progress thread. Dropping it stops the thread without joining it.
pub(super) struct ProgressThread {
    shared: Arc<Shared>,
    thread: Thread,
}

impl ProgressThread {
    /// `report` is called on a failure, before any task is woken.
    pub fn start(driver: Arc<Driver>, report: impl Fn(Error) + Send + 'static) -> Result<Self> {
        let shared =
            Arc::new(Shared { driver, watches: Mutex::default(), is_closed: false.into() });
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("ccl-progress".into());
        let thread = thread
            .spawn(move || theirs.serve(report))
            .map_err(|cause| system_error_with("start a thread", cause, "raise `ulimit -u`"))?;
        Ok(Self { shared, thread: thread.thread().clone() })
    }

    /// Watches a submission that is not done. Returns the watch that this replaces, which may run
    /// user code when dropped.
    pub fn watch(&self, state: &mut State, submission: Submission, watch: Watch) -> Option<Watch> {
        state.core.watch(submission);
        let replaced = self.shared.watches().insert(submission, watch);
        self.thread.unpark();
        replaced
    }

    /// Whether the thread drives calls, or is about to.
    pub fn is_busy(&self) -> bool {
        !self.shared.watches().is_empty()
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        self.shared.driver.wake();
        self.thread.unpark();
    }
}

impl Shared {
    fn watches(&self) -> MutexGuard<'_, BTreeMap<Submission, Watch>> {
        crate::sys::lock(&self.watches)
    }

    fn serve(&self, report: impl Fn(Error)) {
        while !self.is_closed.load(Relaxed) {
            if self.watches().is_empty() {
                thread::park();
                continue;
            }
            let mut due = Vec::new();
            let outcome = catch_unwind(AssertUnwindSafe(|| self.drive(&mut due)));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(panicked())) {
                report(error);
                due.extend(std::mem::take(&mut *self.watches()).into_values());
            }
            due.into_iter().for_each(Watch::fire);
        }
        self.driver.lock().core.cancel();
        let left = std::mem::take(&mut *self.watches());
        left.into_values().for_each(Watch::fire);
    }

    /// Runs until a watch is `due`. After an error, no buffer is in use.
    fn drive(&self, due: &mut Vec<Watch>) -> Result<()> {
        self.driver.enter(|state| {
            self.driver.wait(state, Duration::ZERO, |core| {
                let mut watches = self.watches();
                while let Some(done) = core.take_done() {
                    due.extend(watches.remove(&done));
                }
                let goes_on = due.is_empty() && !self.is_closed.load(Relaxed);
                watches.keys().next().copied().filter(|_| goes_on)
            })
        })
    }
}
