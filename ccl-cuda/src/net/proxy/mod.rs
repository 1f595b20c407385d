//! The thread that carries messages between kernels' queues and any transport.
//!
//! It knows nothing of calls, and makes no CUDA call, since those can block behind a kernel that
//! waits for it. Kernels fill and drain some slots of a queue while it works on the others.

mod connection;
mod queue;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use ccl_core::{Result, Router};
use ccl_socket::system_error;
use nix::sys::eventfd::{EfdFlags, EventFd};
pub use queue::Queue;
use worker::Worker;

use crate::kernel::Status;

/// One rank's proxy thread, which ends when this is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    /// It returns the router, so that a failure closes no link before peers know its cause.
    thread: Option<JoinHandle<Router>>,
}

struct OpenRequest {
    peer: usize,
    channel: u8,
    queues: [Queue; 2],
}

struct Shared {
    requests: Mutex<Vec<OpenRequest>>,
    is_notified: AtomicBool,
    is_asleep: AtomicBool,
    must_stop: AtomicBool,
    wakeup: EventFd,
}

impl Proxy {
    /// Starts the thread. It stops using the transports once the communicator has failed.
    pub fn start(router: Router, status: Arc<Status>) -> Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let shared = Arc::new(Shared {
            requests: Mutex::default(),
            is_notified: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            must_stop: AtomicBool::new(false),
            wakeup: wakeup.map_err(|cause| system_error("make an event descriptor", cause))?,
        });
        let worker = Worker::new(router, status, Arc::clone(&shared));
        let thread = thread::Builder::new().name("ccl-proxy".into()).spawn(|| worker.run());
        Ok(Self {
            shared,
            thread: Some(thread.map_err(|cause| system_error("start a proxy thread", cause))?),
        })
    }

    /// Connects an outgoing and an incoming queue to link number `channel` with `peer`. It does not
    /// wait for the link.
    pub fn open(&self, peer: usize, channel: u8, queues: [Queue; 2]) {
        let request = OpenRequest { peer, channel, queues };
        self.shared.requests.lock().unwrap_or_else(PoisonError::into_inner).push(request);
        self.wake();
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
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.must_stop.store(true, Ordering::SeqCst);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}
