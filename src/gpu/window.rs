//! Windows in GPU memory.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use ccl_core::{Element, Error, Result};
use ccl_cuda::{GpuBuffer, Relay, Stream};

use super::{GpuCommunicator, Shared};
use crate::sys::lock;

/// A window on memory of the caller's, which is deregistered when dropped. See
/// [`GpuCommunicator::register_window_raw`].
pub struct RawWindow {
    /// A window does not keep its rank in the job.
    shared: Weak<Shared>,
    /// It still lands puts while the communicator is being dropped.
    relay: Weak<Relay>,
    process: u32,
    number: u32,
    start: u64,
    record: u64,
}

/// GPU memory that other ranks may put into, until it is dropped. See [`GpuCommunicator::window`].
///
/// A put may land at any time, so the elements are only copied in and out.
#[doc(alias = "ncclWindow_t")]
pub struct Window<T> {
    raw: RawWindow,
    buffer: GpuBuffer<T>,
    stream: Stream,
}

impl GpuCommunicator {
    /// Makes this rank's part of a window, with `len` zeroed elements. It waits for no peer.
    ///
    /// The nth window that each rank makes on a communicator is the same window. Its length may
    /// differ between ranks.
    #[doc(alias = "ncclCommWindowRegister")]
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<T>> {
        let name = |error: Error| error.in_call("window").on_rank(self.rank());
        let buffer = GpuBuffer::<T>::zeroed(self.device(), len).map_err(name)?;
        let stream = Stream::new(self.device()).map_err(name)?;
        // SAFETY: the registration keeps a `GpuBuffer`'s memory for as long as anything may use it.
        let raw =
            unsafe { self.register_window_raw(buffer.as_ptr().cast(), len * size_of::<T>())? };
        Ok(Window { raw, buffer, stream })
    }

    /// Like [`window`](Self::window), on the `len` bytes at `start`. It also does what
    /// [`register`](Self::register) does. Ranks on this host can put only into device memory that
    /// CUDA lets processes share.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until the window is dropped, and peers may write it at any time
    /// until they drop theirs. Memory from `cudaMalloc` that a peer has put into must last as long.
    pub unsafe fn register_window_raw(&self, start: *mut u8, len: usize) -> Result<RawWindow> {
        // SAFETY: passed on from the caller.
        unsafe { self.register_window_with_flags(start, len, 0) }
    }

    /// The same with NCCL's flags.
    ///
    /// # Safety
    ///
    /// As for [`register_window_raw`](Self::register_window_raw).
    #[doc(hidden)]
    pub unsafe fn register_window_with_flags(
        &self,
        start: *mut u8,
        len: usize,
        flags: u32,
    ) -> Result<RawWindow> {
        let Shared { executor, relay, registering, .. } = &*self.shared;
        let (start, _in_order) = (start as u64, lock(registering));
        let registered = executor.register_window(start, len, flags);
        let (number, record) =
            registered.map_err(|it| it.in_call("window").on_rank(self.rank()))?;
        relay.iter().for_each(|relay| relay.driver.windows().declare(number, len));
        let (shared, process) = (Arc::downgrade(&self.shared), self.shared.process);
        let relay = executor.relay().map(Arc::downgrade).unwrap_or_default();
        Ok(RawWindow { shared, relay, process, number, start, record })
    }
}

impl RawWindow {
    /// Its number in [`OneSidedCall::Put`](crate::raw::OneSidedCall::Put).
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The device address of its memory.
    #[doc(alias = "ncclWinGetUserPtr")]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start as *mut u8
    }

    /// Where this rank's kernels find the part of `peer`, once that has registered it. It is `None`
    /// if they cannot reach that rank's memory. The addresses last as long as this window.
    #[doc(alias = "ncclGetPeerDevicePointer")]
    pub fn peer_memory(&self, peer: usize) -> Result<Option<Range<*mut u8>>> {
        self.with(|shared| {
            if peer >= shared.job.size() {
                let remedy = format_args!("name a peer below {}", shared.job.size());
                return Err(Error::invalid(format_args!("there is no rank {peer}"), remedy));
            }
            let range = shared.executor.window_on(self.number, peer)?;
            Ok(range.map(|it| it.start as *mut u8..it.end as *mut u8))
        })
    }

    /// The device address of what NCCL's device API knows of it.
    #[doc(hidden)]
    pub fn record(&self) -> u64 {
        self.record
    }

    /// Maps the peers' parts for kernels that use NCCL's device API.
    #[doc(hidden)]
    pub fn map_for_kernels(&self) -> Result<()> {
        self.with(|shared| shared.executor.map_window(self.number))
    }

    fn with<T>(&self, work: impl FnOnce(&Shared) -> Result<T>) -> Result<T> {
        let shared = self.shared.upgrade();
        let shared =
            shared.ok_or_else(|| Error::invalid("the window's communicator is gone", "drop it"))?;
        work(&shared).map_err(|error| shared.refuse_or_fail(error.in_call("window")))
    }
}

impl Drop for RawWindow {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        if let Some(shared) = self.shared.upgrade() {
            shared.relay.iter().for_each(|relay| relay.driver.windows().withdraw(self.number));
            shared.executor.deregister_window(self.number);
        } else if let Some(relay) = self.relay.upgrade() {
            relay.remove_window(self.number);
        }
    }
}

impl<T: Element> Window<T> {
    /// The number of elements on this rank.
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether this rank has no elements.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Fills `output` with this rank's elements from `offset` on. It does not wait for work on any
    /// stream.
    pub fn read(&self, offset: usize, output: &mut [T]) -> Result<()> {
        let source = self.address(offset, output.len())?;
        // SAFETY: both hold that many bytes. A racing put leaves some value, and any bits are an element.
        unsafe {
            ccl_cuda::copy(&self.stream, output.as_mut_ptr() as u64, source, size_of_val(output))
        }
    }

    /// Overwrites this rank's elements from `offset` on. It does not wait for work on any stream.
    pub fn write(&self, offset: usize, input: &[T]) -> Result<()> {
        let target = self.address(offset, input.len())?;
        // SAFETY: both hold that many bytes, and nothing borrows the window's.
        unsafe { ccl_cuda::copy(&self.stream, target, input.as_ptr() as u64, size_of_val(input)) }
    }

    /// Its number and addresses, for graphs and for kernels of the caller's.
    pub fn as_raw(&self) -> &RawWindow {
        &self.raw
    }

    fn address(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            let problem = format_args!("{len} elements from {offset} on are outside the window");
            return Err(Error::invalid(problem, format_args!("keep within its {}", self.len())));
        }
        Ok(self.buffer.as_ptr().wrapping_add(offset) as u64)
    }

    /// Its number, for a call on `comm`.
    pub(super) fn number_on(&self, comm: &GpuCommunicator) -> Result<u32> {
        if self.raw.shared.as_ptr() != Arc::as_ptr(&comm.shared) {
            let problem = "the window belongs to another communicator";
            return Err(Error::invalid(problem, "make one on this").on_rank(comm.rank()));
        }
        Ok(self.raw.number)
    }
}

impl fmt::Debug for RawWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawWindow({} at {:#x})", self.number, self.start)
    }
}

impl<T: Element> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({}, {} x {})", self.raw.number, self.len(), T::DATA_TYPE)
    }
}
