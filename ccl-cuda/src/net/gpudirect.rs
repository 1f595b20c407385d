//! Device memory that NICs read and write directly, so that long messages skip the host.
//!
//! A link that gets some has a *device ring* there, with the layout of its ring in pinned memory.
//! Headers and short payloads stay in pinned memory, where the proxy can see them.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use ccl_core::transport::{Region, Registration};
use ccl_core::{Result, Router};

use crate::driver::bindings::cuda;
use crate::driver::{Device, MallocMemory};

pub struct Pool {
    /// They are dropped before the memory is.
    _registrations: Vec<Registration>,
    memory: MallocMemory,
    /// Whether the transport to each rank has accepted it.
    reaches: Vec<bool>,
    free_bytes: usize,
}

impl Pool {
    /// Offers `bytes` to the transport to each of `peers`. `None` if all decline.
    pub fn offer(
        device: &Device,
        routers: &mut [Router],
        peers: &[Option<Box<str>>],
        bytes: usize,
    ) -> Result<Option<Self>> {
        let memory = MallocMemory::new(device, bytes)?;
        let descriptor = dma_buf(memory.address(), bytes);
        let region = Region::device(
            memory.address() as _,
            bytes,
            descriptor.as_ref().map(|it| (it.as_raw_fd(), 0)),
        );
        let (mut registrations, mut answers, mut reaches) =
            (Vec::new(), HashMap::new(), Vec::new());
        for (peer, name) in peers.iter().enumerate() {
            if name.is_some() && !answers.contains_key(name) {
                // SAFETY: the pool keeps the memory for longer than the registrations.
                let register = |router: &mut Router| unsafe { router.register(peer, region) };
                let accepted =
                    routers.iter_mut().map(register).collect::<Result<Option<Vec<_>>>>()?;
                answers.insert(name, accepted.is_some());
                registrations.extend(accepted.into_iter().flatten());
            }
            reaches.push(answers.get(name) == Some(&true));
        }
        let pool = Self { _registrations: registrations, memory, reaches, free_bytes: bytes };
        Ok(pool.reaches.contains(&true).then_some(pool))
    }

    /// The address of `bytes` for a link to `peer`, as long as there is room.
    pub fn take(&mut self, peer: usize, bytes: usize) -> Option<u64> {
        self.free_bytes = self.free_bytes.checked_sub(bytes).filter(|_| self.reaches[peer])?;
        Some(self.memory.address() + self.free_bytes as u64)
    }
}

/// Drivers that cannot export one may still have a peer-memory module. The context is current.
fn dma_buf(address: u64, bytes: usize) -> Option<OwnedFd> {
    const DMA_BUF: u32 = 1;
    let mut raw = -1;
    // SAFETY: on success the driver stores a new descriptor, which nothing else owns.
    unsafe {
        let exported = (cuda().cuMemGetHandleForAddressRange)(&mut raw, address, bytes, DMA_BUF, 0);
        exported.is_ok().then(|| OwnedFd::from_raw_fd(raw))
    }
}
