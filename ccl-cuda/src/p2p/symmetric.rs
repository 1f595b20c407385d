//! The symmetric buffers of a P2P domain, mapped side by side in the order of their local ranks.
//!
//! They are in device memory. If some pair of the domain lacks peer access, all its ranks have a
//! second one in pinned host memory, and each pair uses the kind that it can.
//!
//! Each lives until the last rank on its host unmaps it. So a rank may leave or die while others
//! still write to its symmetric buffer.

use crate::driver::{HostMemory, Mapping, PhysicalMemory};

pub struct SymmetricBuffers {
    /// It has a gap for each peer that is reached through the host.
    pub(super) on_device: Option<Mapping>,
    pub(super) on_host: Option<HostMemory>,
    /// By local rank.
    pub(super) is_through_host: Vec<bool>,
    /// A fabric handle is valid only as long as this is held.
    pub(super) own: Option<PhysicalMemory>,
    pub(super) uses_fabric: bool,
    pub stride: usize,
}

impl SymmetricBuffers {
    /// The device address of `offset` in the symmetric buffer of `owner` that all local ranks reach.
    #[inline]
    pub fn at(&self, owner: usize, offset: usize) -> u64 {
        self.address(self.on_host.is_some(), owner, offset)
    }

    /// The same in the buffer that carries data between this rank and `peer`. `owner` is one of them.
    pub fn for_pair(&self, peer: usize, owner: usize, offset: usize) -> u64 {
        self.address(self.is_through_host(peer), owner, offset)
    }

    pub fn is_through_host(&self, local_rank: usize) -> bool {
        self.is_through_host[local_rank]
    }

    /// The device memory that is this rank's.
    pub fn device_bytes(&self) -> usize {
        self.on_device.as_ref().map_or(0, |_| self.stride)
    }

    /// The start and length of that.
    pub fn own_range(&self, local_rank: usize) -> Option<(u64, usize)> {
        self.on_device.as_ref().map(|_| (self.address(false, local_rank, 0), self.stride))
    }

    /// Lets go of all device memory, and keeps its addresses.
    pub fn release(&mut self) {
        self.on_device.iter_mut().for_each(Mapping::unmap);
        self.own = None;
    }

    #[inline]
    pub(super) fn address(&self, on_host: bool, owner: usize, offset: usize) -> u64 {
        let start = match on_host {
            true => self.on_host.as_ref().map(HostMemory::address),
            false => self.on_device.as_ref().map(Mapping::address),
        };
        start.expect("set-up has mapped each kind in use") + (owner * self.stride + offset) as u64
    }
}
