//! Drives the core's state machine from callers' threads: spins, then yields, then sleeps.

use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use ccl_core::executor::{Communicator, Submission};
use ccl_core::{Call, Error, ErrorKind, Health, RawBuffers, Result};
use ccl_socket::system_error;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::background::Background;
use super::probe::Probes;
use crate::sys::sleep_on;

/// Idle polls between two reads of the clock, when a rank has a core to itself.
const SPINS: u32 = 128;
/// How long a wait only spins. After that it lets other threads run between polls.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// How long a caller polls before it sleeps. A wake-up costs tens of microseconds, which is small
/// by comparison.
const POLL_TIME: Duration = Duration::from_millis(2);
/// A yield that takes this long lost the core to other work for a whole time slice. A sleeping
/// thread would have been rescheduled as soon as it was woken.
const SLOW_YIELD: Duration = Duration::from_micros(1500);
/// One slow yield may only mean that a peer was still computing. After another within this many
/// waits, waits sleep instead of yielding for [`NO_YIELD_TIME`].
const SLOW_WAITS_APART: u32 = 4;
const NO_YIELD_TIME: Duration = Duration::from_millis(30);
/// A wait that yields counts in the statistics from this length on.
const TIMED_WAIT: Duration = Duration::from_micros(20);
/// How long to sleep when some transport has no descriptor to wait on.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct State {
    pub core: Communicator,
    /// Threads that are in a call, but have released the lock.
    waiters: usize,
    /// Whether one of them sleeps on the descriptors, and has not been woken.
    has_sleeper: bool,
    /// Since when nothing has moved or been started. It outlasts a wait, so that the timeout
    /// also ends a call that is waited for in slices.
    pub idle_since: Option<Instant>,
    pub probes: Probes,
    no_yield_until: Instant,
    /// Waits that have yielded since the last slow yield.
    waits_since_slow: u32,
}

impl State {
    /// # Safety
    ///
    /// As for [`Communicator::submit`].
    #[inline(always)]
    unsafe fn submit_blocking(
        &mut self,
        calls: &[(Call, RawBuffers)],
        polls: u32,
    ) -> Result<Submission> {
        self.core.journal().set_caller(crate::sys::this_thread());
        self.idle_since = None;
        // SAFETY: passed on from the caller.
        unsafe { self.core.submit_and_poll(calls, polls) }
    }

    fn count_yield(&mut self, time: Duration, is_first_of_wait: bool) {
        self.waits_since_slow = self.waits_since_slow.saturating_add(is_first_of_wait.into());
        if time >= SLOW_YIELD
            && (1..=SLOW_WAITS_APART).contains(&std::mem::take(&mut self.waits_since_slow))
        {
            self.no_yield_until = Instant::now() + NO_YIELD_TIME;
        }
    }
}

pub(super) type Guard<'a> = MutexGuard<'a, State>;

pub(super) struct Driver {
    state: Mutex<State>,
    /// Threads that are blocked on the lock.
    contenders: AtomicUsize,
    /// Ends a sleep, on failure or when another thread enters.
    wake_up: Arc<EventFd>,
    pub health: Arc<Health>,
    pub background: Background,
    pub is_oversubscribed: bool,
    timeout: Option<Duration>,
}

impl Driver {
    pub fn new(
        core: Communicator,
        health: &Arc<Health>,
        is_oversubscribed: bool,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let wake_up = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let wake_up = Arc::new(wake_up.map_err(|errno| system_error("make an eventfd", errno))?);
        let weak = Arc::downgrade(&wake_up);
        health.on_failure(move |_| _ = weak.upgrade().map(|wake_up| wake_up.write(1)));
        let state = Mutex::new(State {
            core,
            waiters: 0,
            has_sleeper: false,
            idle_since: None,
            probes: Probes::default(),
            no_yield_until: Instant::now(),
            waits_since_slow: u32::MAX,
        });
        let health = health.clone();
        Ok(Self {
            state,
            contenders: AtomicUsize::new(0),
            wake_up,
            health,
            background: Background::default(),
            is_oversubscribed,
            timeout,
        })
    }

    /// Runs a group of calls for a caller that blocks. Returns their submission if they are still
    /// running after `limit`. Otherwise no buffer is in use, however this returns.
    ///
    /// # Safety
    ///
    /// As for [`Communicator::submit`].
    #[inline(always)]
    pub unsafe fn run(
        &self,
        calls: &[(Call, RawBuffers)],
        limit: Option<Duration>,
    ) -> Result<Option<Submission>> {
        if self.background.has_calls() {
            // SAFETY: passed on from the caller.
            return unsafe { self.run_beside_others(calls, limit) };
        }
        self.enter(|mut state| {
            let polls = if self.is_oversubscribed { 0 } else { SPINS };
            // SAFETY: passed on from the caller; every error below cancels the communicator.
            let submission = unsafe { state.submit_blocking(calls, polls)? };
            if state.core.is_done(submission) {
                return Ok(None);
            }
            let _pause = self.background.pause();
            let is_done = self.wait(state, submission, limit.and_then(deadline_after))?;
            Ok((!is_done).then_some(submission))
        })
    }

