//! A communicator over GPU memory, with the ranks of a host communicator.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use ccl::gpu::{AsStream, Device, Pending, RawStream, Stream};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::array::Memory;
use crate::call::{Caller, Owners};
use crate::error::Result;
use crate::work::{InFlight, Work};
use crate::{interrupt, lock};

#[pyclass(frozen, module = "ccl._native")]
pub struct GpuCommunicator {
    comm: ccl::gpu::GpuCommunicator,
    /// For the calls that are not on a stream of the program's.
    stream: Stream,
}

impl GpuCommunicator {
    /// All ranks of `host` call this. With `failure_is_fatal`, a failed call never lets its
    /// stream go on, and ends the process.
    pub fn beside(
        py: Python<'_>,
        host: Arc<ccl::Communicator>,
        ordinal: usize,
        failure_is_fatal: bool,
    ) -> Result<Self> {
        let exchange = host.clone();
        let builder = ccl::Builder::new()
            .settings(host.settings().clone())
            .configure(|settings| settings.exit_on_failure |= failure_is_fatal)
            .exchange(host.rank(), host.size(), move |mine| exchange.all_gather_vec(mine));
        let canceller = builder.canceller();
        let cancel = || {
            canceller.cancel();
            host.abort();
        };
        interrupt::run(py, cancel, || {
            // The other ranks would wait for this one.
            let device = Device::new(ordinal).inspect_err(|_| host.abort())?;
            let comm = builder.build_gpu(&device)?;
            if failure_is_fatal {
                comm.hold_streams_on_failure();
            }
            Ok(Self { comm, stream: Stream::new(&device)? })
        })
    }

    fn caller(&self, stream: usize) -> Caller {
        let memory = Memory::Gpu { ordinal: self.ordinal(), stream };
        Caller { rank: self.comm.rank(), size: self.comm.size(), memory }
    }
}

#[pymethods]
impl GpuCommunicator {
    #[getter]
    fn ordinal(&self) -> usize {
        self.comm.device().ordinal()
    }

    fn start(&self, py: Python<'_>, calls: &Bound<'_, PyList>) -> Result<Work> {
        let (calls, owners) = self.caller(self.stream.as_raw() as usize).resolve(calls)?;
        py.detach(|| {
            // SAFETY: the owners keep the buffers in place, and it is for the program to leave
            // them alone.
            let pending = unsafe { self.comm.start_raw(calls.as_slice(), owners, &self.stream) };
            Work::new(OnStream(Mutex::new(Ok(Some(pending.map_err(ccl::Error::from)?)))))
        })
    }

    /// The caller vouches for `stream`, and keeps the arrays in place until the calls have ended.
    fn enqueue(&self, py: Python<'_>, calls: &Bound<'_, PyList>, stream: usize) -> Result<()> {
        let (calls, _owners) = self.caller(stream).resolve(calls)?;
        // SAFETY: passed on from the caller.
        Ok(py.detach(|| unsafe { self.comm.enqueue_raw(calls.as_slice(), stream as RawStream) })?)
    }

    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        let is_idle = || self.comm.check().and_then(|()| self.comm.is_idle());
        interrupt::wait(py, None, |limit| poll_for(limit, is_idle))?;
        self.check()
    }

    fn check(&self) -> Result<()> {
        Ok(self.comm.check()?)
    }

    fn abort(&self) {
        self.comm.abort();
    }
}

/// The call, and then its outcome.
struct OnStream(Mutex<ccl::Result<Option<Pending<Owners>>>>);

impl OnStream {
    fn advance(
        &self,
        poll: impl FnOnce(&mut Pending<Owners>) -> Poll<ccl::Result<Owners>>,
    ) -> ccl::Result<bool> {
        let mut state = lock(&self.0);
        if let Ok(Some(pending)) = &mut *state
            && let Poll::Ready(outcome) = poll(pending)
        {
            *state = outcome.map(|_| None);
        }
        state.as_ref().map(Option::is_none).map_err(Clone::clone)
    }
}

impl InFlight for OnStream {
    fn wait_for(&self, limit: Duration) -> ccl::Result<bool> {
        // Polling an unfinished call would replace its waker.
        let take = |pending: &mut Pending<Owners>| match pending.is_done() {
            true => Pin::new(pending).poll(&mut Context::from_waker(Waker::noop())),
            false => Poll::Pending,
        };
        poll_for(limit, || self.advance(take))
    }

    fn has_ended_or_wake(&self, waker: &Waker) -> bool {
        self.advance(|pending| Pin::new(pending).poll(&mut Context::from_waker(waker))) != Ok(false)
    }
}

/// Pauses for a small part of the time so far, so that it is neither late nor busy for long.
fn poll_for(limit: Duration, is_done: impl Fn() -> ccl::Result<bool>) -> ccl::Result<bool> {
    let start = Instant::now();
    while !is_done()? {
        match start.elapsed() {
            waited if waited >= limit => return Ok(false),
            waited if waited < Duration::from_millis(2) => thread::yield_now(),
            waited => thread::sleep(waited / 50),
        }
    }
    Ok(true)
}
