//! The proxy's loop: which connections it polls, and when it sleeps.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ccl_core::{Error, ErrorKind, Result, Router};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::Shared;
use super::connection::Connection;
use crate::kernel::Status;

/// After this long without work the thread yields between passes, and after [`SPIN`] it sleeps.
const BUSY: Duration = Duration::from_micros(50);
const SPIN: Duration = Duration::from_millis(1);
/// A kernel cannot wake a thread, so the thread sleeps for this fraction of its idle time. That
/// bounds the delay to 3% of the time between calls.
const SLEEP_DIVISOR: u32 = 32;
/// Long enough for an idle thread to take well under 1% of a core.
const LONGEST_SLEEP: Duration = Duration::from_millis(16);

pub(super) struct Worker {
    router: Router,
    status: Arc<Status>,
    shared: Arc<Shared>,
    connections: Vec<Connection>,
    /// The inactive connection that is polled next.
    next_inactive: usize,
}

impl Worker {
    pub fn new(router: Router, status: Arc<Status>, shared: Arc<Shared>) -> Self {
        Self { router, status, shared, connections: Vec::new(), next_inactive: 0 }
    }

    pub fn run(mut self) -> Router {
        // A transport may be anyone's code, and kernels would wait for ever on a dead thread.
        let served = catch_unwind(AssertUnwindSafe(|| self.serve())).unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::System, "a transport panicked", "see the panic's message"))
        });
        if let Err(error) = served {
            self.status.fail_network(error);
        }
        self.router.cancel();
        self.router
    }

    fn serve(&mut self) -> Result<()> {
        let mut last_work = Instant::now();
        while !self.shared.must_stop.load(Ordering::SeqCst) && !self.status.is_failed() {
            let is_notified = self.take_requests()?;
            if self.pass(false)? || is_notified {
                last_work = Instant::now();
                continue;
            }
            let idle_time = last_work.elapsed();
            if idle_time > SPIN {
                if self.idle(last_work)? {
                    last_work = Instant::now();
                }
            } else if idle_time > BUSY {
                thread::yield_now();
            }
        }
        Ok(())
    }

    fn take_requests(&mut self) -> Result<bool> {
        let Shared { is_notified, requests, .. } = &*self.shared;
        if !is_notified.load(Ordering::Relaxed) || !is_notified.swap(false, Ordering::SeqCst) {
            return Ok(false);
        }
        let requests = mem::take(&mut *requests.lock().unwrap_or_else(PoisonError::into_inner));
        for request in requests {
            self.connections.push(Connection::open(&mut self.router, request)?);
        }
        Ok(true)
    }

    /// Moves up to one message each way on each connection, and says whether any moved. Polling a
    /// transport can cost a system call, so only one inactive connection is, unless `polls_all`.
    fn pass(&mut self, polls_all: bool) -> Result<bool> {
        let mut moved = false;
        self.next_inactive = (self.next_inactive + 1) % self.connections.len().max(1);
        for (index, connection) in self.connections.iter_mut().enumerate() {
            let transport = self.router.transport(connection.link);
            moved |= connection.send(transport)?;
            if polls_all || connection.is_active() || index == self.next_inactive {
                moved |= connection.receive(transport);
            }
        }
        self.router.progress()?;
        Ok(moved)
    }

    /// Sleeps until the network, a caller or a kernel may have something. Says whether it found work
    /// before the first sleep.
    fn idle(&mut self, last_work: Instant) -> Result<bool> {
        let mut descriptors = Vec::new();
        let network_wakes = self.router.arm(&mut descriptors)?;
        if self.pass(true)? {
            return Ok(true);
        }
        let Shared { is_notified, is_asleep, wakeup, .. } = &*self.shared;
        // SAFETY: a transport keeps its descriptor open for as long as the router has it.
        let sources = descriptors.iter().map(|&raw| unsafe { BorrowedFd::borrow_raw(raw) });
        let watch = |source| PollFd::new(source, PollFlags::POLLIN);
        let mut sources: Vec<_> = sources.chain([wakeup.as_fd()]).map(watch).collect();
        is_asleep.store(true, Ordering::SeqCst);
        while !is_notified.load(Ordering::SeqCst) && !self.status.is_failed() {
            let sleep = (last_work.elapsed() / SLEEP_DIVISOR).min(LONGEST_SLEEP);
            let is_woken = ppoll(&mut sources, Some(sleep.into()), None) != Ok(0);
            if is_woken || !network_wakes || self.connections.iter().any(Connection::has_work) {
                break;
            }
        }
        is_asleep.store(false, Ordering::SeqCst);
        if sources.last().and_then(PollFd::any) == Some(true) {
            let _ = wakeup.read();
        }
        Ok(false)
    }
}
