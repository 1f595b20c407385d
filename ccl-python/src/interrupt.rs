//! Waits that release the GIL and end on Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ccl::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::error::{Failure, Result};

/// How often a wait lets Python run its signal handlers.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// Runs them from a thread that has released the GIL.
pub fn check_signals() -> PyResult<()> {
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
}

/// Runs `work` on a thread of its own. If a signal handler raises, `cancel` must make it return.
pub fn run<T: Send>(
    py: Python<'_>,
    cancel: impl FnOnce() + Send,
    work: impl FnOnce() -> ccl::Result<T> + Send,
) -> Result<T> {
    py.detach(|| {
        thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let worker =
                thread::Builder::new().name("ccl-set-up".into()).spawn_scoped(scope, || {
                    let _running = running;
                    work()
                });
            let worker = worker.map_err(|cause| {
                let problem = format_args!("cannot start a thread: {cause}");
                Error::new(ErrorKind::System, problem, "raise `ulimit -u`")
            })?;
            while ended.recv_timeout(SIGNAL_PERIOD) == Err(RecvTimeoutError::Timeout) {
                if let Err(raised) = check_signals() {
                    cancel();
                    return Err(raised.into());
                }
            }
            Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    })
}

/// Calls `wait_for` with short limits until it returns true. Returns false after `timeout`.
pub fn wait(
    py: Python<'_>,
    timeout: Option<Duration>,
    wait_for: impl Fn(Duration) -> ccl::Result<bool> + Sync,
) -> Result<bool> {
    let start = Instant::now();
    loop {
        let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        let is_done = py.detach(|| wait_for(left.min(SIGNAL_PERIOD)))?;
        if is_done || left <= SIGNAL_PERIOD {
            return Ok(is_done);
        }
        py.check_signals()?;
    }
}

pub fn duration(seconds: Option<f64>) -> Result<Option<Duration>> {
    let convert = |seconds: f64| {
        Duration::try_from_secs_f64(seconds).map_err(|_| {
            let remedy = "pass a number of seconds from 0 on, or None";
            Failure::invalid(format_args!("{seconds} is not a timeout"), remedy)
        })
    };
    seconds.filter(|seconds| *seconds != f64::INFINITY).map(convert).transpose()
}
