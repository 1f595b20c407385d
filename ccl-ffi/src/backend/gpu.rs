//! Communicators and allocations on a GPU.

use std::ffi::c_int;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ccl::Builder;
use ccl::gpu::{self, GpuBuffer, GpuCommunicator};

use super::{Backend, Calls, Resource, no_gpu};
use crate::status::{Failure, Result};

/// Well within the second that an abort may take.
const IDLE_CHECK_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Device(gpu::Device);

impl Device {
    pub fn current() -> Result<Self> {
        let context = gpu::Device::current_context().map_err(no_gpu)?;
        match (gpu::Device::current(), context) {
            // SAFETY: as with NCCL, a context of the caller's own outlives what is made in it.
            (Err(_), Some(own)) => Ok(Self(unsafe { gpu::Device::from_context(own) }?)),
            (primary, _) => primary.map(Self).map_err(no_gpu),
        }
    }

    pub fn numbered(ordinal: usize) -> Result<Self> {
        let count = gpu::device_count().map_err(no_gpu)?;
        if ordinal >= count {
            let problem = format_args!("there is no GPU {ordinal}");
            return Err(Failure::argument(problem, format_args!("pass a number below {count}")));
        }
        Ok(Self(gpu::Device::new(ordinal)?))
    }

    pub fn ordinal(&self) -> c_int {
        self.0.ordinal() as c_int
    }

    pub fn build(&self, builder: Builder) -> ccl::Result<Box<dyn Backend>> {
        let comm = builder.build_gpu(&self.0)?;
        // NCCL's clients take a finished stream for success.
        comm.hold_streams_on_failure();
        Ok(Box::new(comm))
    }

    pub fn allocate(&self, len: usize) -> Result<(*mut u8, Resource)> {
        let buffer = GpuBuffer::<u8>::zeroed(&self.0, len)?;
        Ok((buffer.as_ptr(), Box::new(buffer)))
    }
}

impl Backend for GpuCommunicator {
    super::forward_shared_methods!();

    fn statistics(&self) -> ccl::Result<ccl::Statistics> {
        self.statistics()
    }

    fn ordinal(&self) -> Option<c_int> {
        Some(self.device().ordinal() as c_int)
    }

    fn prepare(&self, calls: Calls) -> Result<()> {
        check_capture(self, calls)?;
        Ok(self.prepare_raw(calls.entries)?)
    }

    fn run(&self, calls: Calls) -> Result<()> {
        let Some((&first, others)) = calls.streams.split_first() else { return Ok(()) };
        check_capture(self, calls)?;
        // SAFETY: C vouches for the buffers, scalars and streams of `Calls`.
        unsafe {
            others.iter().try_for_each(|&other| self.order_streams(other, first))?;
            calls.launch_event.map_or(Ok(()), |event| self.record_next_launch(event, first))?;
            self.enqueue_raw_with_scalars(calls.entries, calls.scalars, first)?;
            others.iter().try_for_each(|&other| self.order_streams(first, other))?;
        }
        Ok(())
    }

    /// `is_idle` makes CUDA calls, which can block behind a thread that waits for a stuck kernel.
    /// `abort` makes none, so a second thread calls it unless `is_idle` returns true in time.
    fn abort_if_busy(&self) {
        let (answer, inbox) = mpsc::channel();
        let abort_unless_idle = move || {
            if inbox.recv_timeout(IDLE_CHECK_TIMEOUT) != Ok(true) {
                self.abort();
            }
        };
        thread::scope(|scope| {
            match thread::Builder::new().spawn_scoped(scope, abort_unless_idle) {
                Ok(_) => _ = answer.send(self.is_idle().unwrap_or(false)),
                Err(_) => self.abort(),
            }
        });
    }

    fn drain(&self) -> ccl::Result<()> {
        self.synchronize()
    }

    fn register(&self, start: *mut u8, len: usize) -> ccl::Result<Resource> {
        // SAFETY: C keeps a registered buffer until it deregisters it or frees the communicator.
        Ok(Box::new(unsafe { self.register(start, len) }?))
    }
}

/// Joining a captured stream to another would draw that one into the graph.
#[inline]
fn check_capture(comm: &GpuCommunicator, calls: Calls) -> Result<()> {
    // SAFETY: C vouches for the streams of `Calls`.
    let is_capturing = |stream| unsafe { comm.is_capturing(stream) };
    for pair in calls.streams.windows(2) {
        if is_capturing(pair[0])? != is_capturing(pair[1])? {
            let problem = "only some of the group's streams are being captured";
            return Err(Failure::usage(problem, "capture all of them or none"));
        }
    }
    Ok(())
}
