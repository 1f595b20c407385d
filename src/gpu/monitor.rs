//! The thread that passes on a kernel's fault, and frees a communicator once nothing uses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use ccl_core::Result;
use ccl_cuda::Executor;
use ccl_socket::system_error;

use super::Shared;
use super::crowding::Crowding;
use super::replays::ReplayWatch;
use super::statistics::StatisticsReader;

/// A kernel cannot wake a thread, so the thread polls this often.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a drop waits for the frees, each of which may wait for anyone's kernels.
const DROP_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct FaultMonitor {
    sender: Option<Sender<Arc<Shared>>>,
    /// Closes when the thread has finished.
    finished: std::sync::Mutex<Receiver<()>>,
    /// Whether the thread can be expected to finish as soon as this is dropped.
    will_exit_soon: bool,
    process: u32,
}

impl FaultMonitor {
    pub fn start() -> Result<Self> {
        let ((sender, inbox), (finishing, finished)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            if let Ok(shared) = inbox.recv() {
                monitor(shared, &inbox);
            }
            drop::<Sender<()>>(finishing);
        };
        thread::Builder::new()
            .name("ccl-monitor".into())
            .spawn(run)
            .map_err(|cause| system_error("start a thread", cause))?;
        Ok(Self {
            sender: Some(sender),
            finished: finished.into(),
            will_exit_soon: false,
            process: std::process::id(),
        })
    }

    pub fn watch(&self, shared: Arc<Shared>) {
        self.sender.as_ref().map(|sender| sender.send(shared));
    }

    /// Prepares for the drop. A forked child has neither the thread nor the GPU, and does nothing.
    pub fn prepare_drop(&mut self, executor: &Executor) {
        if self.process == std::process::id() {
            executor.status().set_holding(false);
            self.will_exit_soon = executor.is_unused();
        }
    }
}

impl Drop for FaultMonitor {
    fn drop(&mut self) {
        self.sender = None;
        if let (true, Ok(finished)) = (self.will_exit_soon, self.finished.get_mut()) {
            let _ = finished.recv_timeout(DROP_TIMEOUT);
        }
    }
}

fn monitor(shared: Arc<Shared>, inbox: &Receiver<Arc<Shared>>) {
    let (mut crowding, mut replays) = (Crowding::new(), ReplayWatch::new());
    let mut report = || {
        if shared.job.health().check().is_ok() {
            shared.executor.status().poll_copies();
            crowding.watch(shared.executor.residency(), &shared.job);
            replays.watch(shared.executor.status(), shared.job.journal());
            let _ = shared.report_fault();
        }
    };
    let is_closed = AtomicBool::new(false);
    thread::scope(|scope| {
        let mut reader = StatisticsReader::default();
        // Until the drop it makes no CUDA call, since that could block behind a kernel that waits.
        while let Err(RecvTimeoutError::Timeout) = inbox.recv_timeout(POLL_INTERVAL) {
            report();
            reader.start_if_wanted(scope, &shared, &is_closed);
        }
        is_closed.store(true, Ordering::Relaxed);
        while !shared.executor.is_unused() {
            thread::sleep(POLL_INTERVAL);
            report();
        }
        report();
    });
}
