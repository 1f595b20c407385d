//! The one thread that runs all control channels and roots of this process. It sleeps until a
//! socket or a timer needs it, and ends when it has nothing left to run.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::Instant;
use std::{io, thread};

use ccl_core::control::Chase;
use ccl_core::{Error, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::Key;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::sys::lock;

pub const THREAD_NAME: &str = "ccl-control";

/// Something that the thread runs. No method blocks.
pub trait Task: Send + Sync {
    /// Readable when there is work.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Does what is due. Returns the latest time for the next poll, or `None` when finished.
    fn poll(&self) -> Option<Instant>;

    /// The process is about to exit.
    fn exit(&self) {}

    /// The job whose first root has this key has formed.
    fn job_formed(&self, _: Key) {}

    /// The root with this key cannot accept a connection, as the process is out of descriptors.
    fn root_is_out_of_files(&self, _: Key, _: &Error) {}

    /// See [`Member::chase`](ccl_core::control::Member::chase).
    fn chase(&self, _: &Chase, _has_one_thread: bool) -> bool {
        false
    }
}

#[derive(Default)]
struct ControlThread {
    process: u32,
    running: Mutex<Option<Running>>,
}

struct Running {
    tasks: Vec<Arc<dyn Task>>,
    wakeup: Arc<EventFd>,
}

/// A forked child gets a new instance, since the parent's thread does not exist there.
fn instance() -> &'static ControlThread {
    static CURRENT: AtomicPtr<ControlThread> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from a box that is never freed.
        if let Some(instance) = unsafe { current.as_ref() }.filter(|s| s.process == process) {
            return instance;
        }
        let fresh = Box::into_raw(Box::new(ControlThread { process, ..ControlThread::default() }));
        // Losing this race wastes a few bytes, once.
        _ = CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// Runs `task` until it says that it has finished.
pub fn start(task: Arc<dyn Task>) -> Result<()> {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the handler is a plain function that does not unwind.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let instance = instance();
    let mut running = lock(&instance.running);
    if let Some(running) = &mut *running {
        running.tasks.push(task);
        _ = running.wakeup.write(1);
        return Ok(());
    }
    let failed = |cause| system_error("start the control thread", cause);
    let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
    let wakeup = Arc::new(EventFd::from_flags(flags).map_err(|e| failed(e.into()))?);
    spawn_without_signals(THREAD_NAME, || instance.run()).map_err(failed)?;
    *running = Some(Running { tasks: vec![task], wakeup });
    Ok(())
}

/// The thread inherits a full mask, so that the application's signals go to its own threads.
pub fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    _ = mask.and_then(|mask| mask.thread_set_mask());
    spawned.map(drop)
}

/// Has every task polled soon.
pub fn wake() {
    if let Some(running) = &*lock(&instance().running) {
        _ = running.wakeup.write(1);
    }
}

pub fn tasks() -> Vec<Arc<dyn Task>> {
    lock(&instance().running).as_ref().map(|running| running.tasks.clone()).unwrap_or_default()
}

extern "C" fn at_exit() {
    tasks().iter().for_each(|task| task.exit());
}

impl ControlThread {
    fn run(&self) {
        let mut sleeping: Vec<(Arc<dyn Task>, Instant)> = Vec::new();
        let mut everything_is_due = true;
        loop {
            let mut running = lock(&self.running);
            let Some(Running { tasks, wakeup }) = running.as_ref().filter(|r| !r.tasks.is_empty())
            else {
                *running = None;
                return;
            };
            let (wakeup, now) = (wakeup.clone(), Instant::now());
            if everything_is_due {
                _ = wakeup.read();
                sleeping = tasks.iter().map(|task| (task.clone(), now)).collect();
            }
            drop(running);
            let before = sleeping.len();
            sleeping.retain_mut(|(task, due)| {
                match if *due > now { Some(*due) } else { task.poll() } {
                    Some(next) => *due = next,
                    None => {
                        self.end(task);
                        return false;
                    }
                }
                true
            });
            everything_is_due = sleeping.len() < before || sleep(&mut sleeping, &wakeup);
        }
    }

    fn end(&self, task: &Arc<dyn Task>) {
        if let Some(running) = &mut *lock(&self.running) {
            running.tasks.retain(|other| !Arc::ptr_eq(other, task));
        }
    }
}

/// Waits for work, marks the tasks that have some as due, and returns whether `wakeup` was set.
fn sleep(tasks: &mut [(Arc<dyn Task>, Instant)], wakeup: &EventFd) -> bool {
    let now = Instant::now();
    let wait = tasks.iter().map(|(_, due)| due.saturating_duration_since(now)).min();
    let millis = wait.unwrap_or_default().as_nanos().div_ceil(1_000_000);
    let descriptors = tasks.iter().map(|(task, _)| task.descriptor()).chain([wakeup.as_fd()]);
    let mut polled: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    _ = poll(&mut polled, PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX));
    let ready: Vec<_> = polled.iter().map(|fd| fd.any().unwrap_or(true)).collect();
    for ((_, due), _) in tasks.iter_mut().zip(&ready).filter(|(_, ready)| **ready) {
        *due = now;
    }
    ready[tasks.len()]
}
