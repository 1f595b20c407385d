//! A rank's part of a window.

use std::fmt;
use std::marker::PhantomData;

use ccl_core::{Error, Result};

use super::memory::{HostEndpoint, Region};
use crate::host::{Communicator, HostElement};
use crate::one_sided::Windows;

/// A window on memory of the caller's, which is deregistered when dropped. See
/// [`Communicator::register_window_raw`].
pub struct RawWindow {
    windows: Windows<HostEndpoint>,
    number: u32,
    start: usize,
}

/// Memory that other ranks may put into, until it is dropped. See [`Communicator::window`].
///
/// A put may land at any time, so the elements are copied in and out, and never borrowed.
#[doc(alias("ncclWindow_t", "MPI_Win"))]
pub struct Window<T> {
    raw: RawWindow,
    len: usize,
    rank: usize,
    element: PhantomData<T>,
}

impl Communicator {
    /// Makes this rank's part of a window, with `len` zeroed elements. It waits for no peer.
    ///
    /// The nth window that each rank makes on a communicator is the same window. Its length may
    /// differ between ranks.
    #[doc(alias("ncclCommWindowRegister", "MPI_Win_allocate"))]
    pub fn window<T: HostElement>(&self, len: usize) -> Result<Window<T>> {
        let (mut bytes, size) = (Vec::new(), len.saturating_mul(size_of::<T>()));
        bytes.try_reserve_exact(size).map_err(|_| {
            let problem = format_args!("there is no memory for {len} elements");
            Error::invalid(problem, "ask for fewer").in_call("window").on_rank(self.rank())
        })?;
        bytes.resize(size, 0);
        let raw = self.register_region(Region::owning(bytes), 0)?;
        Ok(Window { raw, len, rank: self.rank(), element: PhantomData })
    }

    /// Like [`window`](Self::window), on the `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// The bytes are host memory that stays writable until the window or the communicator is
    /// dropped. Another thread writes puts into it, so no reference to it may exist, and bytes may
    /// be used only while no rank puts into them.
    pub unsafe fn register_window_raw(&self, start: *mut u8, len: usize) -> Result<RawWindow> {
        // SAFETY: a window's drop removes its region, and the communicator's ends all puts.
        self.register_region(unsafe { Region::borrowing(start, len) }, start.expose_provenance())
    }

    fn register_region(&self, region: Region, start: usize) -> Result<RawWindow> {
        let mut registered = crate::sys::lock(&self.one_sided.registered);
        let (number, len, windows) = (*registered, region.len(), self.one_sided.driver.windows());
        *registered = number.checked_add(1).ok_or_else(|| {
            let problem = "the communicator has run out of window numbers";
            Error::invalid(problem, "make a new one").on_rank(self.rank())
        })?;
        windows.with_endpoint(|endpoint| endpoint.windows.insert(number, region));
        windows.declare(number, len);
        Ok(RawWindow { windows, number, start })
    }
}

impl RawWindow {
    /// Its number in [`OneSidedCall::Put`](crate::raw::OneSidedCall::Put).
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The start of its memory.
    #[doc(alias = "ncclWinGetUserPtr")]
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for RawWindow {
    fn drop(&mut self) {
        if !self.windows.is_forked() {
            self.windows.withdraw(self.number);
            self.windows.with_endpoint(|endpoint| endpoint.windows.remove(&self.number));
        }
    }
}

impl<T: HostElement> Window<T> {
    /// The number of elements on this rank.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this rank has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Fills `output` with this rank's elements from `offset` on.
    pub fn read(&self, offset: usize, output: &mut [T]) -> Result<()> {
        self.access("read", (offset, output.len()), |endpoint, window, at| {
            endpoint.load(window, at, bytemuck::cast_slice_mut(output))
        })
    }

    /// Overwrites this rank's elements from `offset` on.
    pub fn write(&self, offset: usize, input: &[T]) -> Result<()> {
        self.access("write", (offset, input.len()), |endpoint, window, at| {
            endpoint.store(window, at, bytemuck::cast_slice(input))
        })
    }

    fn access(
        &self,
        call: &str,
        (offset, count): (usize, usize),
        copy: impl FnOnce(&mut HostEndpoint, u32, usize) -> Option<()>,
    ) -> Result<()> {
        let (RawWindow { windows, number, .. }, len) = (&self.raw, self.len);
        let at = offset.saturating_mul(size_of::<T>());
        windows.with_endpoint(|endpoint| copy(endpoint, *number, at)).ok_or_else(|| {
            let problem =
                format_args!("{count} elements at {offset} are outside a window of {len}");
            let error = Error::invalid(problem, "pass an offset and a buffer that fit");
            error.in_call(call).on_rank(self.rank)
        })
    }

    /// Its number, for a call on `comm`.
    pub(super) fn number_on(&self, comm: &Communicator) -> Result<u32> {
        if self.raw.windows.belongs_to(&comm.one_sided.driver) {
            return Ok(self.raw.number);
        }
        let error =
            Error::invalid("the window is another communicator's", "pass one of this one's");
        Err(error.in_call("put").on_rank(comm.rank()))
    }
}

impl fmt::Debug for RawWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawWindow(number {})", self.number)
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window(number {}, {} elements)", self.raw.number, self.len)
    }
}
