//! The calls that run in the background, and whose turn it is to drive them.
//!
//! A caller that waits drives every call, so the progress thread pauses meanwhile. Waking that
//! thread costs more than a short call. So once it has been woken in vain it *stands by*: nobody
//! wakes it, and it looks for work at intervals until the callers have gone quiet.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ccl_core::executor::{Communicator, Submission};
use ccl_core::{Error, Result};

use super::completion::{Action, Completion};
use crate::sys::lock;

const STANDBY_INTERVAL: Duration = Duration::from_millis(1);
/// A shorter turn was not worth a wake-up.
const USEFUL_TURN: Duration = Duration::from_micros(50);
/// The same for a turn that a caller ends. It is well above the time that the thread spins, since
/// the thread may have taken that caller's core meanwhile.
const USEFUL_INTERRUPTED_TURN: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct Background {
    /// Locked after the driver, if both are.
    state: Mutex<State>,
    changed: Condvar,
    /// Lets a program that has only blocking calls skip the lock.
    is_used: AtomicBool,
    /// Follows `State::calls`.
    has_calls: AtomicBool,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    calls: BTreeMap<Submission, Arc<Completion>>,
    /// These run user code, so they are left to the progress thread.
    due: Vec<Action>,
    /// The callers that wait now.
    callers: usize,
    /// The waits of callers so far.
    waits: u64,
    stands_by: bool,
    /// Whether the progress thread waits for `changed`, and has not been notified.
    is_asleep: bool,
}

impl State {
    fn needs_thread(&self) -> bool {
        !self.calls.is_empty() && self.callers == 0
    }
}

/// What the progress thread does next.
pub(super) enum Work {
    Run(Vec<Action>),
    Drive(Turn),
    Exit,
}

/// The progress thread's turn to drive. It ends when a caller starts to wait.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    waits: u64,
}

/// Keeps the progress thread from driving.
pub(super) struct Pause<'a>(&'a Background);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.callers -= 1;
        self.0.wake_if_needed(state);
    }
}

impl Background {
    /// Adds a submission that is not done.
    pub fn add(&self, core: &mut Communicator, submission: Submission) -> Arc<Completion> {
        self.is_used.store(true, Relaxed);
        core.watch(submission);
        let mut state = lock(&self.state);
        self.has_calls.store(true, Relaxed);
        state.calls.entry(submission).or_default().clone()
    }

    /// Follows [`add`](Self::add), once the driver is unlocked.
    pub fn resume(&self) {
        self.wake_if_needed(lock(&self.state));
    }

    /// Ends standby, for a caller that wants a result and will not drive.
    pub fn hurry(&self) {
        let mut state = lock(&self.state);
        state.stands_by = false;
        self.wake_if_needed(state);
    }

    #[inline]
    pub fn pause(&self) -> Option<Pause<'_>> {
        self.is_used.load(Relaxed).then(|| {
            let mut state = lock(&self.state);
            state.callers += 1;
            state.waits += 1;
            Pause(self)
        })
    }

    #[inline]
    pub fn has_calls(&self) -> bool {
        self.has_calls.load(Relaxed)
    }

    /// Completes the calls that have succeeded.
    #[inline]
    pub fn collect(&self, core: &mut Communicator) {
        while let Some(done) = core.take_done() {
            self.complete(done, Ok(()));
        }
    }

    /// Stops `core`, and completes all calls.
    pub fn fail(&self, core: &mut Communicator, error: &Error) {
        core.stop(error.clone());
        self.collect(core);
        let failed: Vec<_> = lock(&self.state).calls.keys().copied().collect();
        failed.into_iter().for_each(|call| self.complete(call, Err(error.clone())));
    }

    #[inline(never)]
    fn complete(&self, submission: Submission, outcome: Result<()>) {
        let mut state = lock(&self.state);
        let Some(completion) = state.calls.remove(&submission) else { return };
        self.has_calls.store(!state.calls.is_empty(), Relaxed);
        state.due.extend(completion.complete(outcome));
        self.wake_if_needed(state);
    }

    /// Makes the progress thread exit. It locks only the list, which is never held for long.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.resume();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub fn take_due(&self) -> Vec<Action> {
        std::mem::take(&mut lock(&self.state).due)
    }

    fn wake_if_needed(&self, mut state: MutexGuard<'_, State>) {
        let is_needed =
            state.needs_thread() && !state.stands_by || !state.due.is_empty() || self.is_closed();
        if is_needed && std::mem::take(&mut state.is_asleep) {
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Blocks the progress thread until it has work.
    pub fn next_work(&self) -> Work {
        let mut state = lock(&self.state);
        loop {
            if !state.due.is_empty() {
                return Work::Run(std::mem::take(&mut state.due));
            }
            if self.is_closed() {
                return Work::Exit;
            }
            if state.needs_thread() && !state.stands_by {
                return Work::Drive(Turn { waits: state.waits });
            }
            let waits = state.waits;
            state.is_asleep = true;
            state = if state.stands_by {
                let woken = self.changed.wait_timeout(state, STANDBY_INTERVAL);
                woken.unwrap_or_else(PoisonError::into_inner).0
            } else {
                self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
            };
            state.is_asleep = false;
            state.stands_by = !state.needs_thread() && state.due.is_empty() && state.waits != waits;
        }
    }

    /// The oldest call, for as long as `turn` lasts.
    pub fn awaited(&self, turn: Turn) -> Option<Submission> {
        let state = lock(&self.state);
        let goes_on = state.waits == turn.waits && state.due.is_empty() && !self.is_closed();
        state.calls.keys().next().copied().filter(|_| goes_on)
    }

    pub fn end_turn(&self, turn: Turn, time: Duration) {
        let mut state = lock(&self.state);
        let was_needless = match state.waits == turn.waits {
            true => state.calls.is_empty() && time < USEFUL_TURN,
            false => time < USEFUL_INTERRUPTED_TURN,
        };
        state.stands_by = was_needless && state.due.is_empty();
    }
}
