//! What the C layer keeps of a window.

use std::ops::Range;

use crate::status::Result;

/// This rank's part of a window, which is deregistered when dropped.
pub trait Window: Send + Sync {
    /// The count of earlier registrations on its communicator.
    fn number(&self) -> u32;
    /// The pointer that the caller registered.
    fn start(&self) -> *mut u8;

    /// The value of its `ncclWindow_t`, if that must be an address. No two live windows of one
    /// communicator have the same.
    fn address(&self) -> Option<usize> {
        None
    }

    /// Called once after registration. In a group, that is after all the group's registrations.
    fn await_peers(&self) -> Result<()> {
        Ok(())
    }

    /// The addresses of the part of `peer`, if this rank can reach that memory.
    fn peer_memory(&self, peer: usize) -> Result<Option<Range<usize>>>;
}

/// What the program's own kernels need of a communicator, in device addresses.
#[derive(Clone, Copy)]
pub struct DeviceAddresses {
    pub window_table: u64,
    pub resource_base: u64,
    /// In units of 4 GiB.
    pub resource_stride: u32,
    pub abort_flag: u64,
}
