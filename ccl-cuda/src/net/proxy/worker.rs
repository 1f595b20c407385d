//! The proxy's loop: when it opens links, spins and sleeps.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ccl_core::{Error, ErrorKind, Link, Result, Router};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::Shared;
use super::endpoints::Endpoints;
use crate::kernel::Status;

/// After this long without work the thread yields between turns, in case it shares its core with
/// the one that it waits for. After [`SPIN`] it sleeps.
const BUSY: Duration = Duration::from_micros(16);
const SPIN: Duration = Duration::from_millis(1);
/// While launches are outstanding it spins for this long instead, if it has a core to itself.
const SPIN_FOR_LAUNCHES: Duration = Duration::from_secs(10);
/// A kernel cannot wake a thread, so the thread sleeps for a fraction of its idle time. That bounds
/// the delay to 3% of the time between calls, or to 0.4% where a kernel is likely to come.
const SLEEP_DIVISOR: u32 = 32;
const ALERT_SLEEP_DIVISOR: u32 = 256;
/// Long enough for an idle thread to take well under 1% of a core.
const LONGEST_SLEEP: Duration = Duration::from_millis(16);
/// How often it tests the receives that no kernel waits for. A peer that leaves waits for that.
const READ_AHEAD_INTERVAL: Duration = Duration::from_millis(10);
/// A slow yield shows that another thread spins on the same core. For this long afterwards, the
/// thread yields whenever it has no work.
const SHARED_CORE: Duration = Duration::from_millis(5);
/// Reading the clock takes as long as an idle turn, so it is read this rarely.
const TURNS_PER_CHECK: usize = 16;

pub(super) struct Worker {
    pub router: Router,
    pub status: Arc<Status>,
    pub shared: Arc<Shared>,
    pub endpoints: Endpoints,
    /// The links that callers wait for.
    pub opening: Vec<Link>,
    pub has_own_core: bool,
}

impl Worker {
    pub fn run(mut self) -> Router {
        // A transport may be anyone's code, and kernels would wait for ever on a dead thread.
        let served = catch_unwind(AssertUnwindSafe(|| self.serve())).unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::System, "a transport panicked", "see the panic's message"))
        });
        let is_clean = served.is_ok() && !self.status.is_failed();
        if let Err(error) = served {
            self.status.fail_network(error);
        }
        // After a clean end the router is dropped at once, and may then close its links gracefully.
        if !is_clean {
            self.router.cancel();
        }
        self.router
    }

    fn serve(&mut self) -> Result<()> {
        let (mut last_work, mut idle_time) = (Instant::now(), Duration::ZERO);
        let (mut next_read_ahead, mut shares_core_until) = (last_work, last_work);
        while !self.shared.must_stop.load(Ordering::SeqCst) && !self.status.is_failed() {
            let mut moved = self.open_links()?;
            for _ in 0..if idle_time > BUSY { 1 } else { TURNS_PER_CHECK } {
                moved |= self.turn()?;
            }
            let now = Instant::now();
            if now >= next_read_ahead {
                next_read_ahead = now + READ_AHEAD_INTERVAL;
                let on_lost = |peer| self.status.mark_unreachable(peer);
                moved |= self.endpoints.read_ahead(&mut self.router, &on_lost)?;
            }
            if moved {
                (last_work, idle_time) = (now, Duration::ZERO);
                continue;
            }
            idle_time = now - last_work;
            let awaits_kernel = self.has_own_core && self.has_launches();
            if idle_time > if awaits_kernel { SPIN_FOR_LAUNCHES } else { SPIN } {
                if self.sleep(idle_time)? {
                    last_work = Instant::now();
                }
            } else if idle_time > BUSY || now < shares_core_until {
                thread::yield_now();
                if now.elapsed() > BUSY / 2 {
                    shares_core_until = now + SHARED_CORE;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn turn(&mut self) -> Result<bool> {
        self.endpoints.turn(&mut self.router, &|peer| self.status.mark_unreachable(peer))
    }

    fn has_launches(&self) -> bool {
        !self.endpoints.is_empty() && self.status.issued() > self.status.ended()
    }

    /// Says whether a caller has notified the thread.
    fn open_links(&mut self) -> Result<bool> {
        let Shared { is_notified, requests, opening, .. } = &*self.shared;
        // A link that has failed says so again when it is used.
        for link in self
            .opening
            .extract_if(.., |it| self.router.transport(*it).is_ready(it.id).unwrap_or(true))
        {
            log::debug!("a link to rank {} is ready", link.peer);
            opening.fetch_sub(1, Ordering::SeqCst);
        }
        if !is_notified.load(Ordering::Relaxed) || !is_notified.swap(false, Ordering::SeqCst) {
            return Ok(false);
        }
        let requests = mem::take(&mut *requests.lock().unwrap_or_else(PoisonError::into_inner));
        for (queue, channel) in requests {
            let link = match queue.is_direct() {
                true => self.router.direct_link(queue.peer(), channel)?,
                false => self.router.link(queue.peer(), channel)?,
            };
            self.opening.extend(queue.is_direct().then_some(link));
            self.endpoints.add(queue, link);
        }
        Ok(true)
    }

    /// Sleeps until the network, a caller or a kernel may have something. Says whether it found work
    /// instead.
    fn sleep(&mut self, idle_time: Duration) -> Result<bool> {
        let mut descriptors = Vec::new();
        self.router.arm(&mut descriptors)?;
        if self.turn()? {
            return Ok(true);
        }
        let is_alert = self.has_launches() || self.status.has_graphs() || !self.opening.is_empty();
        let sleep = (idle_time / if is_alert { ALERT_SLEEP_DIVISOR } else { SLEEP_DIVISOR })
            .min(LONGEST_SLEEP);
        // What no kernel has asked for yet is left with the transport, and must not end the sleep.
        descriptors.retain(|_| self.endpoints.is_waiting() || !self.opening.is_empty());
        let Shared { is_notified, is_asleep, wakeup, .. } = &*self.shared;
        // SAFETY: a transport keeps its descriptor open for as long as the router has it.
        let sources = descriptors.iter().map(|&raw| unsafe { BorrowedFd::borrow_raw(raw) });
        let watch = |source| PollFd::new(source, PollFlags::POLLIN);
        let mut sources: Vec<_> = sources.chain([wakeup.as_fd()]).map(watch).collect();
        is_asleep.store(true, Ordering::SeqCst);
        if !is_notified.load(Ordering::SeqCst) {
            let _ = ppoll(&mut sources, Some(sleep.into()), None);
        }
        is_asleep.store(false, Ordering::SeqCst);
        if sources.last().and_then(PollFd::any) == Some(true) {
            let _ = wakeup.read();
        }
        Ok(false)
    }
}