    /// [`run`](Self::run) while there are calls in the background. Even a call that need not wait
    /// pauses the progress thread, which its messages would otherwise keep waking.
    #[inline(never)]
    unsafe fn run_beside_others(
        &self,
        calls: &[(Call, RawBuffers)],
        limit: Option<Duration>,
    ) -> Result<Option<Submission>> {
        let _pause = self.background.pause();
        self.enter(|mut state| {
            // SAFETY: passed on from the caller; every error below cancels the communicator.
            let submission = unsafe { state.submit_blocking(calls, 0)? };
            if state.core.is_done(submission) {
                // A stream of such calls must not starve the others. The executor keeps an error.
                let _ = self.poll(&mut state);
                return Ok(None);
            }
            let is_done = self.wait(state, submission, limit.and_then(deadline_after))?;
            Ok((!is_done).then_some(submission))
        })
    }

    /// Drives all calls until `submission` is done or `deadline` has passed, and returns whether it
    /// is done. After an error no buffer is in use.
    pub fn wait_for(&self, submission: Submission, deadline: Option<Instant>) -> Result<bool> {
        // This comes first, so that the progress thread gives up the lock for good.
        let _pause = self.background.pause();
        self.enter(|mut state| {
            // A poll that panicked may have left this undone.
            self.background.collect(&mut state.core);
            self.wait(state, submission, deadline)
        })
    }

    fn wait(
        &self,
        state: Guard<'_>,
        submission: Submission,
        deadline: Option<Instant>,
    ) -> Result<bool> {
        let awaited = |core: &mut Communicator| (!core.is_done(submission)).then_some(submission);
        self.drive(state, POLL_TIME, deadline, awaited)
    }

    /// Does a bounded amount of work, and returns whether there was any.
    #[inline]
    pub fn poll(&self, state: &mut State) -> Result<bool> {
        let polled = state.core.poll();
        if !matches!(polled, Ok(false)) {
            state.idle_since = None;
            self.background.collect(&mut state.core);
            // This thread may have consumed the event that the sleeper waits for.
            if std::mem::take(&mut state.has_sleeper) {
                self.wake();
            }
        }
        polled
    }

