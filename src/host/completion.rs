//! The outcome of a call that runs in the background, and what to do once it is known.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use ccl_core::Result;

use crate::sys::lock;

/// What to do when a call has ended.
pub(super) enum Action {
    Wake(Waker),
    /// Drop these buffers. They leak if the call is never seen to end.
    Free(ManuallyDrop<Box<dyn Send>>),
}

impl Action {
    /// This runs user code, whose panic must not end the thread that other calls rely on.
    pub fn run(self) {
        let _ = catch_unwind(AssertUnwindSafe(|| match self {
            Self::Wake(waker) => waker.wake(),
            Self::Free(buffers) => drop(ManuallyDrop::into_inner(buffers)),
        }));
    }
}

#[derive(Default)]
pub(super) struct Completion {
    /// Set while `actions` is locked, and only once no buffer is in use.
    outcome: OnceLock<Result<()>>,
    actions: Mutex<Vec<Action>>,
}

impl Completion {
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    /// Returns the actions, which the caller runs with no lock held.
    pub fn complete(&self, outcome: Result<()>) -> Vec<Action> {
        let mut actions = lock(&self.actions);
        let _ = self.outcome.set(outcome);
        std::mem::take(&mut actions)
    }

    /// Adds `action`, or gives it back if the call has ended or has the same waker already.
    pub fn add(&self, action: Action) -> Option<Action> {
        let mut actions = lock(&self.actions);
        let is_known = |known: &Action| match (known, &action) {
            (Action::Wake(known), Action::Wake(waker)) => known.will_wake(waker),
            _ => false,
        };
        if self.outcome().is_some() || actions.iter().any(is_known) {
            return Some(action);
        }
        actions.push(action);
        None
    }

    /// Drops the wakers of earlier polls. Only the call's sole owner may do this.
    pub fn forget_wakers(&self) {
        let is_waker = |action: &mut Action| matches!(action, Action::Wake(_));
        let wakers: Vec<_> = lock(&self.actions).extract_if(.., is_waker).collect();
        drop(wakers);
    }
}
