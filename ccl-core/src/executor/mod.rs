//! The host executor: a state machine that runs calls on the thread that polls it.

mod cached_plan;
mod fast_path;
mod group;
mod plan_cache;
mod probe;
mod program;
mod step;
mod task;
mod timing;

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

pub use group::{MAX_GROUP_CALLS, check_group};
#[doc(hidden)]
pub use probe::Probe;

use self::plan_cache::PlanCache;
use self::step::Workspace;
use self::task::Task;
use self::timing::Wait;
use crate::planning::plan::Planner;
use crate::reduce::prefetch;
use crate::transport::fast_path::FastPathCursor;
use crate::transport::router::Router;
use crate::types::{Call, Error, Health, Journal, RawBuffers, Result, Side, Signature};

/// Bytes of the output to prefetch while the first messages are in flight.
const PREFETCHED_OUTPUT: usize = 4 << 10;

/// Calls that run one after another: the collectives, or the messages in one direction of a pair.
#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    submitted: u32,
    /// Whether a probe has asked the transport for the next message.
    is_probed: bool,
}

/// The handle of a submitted group of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Submission(u64);

struct PendingGroup {
    group: u64,
    calls: usize,
    is_watched: bool,
}

/// One rank of a communicator over host memory. It never blocks: submit calls, then poll.
///
/// Collectives run in the order of submission. Each peer's sends, and each peer's receives, run
/// in order too, and independently of everything else.
pub struct Communicator {
    rank: usize,
    ranks: usize,
    health: Arc<Health>,
    journal: Arc<Journal>,
    router: Router,
    plan_cache: PlanCache,
    workspace: Workspace,
    wait: Wait,
    queues: Vec<Queue>,
    busy_queues: Vec<usize>,
    /// Oldest first.
    unfinished: VecDeque<PendingGroup>,
    watched_and_done: Vec<Submission>,
    submissions: u64,
    /// The error that cancelled the communicator.
    failure: Option<Error>,
}