    /// Runs `work` under the lock. Transports and reductions may be user code, so if it panics, the
    /// communicator fails on all ranks and no buffer stays in use.
    #[inline]
    pub fn enter<T>(&self, work: impl FnOnce(Guard<'_>) -> T) -> T {
        let entered = || {
            let state = self.lock();
            // This thread may consume the event that a sleeping thread waits for.
            if state.waiters > 0 {
                self.wake();
            }
            work(state)
        };
        catch_unwind(AssertUnwindSafe(entered)).unwrap_or_else(|panic| {
            self.lock().core.cancel();
            self.health.fail(panicked());
            resume_unwind(panic)
        })
    }

    /// Repairs links, unless a thread is in a call and does so. Returns whether there is more to do.
    pub fn maintain(&self) -> bool {
        self.state.try_lock().is_ok_and(|mut state| state.waiters == 0 && state.core.maintain())
    }

    /// Wakes the thread that sleeps.
    pub fn wake(&self) {
        let _ = self.wake_up.write(1);
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        let locked = match self.state.try_lock() {
            Ok(state) => return state,
            Err(TryLockError::Poisoned(poisoned)) => Err(poisoned),
            Err(TryLockError::WouldBlock) => {
                self.contenders.fetch_add(1, Relaxed);
                let locked = self.state.lock();
                self.contenders.fetch_sub(1, Relaxed);
                locked
            }
        };
        locked.unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            state.core.cancel();
            state
        })
    }

    /// Polls for as long as `awaited` names a submission, and sleeps after `poll_time` without
    /// progress. Returns `false` if `deadline` came first.
    pub fn drive<'a>(
        &'a self,
        mut state: Guard<'a>,
        poll_time: Duration,
        deadline: Option<Instant>,
        mut awaited: impl FnMut(&mut Communicator) -> Option<Submission>,
    ) -> Result<bool> {
        let mut spins = 0;
        let (mut idle_since, mut has_yielded) = (state.idle_since, false);
        while let Some(submission) = awaited(&mut state.core) {
            if self.contenders.load(Relaxed) > 0 {
                state = self.unlocked(state, || self.let_contender_in());
                if awaited(&mut state.core).is_none() {
                    break;
                }
            }
            let moved = self.poll(&mut state)?;
            if let Some(deadline) = deadline
                && (moved || spins == 0)
                && awaited(&mut state.core).is_some()
                && Instant::now() >= deadline
            {
                let idle = state.idle_since.get_or_insert_with(Instant::now).elapsed();
                return self.time_left(&mut state.core, submission, idle).map(|_| false);
            }
            if moved {
                (spins, idle_since) = (0, None);
            } else if spins < SPINS && !self.is_oversubscribed {
                spins += 1;
            } else {
                spins = 0;
                let now = Instant::now();
                state.idle_since.get_or_insert(now);
                let idle = now - *idle_since.get_or_insert(now);
                if idle < SPIN_TIME && !self.is_oversubscribed {
                    continue;
                }
                if idle >= poll_time || now < state.no_yield_until {
                    let moved;
                    (state, moved) = self.sleep(state, idle, deadline, &mut awaited)?;
                    idle_since = idle_since.filter(|_| !moved);
                } else {
                    state = self.unlocked(state, std::thread::yield_now);
                    let away = now.elapsed();
                    state.count_yield(away, !std::mem::replace(&mut has_yielded, true));
                    if idle + away >= TIMED_WAIT {
                        state.core.note_idle(idle + away);
                    }
                }
            }
        }
        Ok(true)
    }

    /// The lock is not fair, so without a pause this thread would only take it again.
    #[cold]
    fn let_contender_in(&self) {
        let (before, start) = (self.contenders.load(Relaxed), Instant::now());
        while self.contenders.load(Relaxed) >= before.max(1) && start.elapsed() < POLL_INTERVAL {
            std::thread::yield_now();
        }
    }

    /// Sleeps until there may be progress. Also returns whether there was some before it slept.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut state: Guard<'a>,
        idle: Duration,
        deadline: Option<Instant>,
        awaited: &mut dyn FnMut(&mut Communicator) -> Option<Submission>,
    ) -> Result<(Guard<'a>, bool)> {
        let descriptors = self.arm(&mut state)?;
        // The eventfd has just been cleared, so check every condition that it may have signalled.
        let moved = self.poll(&mut state)?;
        let Some(submission) = awaited(&mut state.core).filter(|_| !moved) else {
            return Ok((state, true));
        };
        let limits = [
            self.time_left(&mut state.core, submission, idle)?,
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            descriptors.is_none().then_some(POLL_INTERVAL),
        ];
        let (limit, is_sleeper) = (limits.into_iter().flatten().min(), descriptors.is_some());
        state.has_sleeper |= is_sleeper;
        state = self.unlocked(state, || sleep_on(&descriptors.unwrap_or_default(), limit));
        state.has_sleeper &= !is_sleeper;
        Ok((state, false))
    }

    /// How much longer nothing may move. Fails the communicator if that time is up.
    fn time_left(
        &self,
        core: &mut Communicator,
        submission: Submission,
        idle: Duration,
    ) -> Result<Option<Duration>> {
        match self.timeout.map(|timeout| timeout.saturating_sub(idle)) {
            Some(Duration::ZERO) => Err(time_out(core, submission, idle)),
            left => Ok(left),
        }
    }

    /// The descriptors to sleep on, or `None` if the caller must poll. Poll once more before
    /// sleeping.
    pub fn arm(&self, state: &mut State) -> Result<Option<Vec<RawFd>>> {
        // Clear the eventfd only with no other waiter, since its signal may be meant for one that
        // still sleeps.
        if state.waiters > 0 {
            return Ok(None);
        }
        let _ = self.wake_up.read();
        let mut descriptors = vec![self.wake_up.as_raw_fd()];
        Ok(state.core.arm(&mut descriptors)?.then_some(descriptors))
    }

    fn unlocked<'a>(&'a self, mut state: Guard<'a>, pause: impl FnOnce()) -> Guard<'a> {
        state.waiters += 1;
        drop(state);
        pause();
        let mut state = self.lock();
        state.waiters -= 1;
        state
    }
}

/// `None` if that is too far off for the clock.
pub(super) fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

pub(super) fn panicked() -> Error {
    let problem = "a transport or a custom reduction panicked";
    Error::new(ErrorKind::Aborted, problem, "see the panic's message")
}

fn time_out(core: &mut Communicator, submission: Submission, idle: Duration) -> Error {
    let error = Error::new(
        ErrorKind::Timeout,
        format_args!("nothing has moved for {:.1} s", idle.as_secs_f64()),
        "check that all ranks make this call, or raise CCL_TIMEOUT",
    );
    core.stop(core.waiting_call(submission).into_iter().fold(error, Error::in_call))
}
