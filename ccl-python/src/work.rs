//! Calls that run in the background.

use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use ccl::ErrorKind;
use pyo3::prelude::*;

use crate::call::Owners;
use crate::completions::Completions;
use crate::error::Result;
use crate::{interrupt, lock};

/// A call in flight, on the host or on a GPU. Several threads may use it at once.
pub trait InFlight: Send + Sync {
    /// Whether the call has succeeded within `limit`.
    fn wait_for(&self, limit: Duration) -> ccl::Result<bool>;

    /// Whether the call has ended, well or not. If not, `waker` is woken once it may have.
    fn has_ended_or_wake(&self, waker: &Waker) -> bool;
}

impl InFlight for ccl::Handle<Owners> {
    fn wait_for(&self, limit: Duration) -> ccl::Result<bool> {
        self.wait_timeout(limit)
    }

    fn has_ended_or_wake(&self, waker: &Waker) -> bool {
        self.poll_done(&mut Context::from_waker(waker)).is_ready()
    }
}

#[derive(Clone)]
enum State {
    InFlight(Arc<dyn InFlight>),
    /// The arrays have been released.
    Ended(ccl::Result<()>),
}

#[pyclass(frozen, module = "ccl._native")]
pub struct Work(Mutex<State>);

impl Work {
    /// A call that was refused is an error here, so that it is noticed without a wait.
    pub fn new(call: impl InFlight + 'static) -> Result<Self> {
        let state = match call.wait_for(Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error.into()),
            Ok(false) => State::InFlight(Arc::new(call)),
            outcome => State::Ended(outcome.map(drop)),
        };
        Ok(Self(Mutex::new(state)))
    }

    fn wait_for(&self, limit: Duration) -> ccl::Result<bool> {
        let state = lock(&self.0).clone();
        let outcome = match &state {
            State::InFlight(call) => call.wait_for(limit),
            State::Ended(outcome) => return outcome.clone().map(|()| true),
        };
        if outcome != Ok(false) {
            *lock(&self.0) = State::Ended(outcome.clone().map(drop));
        }
        outcome
    }
}

#[pymethods]
impl Work {
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<bool> {
        if matches!(*lock(&self.0), State::Ended(Ok(()))) {
            return Ok(true);
        }
        interrupt::wait(py, interrupt::duration(timeout)?, |limit| self.wait_for(limit))
    }

    /// Whether the call has ended. If not, `completions` gets `token` once it may have.
    fn has_ended_or_notify(&self, py: Python<'_>, completions: &Completions, token: u64) -> bool {
        let State::InFlight(call) = lock(&self.0).clone() else { return true };
        let waker = completions.waker(token);
        py.detach(move || call.has_ended_or_wake(&waker))
    }
}