// SAFETY: its raw pointers are to its own memory, and to buffers that `submit`'s callers leave
// alone until the call ends. None is tied to a thread, and no `Rc` is cloned out of the struct.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Makes rank `rank`. `planner` must plan for the topology that connecting `router` returned.
    pub fn new(rank: usize, router: Router, planner: Planner, health: Arc<Health>) -> Self {
        Self {
            rank,
            ranks: planner.topology().ranks(),
            health,
            journal: Arc::new(Journal::new(planner.topology().ranks())),
            router,
            plan_cache: PlanCache::new(rank, planner),
            workspace: Workspace::default(),
            wait: Wait::NONE,
            queues: Vec::new(),
            busy_queues: Vec::new(),
            unfinished: VecDeque::new(),
            watched_and_done: Vec::new(),
            submissions: 0,
            failure: None,
        }
    }

    /// Records calls in `journal`, which other threads may read.
    #[must_use]
    pub fn with_journal(mut self, journal: Arc<Journal>) -> Self {
        self.journal = journal;
        self
    }

    /// The flight recorder of this rank's calls.
    #[inline]
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Starts a group of calls, and advances them as one [`poll`](Self::poll) would. If one is
    /// rejected with [`ErrorKind::InvalidArgument`], none starts. Any other error is fatal to the
    /// communicator.
    ///
    /// [`ErrorKind::InvalidArgument`]: crate::types::ErrorKind::InvalidArgument
    ///
    /// # Safety
    ///
    /// Each buffer is host memory of the length that its call needs. Until the submission is done,
    /// or the communicator has been cancelled or dropped, nothing else writes to an input or uses
    /// an output.
    #[inline]
    pub unsafe fn submit(&mut self, calls: &[(Call, RawBuffers)]) -> Result<Submission> {
        // SAFETY: passed on from the caller.
        unsafe { self.submit_and_poll(calls, 0) }
    }

    /// Like [`submit`](Self::submit), for a caller that will wait. If the last call is small and
    /// no other is in flight, it is polled up to `polls` more times before it is queued.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline(always)]
    pub unsafe fn submit_and_poll(
        &mut self,
        calls: &[(Call, RawBuffers)],
        polls: u32,
    ) -> Result<Submission> {
        self.check()?;
        let mut is_checked = calls.len() <= MAX_GROUP_CALLS;
        for (call, buffers) in calls {
            if !is_checked {
                break;
            }
            let buffer_spec = self.plan_cache.find(call).map(|plan| &plan.buffer_spec);
            is_checked = buffer_spec.is_some_and(|buffer_spec| buffer_spec.check(*buffers).is_ok());
            let output_bytes = buffer_spec.map_or(0, |buffer_spec| buffer_spec.bytes(Side::Output));
            prefetch(buffers.output, output_bytes.min(PREFETCHED_OUTPUT));
        }
        if !is_checked {
            check_group(calls, self.rank, self.ranks)?;
            // SAFETY: the group has just been checked, and the caller vouches for its buffers.
            unsafe { group::copy_self_transfers(calls, self.rank, self.ranks) };
        }
        self.submissions += 1;
        // SAFETY: as above.
        unsafe { self.start_all(calls, is_checked, polls) }.map_err(|error| self.stop(error))?;
        Ok(Submission(self.submissions))
    }

    /// `is_cached` says that the plan cache already holds every call.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit), with calls that have been checked.
    #[inline(always)]
    unsafe fn start_all(
        &mut self,
        calls: &[(Call, RawBuffers)],
        is_cached: bool,
        polls: u32,
    ) -> Result<()> {
        let mut left = 0;
        for (index, (call, buffers)) in calls.iter().enumerate() {
            if !is_cached {
                if group::is_self_transfer(call, self.rank) {
                    continue;
                }
                self.prepare(call).map_err(|error| error.in_call(call.collective))?;
            }
            // Spinning on one transport would delay another's wake-ups for earlier calls.
            let is_alone = index + 1 == calls.len()
                && self.busy_queues.is_empty()
                && (index == 0 || self.router.has_one_transport());
            // SAFETY: passed on from the caller.
            let is_done = unsafe { self.start(call, *buffers, if is_alone { polls } else { 0 })? };
            left += usize::from(!is_done);
        }
        if left > 0 {
            let group = self.submissions;
            self.unfinished.push_back(PendingGroup { group, calls: left, is_watched: false });
        }
        self.router.progress()
    }

    #[inline(never)]
    fn prepare(&mut self, call: &Call) -> Result<()> {
        if self.plan_cache.find(call).is_none() {
            self.plan_cache.prepare(call, &mut self.router, self.journal.meter())?;
        }
        let queues = self.queues.len().max(self.plan_cache.found(call).queue + 1);
        self.queues.resize_with(queues, Queue::default);
        Ok(())
    }

    /// Runs `call`, whose plan is cached, until it must wait, and then queues it. Returns whether
    /// it is complete.
    #[inline]
    unsafe fn start(&mut self, call: &Call, buffers: RawBuffers, polls: u32) -> Result<bool> {
        let plan = self.plan_cache.found(call);
        let queue = &mut self.queues[plan.queue];
        queue.submitted = queue.submitted.wrapping_add(1);
        let signature = plan.signature.renumbered(queue.submitted);
        let is_ready = queue.tasks.is_empty() && !queue.is_probed;
        let Some(path) = plan.fast_path.as_ref().filter(|_| is_ready) else {
            // SAFETY: passed on from the caller.
            return unsafe { self.start_task(call, buffers, signature) };
        };
        let scratch = self.workspace.scratch(plan.scratch_bytes());
        let mut cursor =
            FastPathCursor { path, buffers, scratch, signature, actions_done: 0, awaited: 0 };
        // SAFETY: the caller vouches for the buffers, and nothing is ahead of this call.
        let mut resume = |polls| unsafe { self.router.run_fast_path(&mut cursor, polls) };
        let started = plan.sampler.read_clock_if_due(self.journal.meter());
        let mut outcome = resume(0);
        // Bookkeeping comes after the first messages, so that it hides behind their latency.
        let record = self.journal.post(call, signature);
        let started = plan.sampler.count(self.journal.meter(), started);
        if polls > 0 && matches!(outcome, Ok(false)) {
            outcome = resume(polls);
        }
        if outcome.map_err(|error| error.in_call(signature))? {
            self.journal.finish(record);
            if started != 0 {
                plan.sampler.end(self.journal.meter(), started, &plan.call, signature);
            }
            return Ok(true);
        }
        let mut task = Task::new(plan.clone(), buffers, self.submissions, signature);
        (task.record, task.actions_done, task.started) = (record, cursor.actions_done, started);
        queue.tasks.push_back(task);
        self.busy_queues.push(plan.queue);
        Ok(false)
    }

    /// The same for a call that has no fast path, or is not the first in its queue.
    #[inline(never)]
    unsafe fn start_task(
        &mut self,
        call: &Call,
        buffers: RawBuffers,
        signature: Signature,
    ) -> Result<bool> {
        let plan = self.plan_cache.found(call);
        let index = plan.queue;
        let mut task = Task::new(plan.clone(), buffers, self.submissions, signature);
        if core::mem::take(&mut self.queues[index].is_probed) {
            task.follow_probe();
        }
        let tasks = &mut self.queues[index].tasks;
        let is_first = tasks.is_empty();
        let meter = self.journal.meter();
        if is_first {
            task.start_timing(meter);
        }
        let outcome = match is_first {
            // SAFETY: the caller vouches for the buffers, and nothing is ahead of this call.
            true => unsafe { task.advance(&mut self.router, &mut self.workspace, &mut false) },
            false => Ok(false),
        };
        task.record = self.journal.post(call, task.signature());
        if outcome.map_err(|error| error.in_call(task.signature()))? {
            self.journal.finish(task.record);
            task.end_timing(meter);
            return Ok(true);
        }
        if is_first {
            self.busy_queues.push(index);
        }
        tasks.push_back(task);
        Ok(false)
    }

    /// Does a bounded amount of work, and returns whether there was any.
    ///
    /// An error is fatal to the communicator, and no buffer is in use after it. The caller records
    /// it in the [`Health`] once it has found the root cause.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        self.check()?;
        self.advance().map_err(|error| self.stop(error))
    }

    #[inline]
    fn advance(&mut self) -> Result<bool> {
        let mut moved = false;
        let mut busy = 0;
        let meter = self.journal.meter();
        self.workspace.awaited = None;
        while let Some(&index) = self.busy_queues.get(busy) {
            let tasks = &mut self.queues[index].tasks;
            while let Some(task) = tasks.front_mut() {
                // SAFETY: `submit`'s caller vouches for the buffers of a task that is queued, and
                // this one is at the front.
                let is_complete =
                    unsafe { task.advance(&mut self.router, &mut self.workspace, &mut moved) };
                if !is_complete.map_err(|error| error.in_call(task.signature()))? {
                    break;
                }
                if let Some(at) = position(&self.unfinished, task.group) {
                    let PendingGroup { group, calls, is_watched } = &mut self.unfinished[at];
                    *calls -= 1;
                    if *calls == 0 {
                        self.watched_and_done.extend(is_watched.then_some(Submission(*group)));
                        match at {
                            0 => drop(self.unfinished.pop_front()),
                            _ => drop(self.unfinished.remove(at)),
                        }
                    }
                }
                self.journal.finish(task.record);
                if task.started != 0 {
                    // First, so that the wait lies within the call.
                    self.wait.end(meter);
                    task.end_timing(meter);
                }
                tasks.pop_front();
                if let Some(next) = tasks.front_mut() {
                    next.start_timing(meter);
                }
            }
            if tasks.is_empty() {
                self.busy_queues.swap_remove(busy);
            } else {
                busy += 1;
            }
        }
        match self.workspace.awaited.filter(|_| !moved) {
            Some(peer) if self.wait.is_due(peer) => self.begin_wait(peer, 0),
            Some(_) => {}
            None => self.wait.end(meter),
        }
        self.router.progress()?;
        Ok(moved)
    }

    /// Says that polls have found nothing to do for `idle`. The executor counts polls to tell when
    /// a wait is worth timing, which misses a caller that pauses between them.
    #[doc(hidden)]
    pub fn note_idle(&mut self, idle: Duration) {
        if let Some(peer) = self.workspace.awaited.filter(|_| !self.wait.is_timed()) {
            self.begin_wait(peer, idle.as_nanos() as u64);
        }
    }

    /// Calls that were not picked for timing are timed from here on.
    #[cold]
    fn begin_wait(&mut self, peer: u32, ago: u64) {
        let start = self.wait.begin(self.journal.meter(), peer, ago);
        for index in &self.busy_queues {
            let running = self.queues[*index].tasks.front_mut();
            running.filter(|task| task.started == 0).into_iter().for_each(|it| it.started = start);
        }
    }

    /// Whether every call of `submission` has succeeded.
    #[inline]
    pub fn is_done(&self, submission: Submission) -> bool {
        position(&self.unfinished, submission.0).is_none()
    }

    /// Makes [`take_done`](Self::take_done) report `submission`, unless it is already done.
    pub fn watch(&mut self, submission: Submission) {
        if let Some(at) = position(&self.unfinished, submission.0) {
            self.unfinished[at].is_watched = true;
        }
    }

    /// A watched submission that is done. Each is reported once.
    #[inline]
    pub fn take_done(&mut self) -> Option<Submission> {
        self.watched_and_done.pop()
    }

    /// The first unfinished call of `submission`, for error messages.
    pub fn waiting_call(&self, submission: Submission) -> Option<Signature> {
        let mut tasks = self.busy_queues.iter().flat_map(|index| &self.queues[*index].tasks);
        tasks.find(|task| task.group == submission.0).map(Task::signature)
    }

    /// Prepares to sleep; see [`Router::arm`]. Poll once more, and sleep only if that did nothing.
    pub fn arm(&mut self, descriptors: &mut Vec<i32>) -> Result<bool> {
        self.check()?;
        self.wait.expect_pause();
        self.router.arm(descriptors).map_err(|error| self.stop(error))
    }

    /// Repairs links between calls, and advances no call. Returns whether there is more to do.
    #[doc(hidden)]
    pub fn maintain(&mut self) -> bool {
        self.failure.is_none() && self.router.maintain()
    }

    /// Aborts the communicator and every unfinished call. On return no buffer is in use.
    pub fn cancel(&mut self) {
        let remedy = "create a new communicator";
        self.stop(Error::new(crate::types::ErrorKind::Aborted, "an earlier call failed", remedy));
    }

    /// Whether a call has failed, or [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.failure.is_some()
    }

    #[inline]
    fn check(&mut self) -> Result<()> {
        if let Err(error) = self.health.check() {
            return Err(self.stop(error));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Like [`cancel`](Self::cancel), with `error` as the reason. Returns `error`.
    #[cold]
    pub fn stop(&mut self, error: Error) -> Error {
        if self.failure.is_none() {
            self.router.cancel();
            self.wait.end(self.journal.meter());
            self.workspace.awaited = None;
            self.failure = Some(error.clone());
        }
        error
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.busy_queues.is_empty() {
            self.cancel();
        }
    }
}

#[inline]
fn position(unfinished: &VecDeque<PendingGroup>, group: u64) -> Option<usize> {
    if unfinished.front()?.group == group {
        return Some(0);
    }
    unfinished.binary_search_by_key(&group, |it| it.group).ok()
}
