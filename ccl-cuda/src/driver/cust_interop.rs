//! Lets calls take cust's streams and buffers.
//!
//! Nothing in this crate calls the driver through cust. Its result type is a Rust enum of the codes
//! of CUDA 11.4, in which a newer driver's code is undefined behaviour. A cust buffer's own `Drop`
//! does, whoever drops it.

use ccl_core::Element;
use cust::memory::{DeviceBuffer, DeviceCopy};

use super::{AsStream, DeviceMemory, RawStream};

// SAFETY: cust's stream owns its handle.
unsafe impl AsStream for cust::stream::Stream {
    fn as_raw(&self) -> RawStream {
        self.as_inner().cast()
    }
}

// SAFETY: the buffer owns its allocation.
unsafe impl<T: Element + DeviceCopy> DeviceMemory<T> for DeviceBuffer<T> {
    fn as_raw(&self) -> (*mut T, usize) {
        (self.as_device_ptr().as_mut_ptr(), self.len())
    }
}
