//! Device addresses that are reserved, and the physical memory that is mapped into them.

use std::sync::Arc;

use ccl_core::{Error, Result};

use crate::driver::bindings::{AccessDescription, ON_DEVICE, cuda};
use crate::driver::memory::lock_releases;
use crate::driver::{Device, PhysicalMemory};

pub struct Reservation {
    address: u64,
    bytes: usize,
    device: Device,
}

impl Reservation {
    pub fn new(device: &Device, bytes: usize) -> Result<Arc<Self>> {
        let _entered = device.enter_relaxed()?;
        let mut address = 0;
        // SAFETY: the driver only stores the address.
        unsafe { (cuda().cuMemAddressReserve)(&mut address, bytes, 0, 0, 0) }
            .or("reserve device addresses")?;
        Ok(Arc::new(Self { address, bytes, device: device.clone() }))
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Maps `bytes` of `memory` at `offset`, for this device to read and write.
    pub fn map(
        self: &Arc<Self>,
        offset: usize,
        memory: &PhysicalMemory,
        bytes: usize,
    ) -> Result<View> {
        if offset.saturating_add(bytes) > self.bytes {
            return Err(Error::invalid("the addresses are not reserved", "map fewer bytes"));
        }
        let _entered = self.device.enter_relaxed()?;
        // SAFETY: the range is reserved for us, and the driver refuses one that is mapped.
        unsafe { (cuda().cuMemMap)(self.address + offset as u64, bytes, 0, memory.handle(), 0) }
            .or("map device memory")?;
        let view = View { reservation: self.clone(), offset, bytes };
        view.grant(self.device.ordinal())?;
        Ok(view)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _entered = self.device.enter_relaxed();
        // SAFETY: the range is ours, and no view is left in it.
        unsafe { (cuda().cuMemAddressFree)(self.address, self.bytes) };
    }
}

/// One piece of physical memory in a reservation. Dropping it unmaps that.
pub struct View {
    reservation: Arc<Reservation>,
    offset: usize,
    bytes: usize,
}

impl View {
    fn address(&self) -> u64 {
        self.reservation.address + self.offset as u64
    }

    fn grant(&self, ordinal: usize) -> Result<()> {
        const READ_AND_WRITE: u32 = 3;
        let _entered = self.reservation.device.enter_relaxed()?;
        let access =
            AccessDescription { location: [ON_DEVICE, ordinal as u32], flags: READ_AND_WRITE };
        // SAFETY: the piece is mapped, and the driver checks the GPU's number.
        unsafe { (cuda().cuMemSetAccess)(self.address(), self.bytes, &access, 1) }
            .or("reach mapped memory")
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let (_entered, _alone) = (self.reservation.device.enter_relaxed(), lock_releases());
        // SAFETY: the piece is ours.
        unsafe { (cuda().cuMemUnmap)(self.address(), self.bytes) };
    }
}

/// A range of device addresses, with physical memory mapped into it from the start onwards.
pub struct Mapping {
    reservation: Arc<Reservation>,
    /// In order.
    pieces: Vec<View>,
}

impl Mapping {
    pub fn reserve(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self { reservation: Reservation::new(device, bytes)?, pieces: Vec::new() })
    }

    pub fn address(&self) -> u64 {
        self.reservation.address
    }

    pub fn bytes(&self) -> usize {
        self.reservation.bytes
    }

    /// The bytes after the last piece.
    pub fn room(&self) -> usize {
        self.bytes() - self.pieces.last().map_or(0, |piece| piece.offset + piece.bytes)
    }

    /// Maps `bytes` of `memory` after the earlier pieces, for this device to read and write.
    pub fn append(&mut self, memory: &PhysicalMemory, bytes: usize) -> Result<()> {
        self.map(self.bytes() - self.room(), memory, bytes.min(self.room()))
    }

    /// Like [`Mapping::append`], but may leave a gap.
    pub fn map(&mut self, offset: usize, memory: &PhysicalMemory, bytes: usize) -> Result<()> {
        self.pieces.push(self.reservation.map(offset, memory, bytes)?);
        Ok(())
    }

    /// Lets the kernels of GPU number `ordinal` read and write the piece that was mapped last.
    pub fn grant_last_piece(&self, ordinal: usize) -> Result<()> {
        self.pieces.last().map_or(Ok(()), |piece| piece.grant(ordinal))
    }

    /// Unmaps all pieces, and keeps the addresses.
    pub fn unmap(&mut self) {
        self.pieces.clear();
    }
}
