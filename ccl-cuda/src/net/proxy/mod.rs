//! The thread that carries messages between kernels' queues and any transport.
//!
//! It knows nothing of calls: kernels say which slots to send, and which to receive into. On a
//! direct link it only posts those and polls. It makes no CUDA call, since those can block behind
//! a kernel that waits for it.

mod doorbells;
mod endpoints;
mod exit;
mod queue;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use ccl_core::{Result, Router};
use ccl_socket::system_error;
pub use doorbells::{Doorbells, UNANNOUNCED_QUEUES};
use endpoints::Endpoints;
pub use exit::PendingSends;
use nix::sys::eventfd::{EfdFlags, EventFd};
pub use queue::Queue;
use worker::Worker;

use crate::kernel::Status;

/// One rank's proxy thread, which ends when this is dropped and its sends have completed.
pub struct Proxy {
    pending: Arc<PendingSends>,
    shared: Arc<Shared>,
    /// It returns the router, so that a failure closes no link before peers know its cause.
    thread: Option<JoinHandle<Router>>,
}

/// How the proxy's threads run.
#[derive(Clone)]
pub struct Threads {
    /// Each calls this first.
    pub init: Arc<dyn Fn() + Send + Sync>,
    /// Whether they may spin without taking time from the application.
    pub have_own_cores: bool,
}

struct Shared {
    /// New queues, each with the channel of its link.
    requests: Mutex<Vec<(Queue, u8)>>,
    /// The queues whose direct links are not ready.
    opening: AtomicUsize,
    is_notified: AtomicBool,
    is_asleep: AtomicBool,
    must_stop: AtomicBool,
    wakeup: EventFd,
}

impl Proxy {
    /// Starts the thread. It stops using the transports once the communicator has failed.
    pub fn start(
        router: Router,
        status: Arc<Status>,
        doorbells: Doorbells,
        pending: Arc<PendingSends>,
        threads: Threads,
    ) -> Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let shared = Arc::new(Shared {
            requests: Mutex::default(),
            opening: AtomicUsize::new(0),
            is_notified: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            must_stop: AtomicBool::new(false),
            wakeup: wakeup.map_err(|cause| system_error("make an event descriptor", cause))?,
        });
        let worker = Worker {
            router,
            status,
            shared: Arc::clone(&shared),
            endpoints: Endpoints::new(doorbells, Arc::clone(&pending)),
            opening: Vec::new(),
            has_own_core: threads.have_own_cores,
        };
        let thread = thread::Builder::new().name("ccl-proxy".into()).spawn(move || {
            (threads.init)();
            worker.run()
        });
        Ok(Self {
            pending,
            shared,
            thread: Some(thread.map_err(|cause| system_error("start a proxy thread", cause))?),
        })
    }

    /// Connects `queue` to link number `channel` with its peer. It does not wait for the link.
    pub fn open(&self, queue: Queue, channel: u8) {
        self.shared.opening.fetch_add(queue.is_direct().into(), Ordering::SeqCst);
        self.shared.requests.lock().unwrap_or_else(PoisonError::into_inner).push((queue, channel));
        self.wake();
    }

    /// Whether a transport may still make CUDA calls for a new link.
    pub fn is_opening(&self) -> bool {
        self.shared.opening.load(Ordering::SeqCst) > 0
    }

    /// Says that a kernel is about to need the proxy. Without this, as when a graph is replayed,
    /// it finds the work after a short sleep.
    pub fn wake(&self) {
        let Shared { is_notified, is_asleep, wakeup, .. } = &*self.shared;
        is_notified.store(true, Ordering::SeqCst);
        if is_asleep.swap(false, Ordering::SeqCst) {
            // This fails only if the eventfd is already signalled.
            let _ = wakeup.write(1);
        }
    }

    /// Waits until the communicator's direct sends have completed.
    pub fn await_sends(&self) {
        self.pending.wait();
    }

    /// Ends the thread. The links stay open until the result is dropped.
    pub fn stop(mut self) -> Option<Router> {
        self.join()
    }

    fn join(&mut self) -> Option<Router> {
        self.await_sends();
        self.shared.must_stop.store(true, Ordering::SeqCst);
        self.wake();
        self.thread.take()?.join().ok()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.join();
    }
}
