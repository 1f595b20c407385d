//! What the driver's thread and its callers share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use ccl_core::one_sided::{Endpoint, Engine};
use ccl_core::{Error, ErrorKind, Health, Result, Router};
use nix::sys::eventfd::EventFd;

use super::thread::Inbox;
use crate::bootstrap::{Job, Peers};
use crate::sys::lock;
use crate::transports::OnDemand;

pub(super) struct State<E> {
    pub engine: Engine,
    pub endpoint: E,
    pub on_demand: OnDemand,
    /// Once it is set, the engine no longer touches the endpoint.
    pub failure: Option<Error>,
    /// Whether the thread sleeps on the links. A caller's poll may take the event that it needs.
    pub is_armed: bool,
    /// Callers that wait for [`Shared::moved`].
    pub sleepers: usize,
    /// Counts the polls that moved something.
    pub moves: u64,
}

pub(super) struct Shared<E> {
    state: Mutex<State<E>>,
    /// Threads that are blocked on the lock.
    contenders: AtomicUsize,
    moved: Condvar,
    /// Set by each poll of a caller's. The thread leaves the links to callers that keep setting it.
    pub is_polled: AtomicBool,
    pub inbox: Mutex<Inbox>,
    pub wake_up: OnceLock<EventFd>,
    pub init_thread: Arc<dyn Fn() + Send + Sync>,
    pub peers: Peers,
    pub health: Arc<Health>,
    pub process: u32,
    pub rank: usize,
    pub timeout: Option<Duration>,
    pub peer_timeout: Duration,
    pub late_warning: Duration,
}

impl<E: Endpoint> State<E> {
    pub fn new(on_demand: OnDemand, endpoint: E) -> Self {
        let engine = Engine::new(Router::empty());
        Self { engine, endpoint, on_demand, failure: None, is_armed: false, sleepers: 0, moves: 0 }
    }
}

impl<E: Endpoint> Shared<E> {
    pub fn new(job: &Job, state: State<E>, init_thread: Arc<dyn Fn() + Send + Sync>) -> Self {
        let settings = job.settings();
        Self {
            state: Mutex::new(state),
            contenders: AtomicUsize::new(0),
            moved: Condvar::new(),
            is_polled: AtomicBool::new(false),
            inbox: Mutex::default(),
            wake_up: OnceLock::new(),
            init_thread,
            peers: job.peers(),
            health: job.health().clone(),
            process: std::process::id(),
            rank: job.rank(),
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
            late_warning: settings.late_warning,
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State<E>> {
        self.state.try_lock().unwrap_or_else(|_| {
            self.contenders.fetch_add(1, Relaxed);
            let state = lock(&self.state);
            self.contenders.fetch_sub(1, Relaxed);
            state
        })
    }

    /// For a thread that polls in a loop. The lock is not fair, so it would starve the others.
    #[inline]
    pub fn lock_in_turn(&self) -> MutexGuard<'_, State<E>> {
        const MAX_YIELDS: usize = 64;
        for _ in (0..MAX_YIELDS).take_while(|_| self.contenders.load(Relaxed) > 0) {
            std::thread::yield_now();
        }
        self.lock()
    }

    /// Ends the thread's sleep.
    pub fn wake(&self) {
        _ = self.wake_up.get().map(|wake_up| wake_up.write(1));
    }

    /// Sleeps until something has moved or failed, for at most `limit`.
    pub fn sleep<'a>(
        &self,
        mut state: MutexGuard<'a, State<E>>,
        limit: Duration,
    ) -> MutexGuard<'a, State<E>> {
        state.sleepers += 1;
        state = self.moved.wait_timeout(state, limit).unwrap_or_else(PoisonError::into_inner).0;
        state.sleepers -= 1;
        state
    }

    /// Polls the engine once, and returns whether anything has moved.
    #[inline]
    pub fn poll(&self, state: &mut State<E>) -> Result<bool> {
        self.guard(state, |state| state.engine.poll(&mut state.endpoint))
    }

    /// Runs `work` on the engine, unless that has failed. `work` returns whether anything has
    /// moved. An error or a panic stops the engine, and the caller passes it to [`Peers::fail`].
    #[inline]
    pub fn guard(
        &self,
        state: &mut State<E>,
        work: impl FnOnce(&mut State<E>) -> Result<bool>,
    ) -> Result<bool> {
        state.failure.clone().map_or(Ok(()), Err)?;
        let outcome = self.health.check().and_then(|()| {
            catch_unwind(AssertUnwindSafe(|| work(state))).unwrap_or_else(|_| Err(panicked()))
        });
        let has_moved = outcome.map_err(|error| self.stop(state, error))?;
        state.moves += u64::from(has_moved);
        if has_moved {
            self.wake_callers(state);
        }
        Ok(has_moved)
    }

    #[inline]
    pub fn wake_callers(&self, state: &State<E>) {
        if state.sleepers > 0 {
            self.moved.notify_all();
        }
    }

    /// Stops the engine for good, and returns `error`.
    #[cold]
    pub fn stop(&self, state: &mut State<E>, error: Error) -> Error {
        if state.failure.is_none() {
            state.failure = Some(error.clone());
            self.moved.notify_all();
            self.wake();
            state.engine.router().cancel();
        }
        error
    }
}

pub(super) fn panicked() -> Error {
    Error::new(ErrorKind::Aborted, "a one-sided call panicked", "see the panic's message")
}
