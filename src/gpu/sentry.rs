//! The thread that passes on a kernel's fault, and frees a communicator once nothing uses it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Result};
use ccl_cuda::Executor;

use super::Shared;

/// A kernel cannot wake a thread, so the thread looks this often.
const ROUND: Duration = Duration::from_millis(20);
/// How long a drop waits for the frees, each of which may wait for anyone's kernels.
const PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Sentry {
    orders: Option<Sender<Arc<Shared>>>,
    /// Closes when the thread has finished.
    finished: std::sync::Mutex<Receiver<()>>,
    /// Whether the thread can be expected to finish as soon as this is dropped.
    is_prompt: bool,
    process: u32,
}

impl Sentry {
    pub fn start() -> Result<Self> {
        let ((orders, inbox), (finishing, finished)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            if let Ok(shared) = inbox.recv() {
                watch(shared, &inbox);
            }
            drop::<Sender<()>>(finishing);
        };
        thread::Builder::new().name("ccl-sentry".into()).spawn(run).map_err(|cause| {
            let problem = format_args!("cannot start a thread: {cause}");
            Error::new(ErrorKind::System, problem, "raise `ulimit -u`")
        })?;
        Ok(Self {
            orders: Some(orders),
            finished: finished.into(),
            is_prompt: false,
            process: std::process::id(),
        })
    }

    pub fn guard(&self, shared: Arc<Shared>) {
        self.orders.as_ref().map(|orders| orders.send(shared));
    }

    /// Prepares for the drop. A forked child has neither the thread nor the GPU, and does nothing.
    pub fn dismiss(&mut self, executor: &Executor) {
        if self.process == std::process::id() {
            executor.status().set_holding(false);
            self.is_prompt = executor.is_unused();
        }
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        self.orders = None;
        if let (true, Ok(finished)) = (self.is_prompt, self.finished.get_mut()) {
            let _ = finished.recv_timeout(PATIENCE);
        }
    }
}

fn watch(shared: Arc<Shared>, inbox: &Receiver<Arc<Shared>>) {
    let report = || {
        if shared.job.health().check().is_ok() {
            let _ = shared.report_fault();
        }
    };
    // Until the drop it makes no CUDA call, since that could block behind a kernel that waits.
    while let Err(RecvTimeoutError::Timeout) = inbox.recv_timeout(ROUND) {
        report();
    }
    while !shared.executor.is_unused() {
        thread::sleep(ROUND);
        report();
    }
    report();
}
