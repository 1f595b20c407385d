//! The thread that carries messages between kernels' queues and any transport.
//!
//! It knows nothing of calls, and makes no CUDA call, since those can block behind a kernel that
//! waits for it. Kernels fill and drain some slots of a queue while it works on the others.

mod lane;
mod queue;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use ccl_core::{Error, ErrorKind, Result, Router};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Status;
pub use queue::Queue;
use worker::Worker;

/// One rank's proxy thread, which ends when this is dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    /// It hands the router back, so that a failure closes no link before peers know its cause.
    thread: Option<JoinHandle<Router>>,
}

struct Opening {
    peer: usize,
    channel: u8,
    queues: [Queue; 2],
}

struct Shared {
    openings: Mutex<Vec<Opening>>,
    is_called: AtomicBool,
    is_asleep: AtomicBool,
    must_stop: AtomicBool,
    bell: EventFd,
}

impl Proxy {
    /// Starts the thread. It stops using the transports once the communicator has failed.
    pub fn start(router: Router, status: Arc<Status>) -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let shared = Arc::new(Shared {
            openings: Mutex::default(),
            is_called: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            must_stop: AtomicBool::new(false),
            bell: bell.map_err(refused)?,
        });
        let worker = Worker::new(router, status, Arc::clone(&shared));
        let thread = thread::Builder::new().name("ccl-proxy".into()).spawn(|| worker.run());
        Ok(Self { shared, thread: Some(thread.map_err(refused)?) })
    }

    /// Joins an outgoing and an incoming queue to link number `channel` with `peer`, without waiting for the link.
    pub fn open(&self, peer: usize, channel: u8, queues: [Queue; 2]) {
        let opening = Opening { peer, channel, queues };
        self.shared.openings.lock().unwrap_or_else(PoisonError::into_inner).push(opening);
        self.wake();
    }

    /// Says that a kernel is about to need the proxy. Without this, as when a graph is replayed,
    /// it finds the work after a short nap.
    pub fn wake(&self) {
        let Shared { is_called, is_asleep, bell, .. } = &*self.shared;
        is_called.store(true, Ordering::SeqCst);
        if is_asleep.swap(false, Ordering::SeqCst) {
            // This fails only if the bell has already been rung.
            let _ = bell.write(1);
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

fn refused(error: impl std::fmt::Display) -> Error {
    let problem = format_args!("cannot start the thread that serves the network: {error}");
    Error::new(ErrorKind::System, problem, "raise the limits on threads and open files")
}
