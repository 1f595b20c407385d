//! The proxy's loop: which lanes it looks at, and when it sleeps.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ccl_core::{Error, ErrorKind, Result, Router};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::Shared;
use super::lane::Lane;
use crate::Status;

/// Silence for this long means that the next message is not part of the same exchange.
const BUSY: Duration = Duration::from_micros(50);
const SPIN: Duration = Duration::from_millis(1);
/// A kernel cannot wake a thread, so the thread naps for this share of the silence so far. That
/// bounds the delay to 3% of the time between calls.
const NAP_DIVISOR: u32 = 32;
/// Long enough for an idle thread to take well under 1% of a core.
const LONGEST_NAP: Duration = Duration::from_millis(16);

pub(super) struct Worker {
    router: Router,
    status: Arc<Status>,
    shared: Arc<Shared>,
    lanes: Vec<Lane>,
    /// The lane whose turn it is to be asked although it has been quiet.
    next_quiet: usize,
}

impl Worker {
    pub fn new(router: Router, status: Arc<Status>, shared: Arc<Shared>) -> Self {
        Self { router, status, shared, lanes: Vec::new(), next_quiet: 0 }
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
        while !self.shared.must_stop.load(Ordering::SeqCst) && !self.status.is_troubled() {
            let is_called = self.answer_call()?;
            if self.turn(false)? || is_called {
                last_work = Instant::now();
                continue;
            }
            let silence = last_work.elapsed();
            if silence > SPIN {
                if self.rest(last_work)? {
                    last_work = Instant::now();
                }
            } else if silence > BUSY {
                thread::yield_now();
            }
        }
        Ok(())
    }

    fn answer_call(&mut self) -> Result<bool> {
        let Shared { is_called, openings, .. } = &*self.shared;
        if !is_called.load(Ordering::Relaxed) || !is_called.swap(false, Ordering::SeqCst) {
            return Ok(false);
        }
        let openings = mem::take(&mut *openings.lock().unwrap_or_else(PoisonError::into_inner));
        for opening in openings {
            self.lanes.push(Lane::open(&mut self.router, opening)?);
        }
        Ok(true)
    }

    /// Moves up to one message each way on each lane, and says whether any moved. Asking a
    /// transport for input can cost a system call, so quiet lanes take turns unless `thorough`.
    fn turn(&mut self, thorough: bool) -> Result<bool> {
        let mut moved = false;
        self.next_quiet = (self.next_quiet + 1) % self.lanes.len().max(1);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let transport = self.router.transport(lane.link);
            moved |= lane.send(transport)?;
            if thorough || lane.is_lively() || index == self.next_quiet {
                moved |= lane.receive(transport);
            }
        }
        self.router.progress()?;
        Ok(moved)
    }

    /// Naps until the network, a caller or a kernel may have something. Says whether it found work
    /// before the first nap.
    fn rest(&mut self, last_work: Instant) -> Result<bool> {
        let mut descriptors = Vec::new();
        let network_wakes = self.router.arm(&mut descriptors)?;
        if self.turn(true)? {
            return Ok(true);
        }
        let Shared { is_called, is_asleep, bell, .. } = &*self.shared;
        // SAFETY: a transport keeps its descriptor open for as long as the router has it.
        let sources = descriptors.iter().map(|&raw| unsafe { BorrowedFd::borrow_raw(raw) });
        let watch = |source| PollFd::new(source, PollFlags::POLLIN);
        let mut sources: Vec<_> = sources.chain([bell.as_fd()]).map(watch).collect();
        is_asleep.store(true, Ordering::SeqCst);
        while !is_called.load(Ordering::SeqCst) && !self.status.is_troubled() {
            let nap = (last_work.elapsed() / NAP_DIVISOR).min(LONGEST_NAP);
            let is_woken = ppoll(&mut sources, Some(nap.into()), None) != Ok(0);
            if is_woken || !network_wakes || self.lanes.iter().any(Lane::has_news) {
                break;
            }
        }
        is_asleep.store(false, Ordering::SeqCst);
        if sources.last().and_then(PollFd::any) == Some(true) {
            let _ = bell.read();
        }
        Ok(false)
    }
}
