//! Device memory that safe calls can own.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ccl_core::{Element, Error, Result};
use cust::memory::{DeviceBuffer, DeviceCopy};

use crate::memory::{Mapping, Physical};
use crate::{Device, Stream};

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
unsafe impl<T: Element + DeviceCopy> DeviceMemory<T> for DeviceBuffer<T> {
    fn as_raw(&self) -> (*mut T, usize) {
        (self.as_device_ptr().as_mut_ptr(), self.len())
    }
}

// SAFETY: the buffer owns its allocation.
unsafe impl<T: Element> DeviceMemory<T> for GpuBuffer<T> {
    fn as_raw(&self) -> (*mut T, usize) {
        (self.as_ptr(), self.len)
    }
}

/// Where each live buffer starts. They belong to no communicator, but any may meet them.
fn starts() -> MutexGuard<'static, BTreeSet<u64>> {
    static STARTS: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    STARTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether a [`GpuBuffer`] starts at `address`.
pub(crate) fn is_ours(address: u64) -> bool {
    starts().contains(&address)
}

/// Device memory that the ranks on a host read and write directly, which is the fastest kind for
/// large calls. Each buffer takes a multiple of 2 MiB, so allocate few and large ones.
pub struct GpuBuffer<T> {
    mapping: Mapping,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> GpuBuffer<T> {
    /// Allocates `len` zeroed elements.
    pub fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let granularity = Physical::granularity(device)?;
        let bytes = len.max(1).checked_mul(size_of::<T>());
        let bytes = bytes.and_then(|bytes| bytes.checked_next_multiple_of(granularity));
        let bytes = bytes.ok_or_else(|| {
            Error::invalid("the size in bytes overflows", "ask for fewer elements")
        })?;
        let memory = Physical::new(device, bytes)?;
        let mut mapping = Mapping::reserve(device, bytes)?;
        mapping.append(&memory, bytes)?;
        // SAFETY: the mapping is new.
        unsafe { Stream::new(device)?.clear(mapping.address(), bytes)? };
        starts().insert(mapping.address());
        Ok(Self { mapping, len, element: PhantomData })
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
        let stream = Stream::new(self.mapping.device())?;
        // SAFETY: both hold that many bytes, and the buffer is borrowed exclusively.
        unsafe { stream.copy(self.mapping.address(), values.as_ptr() as u64, size_of_val(values)) }
    }

    /// Copies the elements to the host. It does not wait for work on any stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        let (stream, bytes) = (Stream::new(self.mapping.device())?, size_of_val(&values[..]));
        // SAFETY: both hold that many bytes, and any bits are an element.
        unsafe { stream.copy(values.as_mut_ptr() as u64, self.mapping.address(), bytes)? };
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
    pub fn as_ptr(&self) -> *mut T {
        self.mapping.address() as *mut T
    }
}

impl<T> Drop for GpuBuffer<T> {
    fn drop(&mut self) {
        starts().remove(&self.mapping.address());
    }
}

impl<T: Element> fmt::Debug for GpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} x {})", self.len, T::DATA_TYPE)
    }
}
