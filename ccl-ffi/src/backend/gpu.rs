//! Communicators and allocations on a GPU.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use ccl::Builder;
use ccl::gpu::{self, GpuBuffer, GpuCommunicator};
use ccl::raw::OneSidedCall;

use super::gpu_window::GpuWindow;
use super::{Backend, Calls, DeviceAddresses, Resource, Stream, Window, no_gpu};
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
        check_capture(self, calls.streams)?;
        Ok(self.prepare_raw_by(calls.entries, calls.zero_ctas)?)
    }

    fn run(&self, calls: Calls) -> Result<()> {
        // SAFETY: C vouches for the buffers, scalars, event and streams of `Calls`.
        on_streams(self, calls.streams, |stream| unsafe {
            calls.launch_event.map_or(Ok(()), |event| self.record_next_launch(event, stream))?;
            self.enqueue_raw_by(calls.entries, calls.scalars, stream, calls.zero_ctas)
        })
    }

    fn prepare_one_sided(&self, calls: &[OneSidedCall], streams: &[Stream]) -> Result<()> {
        check_capture(self, streams)?;
        Ok(self.prepare_one_sided(calls)?)
    }

    fn one_sided(&self, calls: &[OneSidedCall], streams: &[Stream]) -> Result<()> {
        // SAFETY: C vouches for the sources and the streams.
        on_streams(self, streams, |stream| unsafe { self.enqueue_one_sided_raw(calls, stream) })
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
        self.release_device_api();
    }

    fn drain(&self) -> ccl::Result<()> {
        self.synchronize()
    }

    fn register(&self, start: *mut u8, len: usize) -> ccl::Result<Resource> {
        // SAFETY: C keeps a registered buffer until it deregisters it or frees the communicator.
        Ok(Box::new(unsafe { self.register(start, len) }?))
    }

    fn register_window(&self, start: *mut u8, len: usize, flags: c_int) -> Result<Box<dyn Window>> {
        // SAFETY: C keeps a window's memory until it deregisters it or frees the communicator.
        let raw = unsafe { self.register_window_with_flags(start, len, flags.cast_unsigned()) }?;
        Ok(Box::new(GpuWindow { raw, _memory: None }))
    }

    fn nvml_index(&self) -> Option<c_int> {
        self.nvml_index().map(|index| index as c_int)
    }

    fn lsa_team(&self) -> Range<usize> {
        self.lsa_team()
    }

    fn device_resources(&self, len: usize) -> Result<Arc<dyn Window>> {
        let memory = GpuBuffer::<u8>::zeroed(self.device(), len)?;
        self.expect_device_api();
        // SAFETY: the registration keeps a `GpuBuffer`'s memory for as long as anything may use it.
        let raw = unsafe { self.register_window_raw(memory.as_ptr(), len) }?;
        Ok(Arc::new(GpuWindow { raw, _memory: Some(memory) }))
    }

    fn open_device_api(&self, resources: &dyn Window) -> Result<DeviceAddresses> {
        let gpu::DeviceApi { resources, window_table, abort_flag } =
            self.open_device_api(resources.number())?;
        let (resource_base, resource_stride) = (resources.base, resources.stride);
        Ok(DeviceAddresses { window_table, resource_base, resource_stride, abort_flag })
    }

    fn device_bytes(&self) -> [usize; 2] {
        let usage = self.memory_usage();
        [usage.suspendable, usage.persistent]
    }

    fn set_suspended(&self, is_suspended: bool) -> ccl::Result<()> {
        if is_suspended { self.suspend() } else { self.resume() }
    }
}

/// Has `launch` put work on one of `streams`, which then counts as being on all of them.
#[inline]
fn on_streams(
    comm: &GpuCommunicator,
    streams: &[Stream],
    launch: impl FnOnce(Stream) -> ccl::Result<()>,
) -> Result<()> {
    let Some((&first, others)) = streams.split_first() else { return Ok(()) };
    check_capture(comm, streams)?;
    // SAFETY: C vouches for its streams.
    let order = |first, then| unsafe { comm.order_streams(first, then) };
    others.iter().try_for_each(|&other| order(other, first))?;
    launch(first)?;
    Ok(others.iter().try_for_each(|&other| order(first, other))?)
}

/// Joining a captured stream to another would draw that one into the graph.
#[inline]
fn check_capture(comm: &GpuCommunicator, streams: &[Stream]) -> Result<()> {
    // SAFETY: C vouches for its streams.
    let is_capturing = |stream| unsafe { comm.is_capturing(stream) };
    for pair in streams.windows(2) {
        if is_capturing(pair[0])? != is_capturing(pair[1])? {
            let problem = "only some of the group's streams are being captured";
            return Err(Failure::usage(problem, "capture all of them or none"));
        }
    }
    Ok(())
}
