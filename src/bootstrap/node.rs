//! Runs one rank's control channel, for the control thread and for callers.
//!
//! The control thread turns it when something arrives. Callers turn it too, so what they ask for
//! is on the wire when they return, even if the process exits next.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ccl_core::control::{Chase, Output};
use ccl_core::{Error, Health, Result};
use nix::sys::epoll::Epoll;

use super::door::Door;
use super::key::Key;
use super::service::{self, Task, lock};
use super::state::{State, clock};
use super::{Setup, alarm, system};

pub(super) struct Node {
    epoll: Arc<Epoll>,
    health: Arc<Health>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Node {
    pub fn start(door: Door, position: (usize, usize), setup: &Setup) -> Result<Arc<Self>> {
        let (epoll, health) = (door.hub.epoll(), setup.health.clone());
        let state = Mutex::new(State::new(door, position, setup));
        let node = Arc::new(Self { epoll, health, state, changed: Condvar::new() });
        service::start(node.clone())?;
        node.health.on_failure(|_| service::wake());
        Ok(node)
    }

    /// Runs `action`, and carries out what follows from it.
    pub fn act<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let (result, sooner) = self.step(action);
        if sooner {
            service::wake();
        }
        result
    }

    /// Waits until `ready` gives a value, or gives `None` at `deadline`.
    pub fn wait<T>(
        &self,
        deadline: Instant,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut state = lock(&self.state);
        loop {
            if let Some(value) = ready(&mut state) {
                return Some(value);
            }
            let left = deadline.checked_duration_since(Instant::now())?;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Like [`wait`](Self::wait), but a failure of the communicator ends it too.
    pub fn wait_healthy<T>(
        &self,
        deadline: Instant,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let outcome = self.wait(deadline, |state| {
            ready(state).map(Ok).or_else(|| state.member.failure().cloned().map(Err))
        });
        outcome.transpose().map_err(|error| self.health.fail(error))
    }

    /// Records `error`, or its true cause, and returns the failure that stands.
    pub fn fail(&self, error: Error) -> Error {
        const LONGEST_INQUIRY: Duration = Duration::from_millis(1500);
        self.act(|state| state.member.suspect(error.clone()));
        let deadline = Instant::now() + LONGEST_INQUIRY;
        let verdict = self.wait(deadline, |state| state.member.failure().cloned());
        self.health.fail(verdict.unwrap_or(error))
    }

    /// Says goodbye and closes every socket, without waiting.
    pub fn leave(&self) {
        self.step(State::leave);
        service::wake();
    }

    /// Also returns whether the control thread must come back sooner than it planned to.
    fn step<T>(&self, action: impl FnOnce(&mut State) -> T) -> (T, bool) {
        let mut state = lock(&self.state);
        state.member.set_time(clock());
        if let (None, Err(error)) = (state.member.failure(), self.health.check()) {
            state.member.fail(error);
        }
        let planned = state.next_turn;
        let result = action(&mut state);
        state.advance();
        let (sooner, failure) = (state.next_turn < planned, state.member.failure().cloned());
        let errands = mem::take(&mut state.errands);
        drop(state);
        // Outside the lock, since these run other modules' code and enter other nodes.
        if let (Some(error), Ok(())) = (failure, self.health.check()) {
            self.health.fail(error);
        }
        self.changed.notify_all();
        errands.into_iter().for_each(|errand| self.run(errand));
        (result, sooner)
    }

    fn run(&self, errand: Output) {
        match errand {
            Output::Warn { text } => alarm::warn(&text),
            Output::Chase(chase) => {
                let has_one_thread = system::has_one_thread();
                if !service::tasks().iter().any(|task| task.chase(&chase, has_one_thread)) {
                    self.act(|state| state.member.resume(chase));
                }
            }
            _ => {}
        }
    }
}

impl Task for Node {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn turn(&self) -> Option<Instant> {
        self.step(|_| ());
        let state = lock(&self.state);
        (!state.has_left).then_some(state.next_turn)
    }

    fn exit(&self) {
        self.leave();
    }

    fn root_is_starved(&self, key: Key, error: &Error) {
        self.act(|state| {
            if state.setting_up && state.key == key {
                state.member.fail(error.clone());
            }
        });
    }

    fn chase(&self, chase: &Chase, has_one_thread: bool) -> bool {
        self.act(|state| !state.has_left && state.member.chase(chase, has_one_thread))
    }
}
