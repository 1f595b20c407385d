//! Drives the core's state machine from callers' threads: spins, then yields, then sleeps.

use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ccl_core::executor::{Communicator, Submission};
use ccl_core::{Call, Error, ErrorKind, Health, RawBuffers, Result};
use nix::libc;
use nix::sys::eventfd::{EfdFlags, EventFd};

/// Fruitless polls between two looks at the clock, when a rank has a core to itself.
const SPINS: u32 = 128;
/// How long a wait only spins. After that it lets other threads run between polls.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// How long a wait stays awake. Waking costs tens of microseconds, which is little beside this.
const WAKE_TIME: Duration = Duration::from_millis(2);
/// The length of a sleep that no descriptor is sure to end.
const NAP: Duration = Duration::from_millis(1);

struct State {
    core: Communicator,
    /// Threads that are in a call, but have let go of the lock.
    waiters: usize,
}

pub(super) struct Driver {
    state: Mutex<State>,
    /// Ends a sleep, on failure or when another thread enters.
    alarm: Arc<EventFd>,
    is_crowded: bool,
    timeout: Option<Duration>,
}

impl Driver {
    pub fn new(
        core: Communicator,
        health: &Health,
        is_crowded: bool,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let alarm = Arc::new(alarm.map_err(|errno| {
            let problem = format_args!("cannot make an event descriptor: {errno}");
            Error::new(ErrorKind::System, problem, "raise `ulimit -n`")
        })?);
        let weak = Arc::downgrade(&alarm);
        health.on_failure(move |_| _ = weak.upgrade().map(|alarm| alarm.write(1)));
        Ok(Self { state: Mutex::new(State { core, waiters: 0 }), alarm, is_crowded, timeout })
    }

    /// Runs a group of calls to its end. However this returns, no buffer is in use afterwards.
    ///
    /// # Safety
    ///
    /// As for [`Communicator::submit`], until this returns.
    #[inline]
    pub unsafe fn run(&self, calls: &[(Call, RawBuffers)]) -> Result<()> {
        let run = || {
            let mut state = self.lock();
            if state.waiters > 0 {
                let _ = self.alarm.write(1);
            }
            state.core.journal().set_caller(crate::job::this_thread());
            // SAFETY: passed on from the caller; every error below cancels the communicator.
            let submission = unsafe { state.core.submit(calls)? };
            self.finish(state, submission)
        };
        // A transport may be anyone's code, and must not keep the buffers if it panics.
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            self.lock().core.cancel();
            resume_unwind(panic)
        })
    }

    /// Whether a call has failed, as opposed to being refused.
    pub fn has_failed(&self) -> bool {
        self.lock().core.is_cancelled()
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            state.core.cancel();
            state
        })
    }

    #[inline]
    fn finish<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        submission: Submission,
    ) -> Result<()> {
        let mut spins = 0;
        let mut idle_since = None;
        while !state.core.is_done(submission) {
            if state.core.poll()? {
                (spins, idle_since) = (0, None);
                // Threads that share the communicator get their turn between chunks.
                if state.waiters > 0 {
                    state = self.unlocked(state, std::thread::yield_now);
                }
            } else if spins < SPINS && !self.is_crowded {
                spins += 1;
            } else {
                spins = 0;
                let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
                if idle >= WAKE_TIME {
                    let moved;
                    (state, moved) = self.sleep(state, submission, idle)?;
                    idle_since = idle_since.filter(|_| !moved);
                } else if idle >= SPIN_TIME || self.is_crowded {
                    state = self.unlocked(state, std::thread::yield_now);
                }
            }
        }
        Ok(())
    }

    /// Sleeps until something may have changed. Also returns whether it had already.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        submission: Submission,
        idle: Duration,
    ) -> Result<(MutexGuard<'a, State>, bool)> {
        let left = self.timeout.map(|timeout| timeout.saturating_sub(idle));
        if left == Some(Duration::ZERO) {
            return Err(time_out(&mut state.core, submission, idle));
        }
        // Only a lone thread clears the alarm, since it may be meant for one that still sleeps.
        let is_alone = state.waiters == 0;
        let mut descriptors = Vec::new();
        let mut will_be_woken = false;
        if is_alone {
            let _ = self.alarm.read();
            descriptors.push(self.alarm.as_raw_fd());
            will_be_woken = state.core.arm(&mut descriptors)?;
        }
        if state.core.poll()? {
            return Ok((state, true));
        }
        let limit = if will_be_woken { left } else { Some(NAP) };
        Ok((self.unlocked(state, || wait_for(&descriptors, limit)), false))
    }

    fn unlocked<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        pause: impl FnOnce(),
    ) -> MutexGuard<'a, State> {
        state.waiters += 1;
        drop(state);
        pause();
        let mut state = self.lock();
        state.waiters -= 1;
        state
    }
}

fn time_out(core: &mut Communicator, submission: Submission, idle: Duration) -> Error {
    let error = Error::new(
        ErrorKind::Timeout,
        format_args!("nothing has moved for {:.1} s", idle.as_secs_f64()),
        "check that all ranks make this call, or raise CCL_TIMEOUT",
    );
    let call = core.waiting_call(submission);
    core.cancel();
    call.into_iter().fold(error, Error::in_call)
}

/// Returns when a descriptor is readable, after `limit`, or on a signal.
fn wait_for(descriptors: &[i32], limit: Option<Duration>) {
    let watch = |fd: &i32| libc::pollfd { fd: *fd, events: libc::POLLIN, revents: 0 };
    let mut watched: Vec<_> = descriptors.iter().map(watch).collect();
    let millis =
        limit.map_or(-1, |it| it.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX));
    // SAFETY: `watched` holds that many entries, and `poll` copes with any descriptor number.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, millis) };
}
