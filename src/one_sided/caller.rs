//! A call that waits for the engine. It polls by itself at first, since a hand-over between threads
//! would cost several times the latency of shared memory.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ccl_core::one_sided::{Endpoint, Engine};
use ccl_core::{Error, ErrorKind, Result};

use super::state::{State, panicked};
use super::{Driver, thread};
use crate::sys::warn;

/// Idle polls between two reads of the clock.
const SPINS: u32 = 64;
/// How long a wait only spins, and how long it polls before it leaves that to the thread.
const SPIN_TIME: Duration = Duration::from_micros(50);
const POLL_TIME: Duration = Duration::from_millis(1);

/// The call that waits, for errors and warnings.
#[derive(Clone, Copy)]
pub(crate) struct Waiter<'a> {
    pub call: &'a dyn Display,
    pub peer: usize,
    /// Whether this thread has a core to itself.
    pub may_spin: bool,
}

impl<E: Endpoint + 'static> Driver<E> {
    /// Polls until `step` returns `true`. After an error or a panic, the engine no longer uses the
    /// endpoint.
    pub fn drive(
        &self,
        waiter: Waiter<'_>,
        step: impl FnMut(&mut E, &Engine) -> Result<bool>,
    ) -> Result<()> {
        let fail = |error| {
            let error = self.shared.stop(&mut self.shared.lock(), error);
            self.shared.peers.fail(error).in_call(waiter.call)
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| self.poll_until(waiter, step)));
        outcome
            .inspect_err(|_| _ = fail(panicked()))
            .unwrap_or_else(|it| resume_unwind(it))
            .map_err(fail)
    }

    fn poll_until(
        &self,
        waiter: Waiter<'_>,
        mut step: impl FnMut(&mut E, &Engine) -> Result<bool>,
    ) -> Result<()> {
        let shared = &*self.shared;
        let mut is_done = |state: &mut State<E>| step(&mut state.endpoint, &state.engine);
        let (mut spins, mut idle_since, mut has_warned, mut moves) = (0, None, false, 0);
        loop {
            let mut state = shared.lock_in_turn();
            shared.is_polled.store(true, Relaxed);
            if std::mem::take(&mut state.is_armed) {
                shared.wake();
            }
            if is_done(&mut state)? || shared.poll(&mut state)? && is_done(&mut state)? {
                return Ok(());
            }
            let latest = state.engine.moves_with(waiter.peer);
            if std::mem::replace(&mut moves, latest) != latest {
                (spins, idle_since) = (0, None);
                continue;
            }
            if waiter.may_spin && spins < SPINS {
                spins += 1;
                continue;
            }
            spins = 0;
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle >= POLL_TIME {
                let limit = self.check_patience(waiter, idle, &mut has_warned)?;
                shared.is_polled.store(false, Relaxed);
                thread::request(&self.shared, [])?;
                drop(shared.sleep(state, limit));
            } else if idle >= SPIN_TIME || !waiter.may_spin {
                drop(state);
                std::thread::yield_now();
            }
        }
    }

    /// How much longer a call that has been `idle` may sleep.
    #[cold]
    fn check_patience(
        &self,
        Waiter { call, peer, .. }: Waiter<'_>,
        idle: Duration,
        has_warned: &mut bool,
    ) -> Result<Duration> {
        let (shared, seconds) = (&self.shared, idle.as_secs_f64());
        let left = shared.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(idle));
        if left.is_zero() {
            let problem =
                format_args!("nothing has moved to or from rank {peer} for {seconds:.1} s");
            let remedy = "check that it runs and sends as many signals, or raise CCL_TIMEOUT";
            return Err(Error::new(ErrorKind::Timeout, problem, remedy).with_peer(peer));
        }
        if idle < shared.late_warning {
            return Ok(left.min(shared.late_warning - idle));
        }
        if !std::mem::replace(has_warned, true) {
            let (rank, seconds) = (shared.rank, shared.late_warning.as_secs_f64());
            warn(&format!("rank {rank}: {call} has waited for {seconds} s for rank {peer}"));
        }
        Ok(left)
    }
}
