//! Streams and events.

use std::ffi::c_void;
use std::ptr;

use ccl_core::Result;

use crate::driver::bindings::{Handle, NOT_READY, cuda};
use crate::driver::{Device, enqueue_copy};

/// A `CUstream` or `cudaStream_t`. Null is the legacy default stream.
pub type RawStream = *mut c_void;

/// A CUDA stream of any library.
///
/// # Safety
///
/// The handle is that of a stream for as long as the value is borrowed.
pub unsafe trait AsStream {
    /// The stream's handle.
    fn as_raw(&self) -> RawStream;
}

/// A non-blocking stream: it does not synchronise with the default stream.
#[derive(Debug)]
pub struct Stream {
    raw: usize,
    device: Device,
}

// SAFETY: the stream owns its handle.
unsafe impl AsStream for Stream {
    fn as_raw(&self) -> RawStream {
        self.raw as RawStream
    }
}

impl Stream {
    /// A new stream on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let _entered = device.enter_relaxed()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver only stores the handle.
        unsafe { (cuda().cuStreamCreate)(&mut raw, NON_BLOCKING) }.or("make a stream")?;
        Ok(Self { raw: raw as usize, device: device.clone() })
    }

    /// Waits for all work on the stream. A call that fails ends too, so ask its communicator.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        // SAFETY: the handle is ours.
        unsafe { (cuda().cuStreamSynchronize)(self.as_raw()) }.or("wait for the stream")
    }

    /// Fails if a kernel has crashed anywhere in the context.
    pub(crate) fn check(&self) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        // SAFETY: the handle is ours.
        match unsafe { (cuda().cuStreamQuery)(self.as_raw()) } {
            NOT_READY => Ok(()),
            code => code.or("run on the GPU"),
        }
    }

    /// Copies between any two kinds of memory, and waits for that.
    ///
    /// # Safety
    ///
    /// Both ranges are valid, and nothing else uses the target.
    pub(crate) unsafe fn copy(&self, target: u64, source: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let _entered = self.device.enter_relaxed()?;
        // SAFETY: passed on from the caller.
        unsafe { enqueue_copy(target, source, bytes, self.as_raw())? };
        self.synchronize()
    }

    /// Zeroes device memory, and waits for that.
    ///
    /// # Safety
    ///
    /// The range is valid, and nothing else uses it.
    pub(crate) unsafe fn clear(&self, target: u64, bytes: usize) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        // SAFETY: passed on from the caller.
        unsafe { (cuda().cuMemsetD8Async)(target, 0, bytes, self.as_raw()) }.or("clear memory")?;
        self.synchronize()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        // SAFETY: the handle is ours. The driver lets its work finish.
        unsafe { (cuda().cuStreamDestroy)(self.as_raw()) };
    }
}

/// Copies between any two kinds of memory on `stream`, and waits for that. It is no method, since
/// [`Stream`] is part of ccl's API.
///
/// # Safety
///
/// Both ranges are valid, and nothing else uses the target.
pub unsafe fn copy(stream: &Stream, target: u64, source: u64, bytes: usize) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { stream.copy(target, source, bytes) }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    raw: usize,
    device: Device,
}

impl Event {
    /// An event that counts as reached until it is recorded.
    pub fn new(device: &Device) -> Result<Self> {
        const NO_TIMING: u32 = 2;
        let _entered = device.enter_relaxed()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver only stores the handle.
        unsafe { (cuda().cuEventCreate)(&mut raw, NO_TIMING) }.or("make an event")?;
        Ok(Self { raw: raw as usize, device: device.clone() })
    }

    /// Moves the event to the present end of `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream.
    pub unsafe fn record(&self, stream: RawStream) -> Result<()> {
        let _entered = self.device.enter()?;
        // SAFETY: passed on from the caller.
        unsafe { (cuda().cuEventRecord)(self.handle(), stream) }.or("record an event")
    }

    /// Makes later work on `stream` wait for the event.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream.
    pub unsafe fn precede(&self, stream: RawStream) -> Result<()> {
        let _entered = self.device.enter()?;
        // SAFETY: passed on from the caller.
        unsafe { (cuda().cuStreamWaitEvent)(stream, self.handle(), 0) }.or("order two streams")
    }

    /// Whether all work before the event has ended.
    pub fn is_reached(&self) -> Result<bool> {
        let _entered = self.device.enter_relaxed()?;
        // SAFETY: the handle is ours.
        match unsafe { (cuda().cuEventQuery)(self.handle()) } {
            NOT_READY => Ok(false),
            code => code.or("run on the GPU").map(|()| true),
        }
    }

    pub(crate) fn handle(&self) -> Handle {
        self.raw as Handle
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        // SAFETY: the handle is ours. The driver keeps an event that is still pending.
        unsafe { (cuda().cuEventDestroy)(self.handle()) };
    }
}
