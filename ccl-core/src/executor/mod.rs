//! The host executor: a state machine that runs calls on the thread that polls it.

mod group;
mod library;
mod program;
mod step;
mod task;

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;

pub use group::{MAX_GROUP_CALLS, check_group};

use self::library::Library;
use self::step::Workspace;
use self::task::{Origin, Task};
use crate::plan::Planner;
use crate::router::Router;
use crate::{Call, Collective, Error, Health, Journal, RawBuffers, Result, Side, Signature};

/// The queue that all collectives share.
const COLLECTIVES: usize = 0;

/// Calls that run one after another: the collectives, or the messages in one direction of a pair.
#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    submitted: u32,
}

/// Stands for a group of calls that was submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Submission(u64);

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
    library: Library,
    workspace: Workspace,
    queues: Vec<Queue>,
    pair_queues: BTreeMap<(usize, Collective), usize>,
    busy_queues: Vec<usize>,
    /// Each unfinished submission, and how many of its calls are left.
    unfinished: Vec<(u64, usize)>,
    submissions: u64,
    is_cancelled: bool,
}

// SAFETY: the pointers inside are to callers' buffers, which `submit` has them hand over until the
// call ends, and to the communicator's own memory. None is tied to a thread.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Rank `rank` of the topology that `planner` plans for, which `router` was connected with.
    pub fn new(rank: usize, router: Router, planner: Planner, health: Arc<Health>) -> Self {
        Self {
            rank,
            ranks: planner.topology().ranks(),
            health,
            journal: Arc::new(Journal::new(planner.topology().ranks())),
            router,
            library: Library::new(rank, planner),
            workspace: Workspace::default(),
            queues: alloc::vec![Queue::default()],
            pair_queues: BTreeMap::new(),
            busy_queues: Vec::new(),
            unfinished: Vec::new(),
            submissions: 0,
            is_cancelled: false,
        }
    }

    /// Records calls in `journal`, for others to read.
    #[must_use]
    pub fn with_journal(mut self, journal: Arc<Journal>) -> Self {
        self.journal = journal;
        self
    }

    /// Where calls are recorded.
    #[inline]
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Starts a group of calls. If one is refused, with [`ErrorKind::InvalidArgument`], none
    /// starts. Any other error is a failure, as in [`poll`](Self::poll).
    ///
    /// [`ErrorKind::InvalidArgument`]: crate::ErrorKind::InvalidArgument
    ///
    /// # Safety
    ///
    /// Each buffer is host memory of the length that its call needs. Until the submission is done,
    /// or the communicator has been cancelled or dropped, nothing else writes to an input or uses
    /// an output.
    #[inline]
    pub unsafe fn submit(&mut self, calls: &[(Call, RawBuffers)]) -> Result<Submission> {
        self.check()?;
        check_group(calls, self.rank, self.ranks)?;
        if self.busy_queues.is_empty() {
            self.library.trim();
        }
        self.submissions += 1;
        let mut queued = 0;
        let rank = self.rank;
        for entry in calls.iter().filter(|(call, _)| !group::is_self_transfer(call, rank)) {
            if let Err(error) = self.enqueue(entry) {
                return Err(self.stop(error.in_call(entry.0.collective)));
            }
            queued += 1;
        }
        if queued < calls.len() {
            // SAFETY: the group was checked above, and the caller vouches for its buffers.
            unsafe { group::copy_self_transfers(calls, self.rank, self.ranks) };
        }
        if queued > 0 {
            self.unfinished.push((self.submissions, queued));
        }
        Ok(Submission(self.submissions))
    }

    #[inline]
    fn enqueue(&mut self, entry: &(Call, RawBuffers)) -> Result<()> {
        let call = &entry.0;
        let recipe = self.library.recipe(call, &mut self.router)?;
        let index = if call.collective.is_point_to_point() {
            *self.pair_queues.entry((call.root, call.collective)).or_insert_with(|| {
                self.queues.push(Queue::default());
                self.queues.len() - 1
            })
        } else {
            COLLECTIVES
        };
        let queue = &mut self.queues[index];
        if queue.tasks.is_empty() {
            self.busy_queues.push(index);
        }
        queue.submitted = queue.submitted.wrapping_add(1);
        let (rank, ranks, group) = (self.rank, self.ranks, self.submissions);
        let origin = Origin { rank, ranks, group, sequence: queue.submitted };
        let mut task = Task::new(entry, origin, recipe, self.library.program(recipe));
        task.record = self.journal.post(call, task.signature);
        queue.tasks.push_back(task);
        Ok(())
    }

    /// Does a bounded amount of work, and returns whether there was any.
    ///
    /// After an error no buffer is in use any more, and the communicator is of no more use. The
    /// caller records the error in the [`Health`], once it has found the first cause.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        self.check()?;
        self.advance().map_err(|error| self.stop(error))
    }

    #[inline]
    fn advance(&mut self) -> Result<bool> {
        let mut moved = false;
        let mut busy = 0;
        while let Some(&index) = self.busy_queues.get(busy) {
            let tasks = &mut self.queues[index].tasks;
            while let Some(task) = tasks.front_mut() {
                let program = self.library.program(task.recipe);
                // SAFETY: `submit`'s caller vouches for the buffers of a task that is queued.
                let is_complete = unsafe {
                    task.advance(program, &mut self.router, &mut self.workspace, &mut moved)
                };
                if !is_complete.map_err(|error| error.in_call(task.signature))? {
                    break;
                }
                if let Some(at) = self.unfinished.iter().position(|(id, _)| *id == task.group) {
                    self.unfinished[at].1 -= 1;
                    if self.unfinished[at].1 == 0 {
                        self.unfinished.swap_remove(at);
                    }
                }
                self.journal.finish(task.record);
                tasks.pop_front();
            }
            if tasks.is_empty() {
                self.busy_queues.swap_remove(busy);
            } else {
                busy += 1;
            }
        }
        self.router.progress()?;
        Ok(moved)
    }

    /// Whether every call of `submission` has succeeded.
    #[inline]
    pub fn is_done(&self, submission: Submission) -> bool {
        self.unfinished.iter().all(|(id, _)| *id != submission.0)
    }

    /// The first unfinished call of `submission`, for messages.
    pub fn waiting_call(&self, submission: Submission) -> Option<Signature> {
        let mut tasks = self.busy_queues.iter().flat_map(|index| &self.queues[*index].tasks);
        tasks.find(|task| task.group == submission.0).map(|task| task.signature)
    }

    /// Prepares to sleep; see [`Router::arm`]. Poll once more, and sleep only if that did nothing.
    pub fn arm(&mut self, descriptors: &mut Vec<i32>) -> Result<bool> {
        self.check()?;
        self.router.arm(descriptors).map_err(|error| self.stop(error))
    }

    /// Gives up every unfinished call, for good. On return no buffer is in use.
    pub fn cancel(&mut self) {
        if !core::mem::replace(&mut self.is_cancelled, true) {
            self.router.cancel();
        }
    }

    /// Whether a call has failed, or [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    #[inline]
    fn check(&mut self) -> Result<()> {
        if let Err(error) = self.health.check() {
            return Err(self.stop(error));
        }
        if self.is_cancelled {
            let remedy = "create a new communicator";
            return Err(Error::new(crate::ErrorKind::Aborted, "an earlier call failed", remedy));
        }
        Ok(())
    }

    #[cold]
    fn stop(&mut self, error: Error) -> Error {
        self.cancel();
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

/// The one buffer that a send or receive has.
fn transfer_side(collective: Collective) -> Side {
    if collective == Collective::Send { Side::Input } else { Side::Output }
}
