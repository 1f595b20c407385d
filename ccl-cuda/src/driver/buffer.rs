//! Device memory that safe calls can own.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use ccl_core::{Element, Error, Result};

use super::allocation::Allocation;
use super::{Device, PhysicalMemory, Stream};

/// Elements that a GPU can reach, and their owner.
///
/// # Safety
///
/// The elements stay where they are for as long as the value lives, even if it moves, and are used
/// only through it.
pub unsafe trait DeviceMemory<T>: Send + 'static {
    /// The device address of the first element, and the number of elements.
    fn as_raw(&self) -> (*mut T, usize);
}

// SAFETY: the buffer owns its allocation.
unsafe impl<T: Element> DeviceMemory<T> for GpuBuffer<T> {
    fn as_raw(&self) -> (*mut T, usize) {
        (self.as_ptr(), self.len)
    }
}

/// Device memory that the ranks on a host read and write directly, which is the fastest kind for
/// large calls. Each buffer takes a multiple of 2 MiB, so allocate few and large ones.
#[doc(alias = "ncclMemAlloc")]
pub struct GpuBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> GpuBuffer<T> {
    /// Allocates `len` zeroed elements.
    pub fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let granularity = PhysicalMemory::granularity(device)?;
        let bytes = len.max(1).checked_mul(size_of::<T>());
        let bytes = bytes.and_then(|bytes| bytes.checked_next_multiple_of(granularity));
        let bytes = bytes.ok_or_else(|| {
            Error::invalid("the size in bytes overflows", "ask for fewer elements")
        })?;
        let allocation = Allocation::new(device, len * size_of::<T>(), bytes)?;
        Ok(Self { allocation, len, element: PhantomData })
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(device, values.len())?;
        buffer.write(values)?;
        Ok(buffer)
    }

    /// Replaces all elements. It does not wait for work on any stream.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            let problem = format_args!("there are {} values", values.len());
            return Err(Error::invalid(problem, format_args!("pass {}", self.len)));
        }
        self.allocation.settle()?;
        let stream = Stream::new(self.allocation.device())?;
        // SAFETY: both hold that many bytes, and the buffer is borrowed exclusively.
        unsafe { stream.copy(self.as_ptr() as u64, values.as_ptr() as u64, size_of_val(values)) }
    }

    /// Copies the elements to the host. It does not wait for work on any stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.allocation.settle()?;
        let mut values = vec![T::zeroed(); self.len];
        let (stream, bytes) = (Stream::new(self.allocation.device())?, size_of_val(&values[..]));
        // SAFETY: both hold that many bytes, and any bits are an element.
        unsafe { stream.copy(values.as_mut_ptr() as u64, self.as_ptr() as u64, bytes)? };
        Ok(values)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address of the first element. Work that uses it must end before the buffer is
    /// dropped.
    ///
    /// While a call owns the buffer, enqueue no work on it: if the call fails, `finish` may map new
    /// memory at this address. Take the buffer back first, with `into_buffers` if the work is to
    /// follow the call on its stream.
    pub fn as_ptr(&self) -> *mut T {
        self.allocation.range().start as *mut T
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        self.allocation.deregister();
    }
}

impl<T: Element> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} x {})", self.len, T::DATA_TYPE)
    }
}
