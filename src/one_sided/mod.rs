//! Drives the core's engine for puts and signals, for both kinds of communicator.
//!
//! A target's program makes no call for a put, so a thread of the communicator's own serves the
//! links. It starts when a link is first wanted, at either end. Until then a driver holds no thread
//! and no descriptor.

mod caller;
mod state;
mod thread;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use ccl_core::one_sided::{Endpoint, Piece};
use ccl_core::{OneSidedCall, Result};

pub(crate) use self::caller::Waiter;
use self::state::{Shared, State};
use self::thread::Request;
use crate::bootstrap::Job;
use crate::sys::lock;
use crate::transports::OnDemand;

/// How long a rank that leaves waits for a peer that does not close its end of their link.
const CLOSING_TIME: Duration = Duration::from_millis(500);

/// One rank's end of all one-sided links. Dropping it flushes and closes them, and ends the thread.
///
/// `peer` is always another rank of the job. An error from a method has failed the job already.
pub(crate) struct Driver<E: Endpoint + 'static> {
    shared: Arc<Shared<E>>,
    /// The peers that have been waited for. Telling the member of one makes system calls.
    watched: Mutex<BTreeSet<usize>>,
}

/// The part of a [`Driver`] that its windows need. It may outlive the driver.
pub(crate) struct Windows<E>(Arc<Shared<E>>);

impl<E: Endpoint + 'static> Driver<E> {
    /// `init_thread` runs first on the driver's thread.
    pub fn new(
        job: &Job,
        routes: OnDemand,
        init_thread: Arc<dyn Fn() + Send + Sync>,
        endpoint: E,
    ) -> Self {
        let shared = Arc::new(Shared::new(job, State::new(routes, endpoint), init_thread));
        let weak = Arc::downgrade(&shared);
        shared.peers.listen(move |news| {
            // A failure to start the thread is recorded in the job's health.
            _ = weak.upgrade().map(|it| thread::request(&it, news.into_iter().map(Request::News)));
        });
        Self { shared, watched: Mutex::default() }
    }

    pub fn windows(&self) -> Windows<E> {
        Windows(self.shared.clone())
    }

    /// Waits for what a call with another rank needs, and checks a put against the peer's window.
    /// For a wait, it makes sure that [`Endpoint::peer_left`] is called even if there is no link.
    pub fn prepare(&self, call: &OneSidedCall) -> Result<()> {
        match *call {
            OneSidedCall::Put { peer, window, .. } => {
                call.check_window(self.window_len(peer, window)?)
            }
            OneSidedCall::Wait { peer, .. } => {
                if lock(&self.watched).insert(peer) {
                    self.shared.peers.tell(|member| member.watch_peer(peer));
                }
                Ok(())
            }
            _ => self.open(call.peer()),
        }
    }

    /// Waits until there is a link to `peer`, which its pieces need. Later calls are cheap.
    fn open(&self, peer: usize) -> Result<()> {
        let peers = &self.shared.peers;
        if peers.peek(|it| (it.has_link(peer) && it.check_present(peer).is_ok()).then_some(()))
            == Some(())
        {
            return Ok(());
        }
        thread::request(&self.shared, [Request::Offer(peer)])?;
        peers.wait_for(peer, &"open a link for puts", |it| it.has_link(peer).then_some(()))
    }

    /// The length of `peer`'s `window`, or `None` if it has been deregistered. It waits until the
    /// peer has registered it, and for [`open`](Self::open). Later calls are cheap.
    fn window_len(&self, peer: usize, window: u32) -> Result<Option<usize>> {
        let peers = &self.shared.peers;
        let known = peers.peek(|member| {
            let is_open = member.has_link(peer) && member.check_present(peer).is_ok();
            member.window_len(peer, window).filter(|_| is_open)
        });
        if let Some(len) = known {
            return Ok(len);
        }
        self.open(peer)?;
        peers.tell(|member| member.ask_for_window(peer, window));
        let what = format_args!("register window {window}");
        peers.wait_for(peer, &what, |member| member.settled_window_len(peer, window))
    }

    /// Has the thread look at the endpoint again, and starts it if need be.
    #[cfg(feature = "gpu")]
    pub fn wake(&self) -> Result<()> {
        thread::request(&self.shared, [])
    }

    /// Waits until the endpoint has no piece, and all that was sent would outlive this process. It
    /// gives up on a failure, or when nothing has moved for the peer timeout.
    pub fn flush(&self) {
        thread::finish(&self.shared, self.shared.peer_timeout, |state| {
            state.endpoint.next_piece().is_none() && state.engine.is_flushed()
        });
    }
}

impl<E: Endpoint + 'static> Drop for Driver<E> {
    fn drop(&mut self) {
        if self.windows().is_forked() {
            return std::mem::forget(self.shared.clone());
        }
        self.flush();
        thread::finish(&self.shared, CLOSING_TIME, |state| {
            state.engine.close();
            state.engine.is_closed()
        });
        thread::stop(&self.shared);
    }
}

impl<E: Endpoint> Windows<E> {
    /// Whether this is a forked child's copy. It has no thread, may find the lock held for good, and
    /// must leave its parent's links alone.
    pub fn is_forked(&self) -> bool {
        self.0.process != std::process::id()
    }

    pub fn belongs_to(&self, driver: &Driver<E>) -> bool {
        Arc::ptr_eq(&self.0, &driver.shared)
    }

    /// Lets peers put into the `len` bytes of `window`, which the endpoint must be ready for. Calls
    /// come one at a time, with increasing numbers.
    pub fn declare(&self, window: u32, len: usize) {
        self.0.lock().engine.declare(window, len);
        self.0.peers.tell(|member| member.declare_window(window, len));
    }

    /// Once this returns, nothing is written into `window`.
    pub fn withdraw(&self, window: u32) {
        if self.is_forked() {
            return;
        }
        self.0.lock().engine.withdraw(window);
        self.0.peers.tell(|member| member.withdraw_window(window));
    }

    /// Runs `work` while nothing else uses the endpoint. Callers that wait then look at it again.
    pub fn with_endpoint<T>(&self, work: impl FnOnce(&mut E) -> T) -> T {
        let mut state = self.0.lock();
        self.0.wake_callers(&state);
        work(&mut state.endpoint)
    }
}
