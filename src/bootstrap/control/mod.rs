//! Runs one rank's control channel, for the control thread and for callers.
//!
//! The control thread polls it when something arrives. Callers poll it too, so their messages are
//! on the wire when they return, even if the process exits next.

mod dialer;
mod state;
mod status;
mod status_client;

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ccl_core::control::{Chase, Output};
use ccl_core::{Error, Health, Result};
use ccl_socket::tcp::Key;
use nix::sys::epoll::Epoll;

pub use self::state::{Reply, State};
pub use self::status::StatusListener;
pub use self::status_client::RunningCommunicator;
use crate::Settings;
use crate::bootstrap::net::{Addresses, BootstrapListener};
use crate::bootstrap::runtime::control_thread::{self, Task};
use crate::bootstrap::runtime::{clock, system};
use crate::sys::{lock, warn};

/// How soon maintenance that has more to do goes on.
const MAINTENANCE_PAUSE: Duration = Duration::from_millis(2);

type Maintenance = Box<dyn Fn() -> bool + Send>;

pub struct ControlChannel {
    epoll: Arc<Epoll>,
    health: Arc<Health>,
    state: Mutex<State>,
    changed: Condvar,
    /// Runs in each poll, of which the watchdog causes a few every second.
    maintenance: Mutex<Option<Maintenance>>,
}

impl ControlChannel {
    pub fn start(
        listener: BootstrapListener,
        position: (usize, usize),
        settings: &Settings,
        addresses: &Addresses,
        health: Arc<Health>,
    ) -> Result<Arc<Self>> {
        let epoll = listener.pool.epoll();
        let state = Mutex::new(State::new(listener, position, settings, addresses));
        let (changed, maintenance) = Default::default();
        let control = Arc::new(Self { epoll, health, state, changed, maintenance });
        control_thread::start(control.clone())?;
        control.health.on_failure(|_| control_thread::wake());
        Ok(control)
    }

    /// Runs `action`, and carries out what follows from it.
    pub fn act<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let (result, sooner) = self.step(action);
        if sooner {
            control_thread::wake();
        }
        result
    }

    /// Reads the state, and polls nothing.
    pub fn peek<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&lock(&self.state))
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

    /// Records `error`, or its root cause, and returns the communicator's first failure.
    pub fn fail(&self, error: Error) -> Error {
        const DIAGNOSIS_TIMEOUT: Duration = Duration::from_millis(1500);
        self.act(|state| state.member.suspect(error.clone()));
        let deadline = Instant::now() + DIAGNOSIS_TIMEOUT;
        let cause = self.wait(deadline, |state| state.member.failure().cloned());
        self.health.fail(cause.unwrap_or(error))
    }

    pub fn set_maintenance(&self, work: Maintenance) {
        *lock(&self.maintenance) = Some(work);
    }

    /// Tells the peers that this rank leaves, without waiting.
    pub fn leave(&self) {
        *lock(&self.maintenance) = None;
        self.step(State::leave);
        control_thread::wake();
    }

    /// Also returns whether the control thread must come back sooner than it planned to.
    fn step<T>(&self, action: impl FnOnce(&mut State) -> T) -> (T, bool) {
        let mut state = lock(&self.state);
        state.member.set_time(clock());
        if let (None, Err(error)) = (state.member.failure(), self.health.check()) {
            state.member.fail(error);
        }
        let planned = state.next_poll;
        let result = action(&mut state);
        state.advance();
        let (sooner, failure) = (state.next_poll < planned, state.member.failure().cloned());
        let deferred = mem::take(&mut state.deferred);
        let listener = state.listener.clone();
        let news = listener.map(|listener| (listener, state.member.take_peer_news()));
        drop(state);
        // Outside the lock, since these run other modules' code and lock other control channels.
        if let (Some(error), Ok(())) = (failure, self.health.check()) {
            self.health.fail(error);
        }
        self.changed.notify_all();
        deferred.into_iter().for_each(|output| self.run(output));
        if let Some((listener, news)) = news.filter(|(_, news)| !news.is_empty()) {
            listener(news);
        }
        (result, sooner)
    }

    fn run(&self, output: Output) {
        match output {
            Output::Warn { text } => warn(&text),
            Output::Chase(chase) => {
                let has_one_thread = system::has_one_thread();
                if !control_thread::tasks().iter().any(|task| task.chase(&chase, has_one_thread)) {
                    self.act(|state| state.member.resume(chase));
                }
            }
            _ => {}
        }
    }
}

impl Task for ControlChannel {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn poll(&self) -> Option<Instant> {
        self.step(|_| ());
        let is_busy = lock(&self.maintenance).as_ref().is_some_and(|work| work());
        let soon = is_busy.then(|| Instant::now() + MAINTENANCE_PAUSE);
        let state = lock(&self.state);
        (!state.is_over()).then(|| soon.map_or(state.next_poll, |it| it.min(state.next_poll)))
    }

    fn exit(&self) {
        self.leave();
    }

    fn root_is_out_of_files(&self, key: Key, error: &Error) {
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
