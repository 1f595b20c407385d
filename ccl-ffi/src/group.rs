//! Each thread's open group: calls are kept here until the outermost `ncclGroupEnd`.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Batch, Calls};
use crate::comm::Comm;
use crate::status::{Failure, Result};
use crate::task::{self, Task};

#[derive(Default)]
struct Group {
    /// Each communicator's calls.
    batches: Vec<(Arc<Comm>, Batch)>,
    tasks: Vec<Task>,
    /// The first error from a call in the group, which fails the whole group.
    error: Option<Failure>,
}

// Neither has a destructor, so that groups still work in a program's exit handlers.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: ManuallyDrop<RefCell<Group>> = const {
        ManuallyDrop::new(RefCell::new(Group { batches: Vec::new(), tasks: Vec::new(), error: None }))
    };
}

fn with_group<T>(change: impl FnOnce(&mut Group) -> T) -> T {
    GROUP.with(|group| change(&mut group.borrow_mut()))
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

pub fn start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Runs the body of a call that may be in a group, and records its error as the group's.
#[inline]
pub fn record_error(call: impl FnOnce() -> Result<()>) -> Result<()> {
    call().inspect_err(|failure| {
        if is_open() {
            with_group(|group| _ = group.error.get_or_insert_with(|| failure.clone()));
        }
    })
}

/// Starts calls, now or with the group.
#[inline]
pub fn run_calls(comm: &Arc<Comm>, calls: Calls) -> Result<()> {
    if !is_open() {
        return run(comm, calls);
    }
    with_group(|group| {
        let known = group.batches.iter().rposition(|(other, _)| Arc::ptr_eq(other, comm));
        let index = known.unwrap_or_else(|| {
            group.batches.push((comm.clone(), Batch::default()));
            group.batches.len() - 1
        });
        group.batches[index].1.extend(calls)
    })
}

#[inline]
fn run(comm: &Comm, calls: Calls) -> Result<()> {
    let backend = comm.joined()?;
    calls.check_sends_to_self(backend.rank())?;
    backend.run(calls)
}

/// Starts tasks, now or with the group.
pub fn run_tasks(tasks: Vec<Task>) -> Result<()> {
    if !is_open() {
        return task::run_all(tasks);
    }
    with_group(|group| group.tasks.extend(tasks));
    Ok(())
}

/// Rejects a group that mixes blocking and non-blocking set-ups, whose caller could not know
/// whether `ncclGroupEnd` waits.
pub fn check_blocking(is_blocking: bool) -> Result<()> {
    if with_group(|group| group.tasks.iter().any(|task| task.is_blocking != is_blocking)) {
        let problem = "the group holds both blocking and non-blocking communicators";
        return Err(Failure::argument(problem, "make them in separate groups"));
    }
    Ok(())
}

/// Closes one level, and gives the group if that was the outermost.
fn close() -> Result<Option<Group>> {
    let depth = DEPTH.get().checked_sub(1);
    let depth =
        depth.ok_or_else(|| Failure::usage("no group is open", "call ncclGroupStart first"))?;
    DEPTH.set(depth);
    if depth > 0 {
        return Ok(None);
    }
    let mut group = with_group(std::mem::take);
    match group.error.take() {
        Some(error) => Err(group.abandon(error)),
        None => Ok(Some(group)),
    }
}

pub fn end() -> Result<()> {
    close()?.map_or(Ok(()), Group::launch)
}

/// Ends the group without starting it. Gives the time of its slowest communicator, if the group
/// is the outermost and would communicate.
pub fn simulate() -> Result<Option<Duration>> {
    let Some(group) = close()? else { return Ok(None) };
    let estimate = |(comm, batch): &(Arc<Comm>, Batch)| {
        let backend = comm.joined().ok().filter(|backend| backend.size() > 1)?;
        // Collectives run one after another, concurrently with all sends and receives.
        let (mut collectives, mut transfers) = (Duration::ZERO, Duration::ZERO);
        for (call, _) in batch.calls().entries {
            if call.collective.is_point_to_point() {
                transfers = transfers.max(backend.estimate(call));
            } else {
                collectives += backend.estimate(call);
            }
        }
        Some(collectives.max(transfers))
    };
    let longest = group.batches.iter().filter_map(estimate).max();
    group.abandon(Failure::usage("its group was only simulated", "end it with ncclGroupEnd"));
    Ok(longest)
}

impl Group {
    fn abandon(self, failure: Failure) -> Failure {
        self.tasks.into_iter().for_each(|task| task.abandon(&failure));
        failure
    }

    #[inline]
    fn launch(self) -> Result<()> {
        match (&self.batches[..], &self.tasks[..]) {
            ([], []) => Ok(()),
            ([(comm, batch)], []) => run(comm, batch.calls()),
            _ => self.launch_several(),
        }
    }

    fn launch_several(mut self) -> Result<()> {
        let prepare = |(comm, batch): &(Arc<Comm>, Batch)| {
            let backend = comm.joined()?;
            batch.calls().check_sends_to_self(backend.rank())?;
            backend.prepare(batch.calls())
        };
        if let Err(error) = self.batches.iter().try_for_each(prepare) {
            return Err(self.abandon(error));
        }
        let (mut launched, mut tasks) = (Ok(()), Vec::new());
        for (comm, batch) in self.batches {
            if comm.joined()?.ordinal().is_some() {
                launched = launched.and(run(&comm, batch.calls()));
            } else {
                // A host call waits for its peers, which may be in this group.
                tasks.push(Task::new(comm, move |comm| run(comm, batch.calls())).blocking());
            }
        }
        tasks.append(&mut self.tasks);
        launched.and(task::run_all(tasks))
    }
}
