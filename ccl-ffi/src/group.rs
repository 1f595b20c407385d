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
    /// The first call that was refused, which dooms the others.
    refusal: Option<Failure>,
}

// Neither has a destructor, so that groups still work in a program's exit handlers.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: ManuallyDrop<RefCell<Group>> = const {
        ManuallyDrop::new(RefCell::new(Group { batches: Vec::new(), tasks: Vec::new(), refusal: None }))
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

/// Runs the body of a call that a group may hold, whose refusal is then the group's.
#[inline]
pub fn member(call: impl FnOnce() -> Result<()>) -> Result<()> {
    call().inspect_err(|failure| {
        if is_open() {
            with_group(|group| _ = group.refusal.get_or_insert_with(|| failure.clone()));
        }
    })
}

/// Starts calls, now or with the group.
#[inline]
pub fn communicate(comm: &Arc<Comm>, calls: Calls) -> Result<()> {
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
pub fn perform(tasks: Vec<Task>) -> Result<()> {
    if !is_open() {
        return task::run_all(tasks);
    }
    with_group(|group| group.tasks.extend(tasks));
    Ok(())
}

/// Refuses a set-up whose caller would not know whether the group's end waits for it.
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
    match group.refusal.take() {
        Some(refusal) => Err(group.abandon(refusal)),
        None => Ok(Some(group)),
    }
}

pub fn end() -> Result<()> {
    close()?.map_or(Ok(()), Group::launch)
}

/// Ends the group without starting it. Gives the time of its slowest communicator, if the group
/// is the outermost and anything would travel.
pub fn simulate() -> Result<Option<Duration>> {
    let Some(group) = close()? else { return Ok(None) };
    let estimate = |(comm, batch): &(Arc<Comm>, Batch)| {
        let backend = comm.joined().ok().filter(|backend| backend.size() > 1)?;
        // Collectives run one after another, and beside them all sends and receives at once.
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
        if let Err(refusal) = self.batches.iter().try_for_each(prepare) {
            return Err(self.abandon(refusal));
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
