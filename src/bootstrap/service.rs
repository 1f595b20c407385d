//! The one thread that runs all control channels and roots of this process. It sleeps until a
//! socket or a timer needs it, and ends when it has nothing left to run.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread;
use std::time::Instant;

use ccl_core::control::Chase;
use ccl_core::{Error, Result};
use ccl_socket::system_error;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::key::Key;

pub(super) const THREAD_NAME: &str = "ccl-control";

/// Something that the thread runs. No method blocks.
pub(super) trait Task: Send + Sync {
    /// Readable when there is work.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Does what is due, and returns the latest time for the next turn, or `None` when finished.
    fn turn(&self) -> Option<Instant>;

    /// The process is about to exit.
    fn exit(&self) {}

    /// The job whose first root has this key has formed.
    fn all_have_met(&self, _: Key) {}

    /// The root with this key can take no caller, as the process is out of descriptors.
    fn root_is_starved(&self, _: Key, _: &Error) {}

    /// See [`Member::chase`](ccl_core::control::Member::chase).
    fn chase(&self, _: &Chase, _has_one_thread: bool) -> bool {
        false
    }
}

#[derive(Default)]
struct Service {
    process: u32,
    running: Mutex<Option<Running>>,
}

struct Running {
    tasks: Vec<Arc<dyn Task>>,
    bell: Arc<EventFd>,
}

/// Locks past a panic elsewhere: telling peers of a failure matters most just then.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A forked child gets a service of its own, since the parent's has no thread there.
fn service() -> &'static Service {
    static CURRENT: AtomicPtr<Service> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from a box that is never freed.
        if let Some(service) = unsafe { current.as_ref() }.filter(|s| s.process == process) {
            return service;
        }
        let fresh = Box::into_raw(Box::new(Service { process, ..Service::default() }));
        // Losing this race wastes a few bytes, once.
        _ = CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// Runs `task` until it says that it has finished.
pub(super) fn start(task: Arc<dyn Task>) -> Result<()> {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let service = service();
    let mut running = lock(&service.running);
    if let Some(running) = &mut *running {
        running.tasks.push(task);
        _ = running.bell.write(1);
        return Ok(());
    }
    let failed = |cause| system_error("start the control thread", cause);
    let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
    let bell = Arc::new(EventFd::from_flags(flags).map_err(|e| failed(e.into()))?);
    // The thread inherits a full mask, so that the application's signals go to its own threads.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let spawned = thread::Builder::new().name(THREAD_NAME.into()).spawn(|| service.run());
    _ = mask.and_then(|mask| mask.thread_set_mask());
    spawned.map_err(failed)?;
    *running = Some(Running { tasks: vec![task], bell });
    Ok(())
}

/// Gives every task a turn soon.
pub(super) fn wake() {
    if let Some(running) = &*lock(&service().running) {
        _ = running.bell.write(1);
    }
}

pub(super) fn tasks() -> Vec<Arc<dyn Task>> {
    lock(&service().running).as_ref().map(|running| running.tasks.clone()).unwrap_or_default()
}

extern "C" fn at_exit() {
    tasks().iter().for_each(|task| task.exit());
}

impl Service {
    fn run(&self) {
        let mut sleeping: Vec<(Arc<dyn Task>, Instant)> = Vec::new();
        let mut everything_is_due = true;
        loop {
            let mut running = lock(&self.running);
            let Some(Running { tasks, bell }) = running.as_ref().filter(|r| !r.tasks.is_empty())
            else {
                *running = None;
                return;
            };
            let (bell, now) = (bell.clone(), Instant::now());
            if everything_is_due {
                _ = bell.read();
                sleeping = tasks.iter().map(|task| (task.clone(), now)).collect();
            }
            drop(running);
            let before = sleeping.len();
            sleeping.retain_mut(|(task, due)| {
                match if *due > now { Some(*due) } else { task.turn() } {
                    Some(next) => *due = next,
                    None => {
                        self.end(task);
                        return false;
                    }
                }
                true
            });
            everything_is_due = sleeping.len() < before || sleep(&mut sleeping, &bell);
        }
    }

    fn end(&self, task: &Arc<dyn Task>) {
        if let Some(running) = &mut *lock(&self.running) {
            running.tasks.retain(|other| !Arc::ptr_eq(other, task));
        }
    }
}

/// Makes the tasks with work due now, and returns whether the bell rang.
fn sleep(tasks: &mut [(Arc<dyn Task>, Instant)], bell: &EventFd) -> bool {
    let now = Instant::now();
    let wait = tasks.iter().map(|(_, due)| due.saturating_duration_since(now)).min();
    let millis = wait.unwrap_or_default().as_nanos().div_ceil(1_000_000);
    let descriptors = tasks.iter().map(|(task, _)| task.descriptor()).chain([bell.as_fd()]);
    let mut polled: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    _ = poll(&mut polled, PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX));
    let ready: Vec<_> = polled.iter().map(|fd| fd.any().unwrap_or(true)).collect();
    for ((_, due), _) in tasks.iter_mut().zip(&ready).filter(|(_, ready)| **ready) {
        *due = now;
    }
    ready[tasks.len()]
}
