//! Each thread's open group: calls are kept here until the outermost `ncclGroupEnd`.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use ccl::raw::OneSidedCall;

use crate::backend::{Batch, Calls, Stream, Window};
use crate::comm::Comm;
use crate::status::{Failure, Result};
use crate::task::{self, Task};

#[derive(Default)]
struct Group {
    /// Each communicator's calls.
    batches: Vec<(Arc<Comm>, Batch)>,
    tasks: Vec<Task>,
    /// New windows, each of which must be dropped before its communicator.
    windows: Vec<(Arc<dyn Window>, Arc<Comm>)>,
    /// The first error from a call in the group, which fails the whole group.
    error: Option<Failure>,
}

// Neither has a destructor, so that groups still work in a program's exit handlers.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: ManuallyDrop<RefCell<Group>> = const {
        ManuallyDrop::new(RefCell::new(Group {
            batches: Vec::new(), tasks: Vec::new(), windows: Vec::new(), error: None,
        }))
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
    with_group(|group| group.batch(comm).extend(calls))
}

/// Starts one-sided calls, now or with the group.
pub fn run_one_sided(comm: &Arc<Comm>, calls: &[OneSidedCall], stream: Stream) -> Result<()> {
    match calls {
        [] => Ok(()),
        _ if is_open() => with_group(|group| group.batch(comm).extend_one_sided(calls, stream)),
        _ => comm.joined()?.one_sided(calls, &[stream]),
    }
}

/// Lets a new window wait for its peers, now or with the group, which may hold their registrations.
pub fn await_peers(comm: &Arc<Comm>, window: &Arc<dyn Window>) -> Result<()> {
    if !is_open() {
        return window.await_peers();
    }
    with_group(|group| group.windows.push((window.clone(), comm.clone())));
    Ok(())
}

#[inline]
fn run_batch(comm: &Comm, batch: &Batch) -> Result<()> {
    if batch.has_one_sided() { run_with_one_sided(comm, batch) } else { run(comm, batch.calls()) }
}

/// Nothing that waits for a peer comes before the puts, and the waits hold up nothing.
fn run_with_one_sided(comm: &Comm, batch: &Batch) -> Result<()> {
    prepare(comm, batch)?;
    PHASES.iter().try_for_each(|phase| run_phase(comm, batch, *phase))
}

#[derive(Clone, Copy)]
enum Phase {
    Puts,
    Calls,
    Waits,
}

const PHASES: [Phase; 3] = [Phase::Puts, Phase::Calls, Phase::Waits];

/// The batch has been prepared.
fn run_phase(comm: &Comm, batch: &Batch, phase: Phase) -> Result<()> {
    let (backend, calls) = (comm.joined()?, batch.calls());
    match phase {
        Phase::Puts if !batch.puts.is_empty() => backend.one_sided(&batch.puts, calls.streams),
        Phase::Calls if !calls.entries.is_empty() || calls.launch_event.is_some() => {
            backend.run(calls)
        }
        Phase::Waits if !batch.waits.is_empty() => backend.one_sided(&batch.waits, calls.streams),
        _ => Ok(()),
    }
}

fn prepare(comm: &Comm, batch: &Batch) -> Result<()> {
    let (backend, calls) = (comm.joined()?, batch.calls());
    calls.check_sends_to_self(backend.rank())?;
    for part in [&batch.puts, &batch.waits].into_iter().filter(|part| !part.is_empty()) {
        backend.prepare_one_sided(part, calls.streams)?;
    }
    if calls.entries.is_empty() { Ok(()) } else { backend.prepare(calls) }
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
                transfers = transfers.max(backend.planner().predict(call));
            } else {
                collectives += backend.planner().predict(call);
            }
        }
        Some(collectives.max(transfers))
    };
    let longest = group.batches.iter().filter_map(estimate).max();
    group.abandon(Failure::usage("its group was only simulated", "end it with ncclGroupEnd"));
    Ok(longest)
}

impl Group {
    #[inline]
    fn batch(&mut self, comm: &Arc<Comm>) -> &mut Batch {
        let known = self.batches.iter().rposition(|(other, _)| Arc::ptr_eq(other, comm));
        let index = known.unwrap_or_else(|| {
            self.batches.push((comm.clone(), Batch::default()));
            self.batches.len() - 1
        });
        &mut self.batches[index].1
    }

    fn abandon(self, failure: Failure) -> Failure {
        self.tasks.into_iter().for_each(|task| task.abandon(&failure));
        failure
    }

    #[inline]
    fn launch(self) -> Result<()> {
        if let Err(error) = self.windows.iter().try_for_each(|(window, _)| window.await_peers()) {
            return Err(self.abandon(error));
        }
        match (&self.batches[..], &self.tasks[..]) {
            ([], []) => Ok(()),
            ([(comm, batch)], []) => run_batch(comm, batch),
            _ => self.launch_several(),
        }
    }

    fn launch_several(mut self) -> Result<()> {
        if let Err(error) = self.batches.iter().try_for_each(|(comm, batch)| prepare(comm, batch)) {
            return Err(self.abandon(error));
        }
        let (mut launched, mut tasks) = (Ok(()), Vec::new());
        let is_on_gpu = |comm: &Comm| comm.joined().is_ok_and(|it| it.ordinal().is_some());
        // Communicators may share a stream, so all of their puts come before any of their waits.
        for phase in PHASES {
            for (comm, batch) in self.batches.iter().filter(|it| is_on_gpu(&it.0)) {
                launched = launched.and(run_phase(comm, batch, phase));
            }
        }
        for (comm, batch) in self.batches {
            if !is_on_gpu(&comm) {
                // A host call waits for its peers, which may be in this group.
                tasks.push(Task::new(comm, move |comm| run_batch(comm, &batch)).blocking());
            }
        }
        tasks.append(&mut self.tasks);
        launched.and(task::run_all(tasks))
    }
}
