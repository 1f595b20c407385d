//! Host memory that ccl allocates.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use ccl_core::{Element, Error, Result};

use crate::sys::{Heap, Storage};

/// A slice that the ranks on this host read without a copy. See
/// [`Communicator::allocate`](crate::Communicator::allocate).
pub struct HostBuffer<T> {
    storage: Storage,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> HostBuffer<T> {
    pub(super) fn new(heap: &Heap, len: usize) -> Result<Self> {
        let bytes = std::alloc::Layout::array::<T>(len).map(|layout| layout.size());
        let bytes = bytes
            .map_err(|_| Error::invalid("the size in bytes overflows", "ask for fewer elements"))?;
        Ok(Self { storage: heap.allocate(bytes)?, len, element: PhantomData })
    }
}

impl<T: Element> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &bytemuck::cast_slice(&self.storage)[..self.len]
    }
}

impl<T: Element> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.storage)[..self.len]
    }
}

impl<T: Element> AsRef<[T]> for HostBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for HostBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} x {})", self.len, T::DATA_TYPE)
    }
}
