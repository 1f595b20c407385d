//! The memory that messages to and from other hosts pass through. It is allocated and registered
//! at set-up, since those calls can block behind a kernel.

use std::collections::HashMap;
use std::os::fd::AsRawFd;

use ccl_core::transport::{Region, Registration};
use ccl_core::{Error, ErrorKind, Result, Router};

use super::budget::Budget;
use crate::driver::{Device, PinnedMemory, RdmaMemory, Stream};

enum Memory {
    /// With whether a NIC's writes must be flushed.
    Device(RdmaMemory, bool),
    Pinned(PinnedMemory),
}

pub struct Pool {
    /// They are dropped before the memory is.
    registrations: Vec<Registration>,
    memory: Memory,
    pub address: u64,
    pub budget: Budget,
    /// Whether the transport to each rank has accepted it.
    pub is_accepted: Vec<bool>,
}

impl Pool {
    /// Offers device memory to the transports to `peers`.
    pub fn on_device(
        device: &Device,
        stream: &Stream,
        budget: Budget,
        routers: &mut [Router],
        peers: &[usize],
    ) -> Result<Self> {
        let memory = RdmaMemory::new(device, budget.bytes())?;
        clear(&memory, stream)?;
        let address = memory.address();
        Self::new(
            Memory::Device(memory, device.needs_rdma_flush()),
            address,
            budget,
            routers,
            peers,
        )
    }

    pub fn pinned(
        device: &Device,
        budget: Budget,
        routers: &mut [Router],
        peers: &[usize],
    ) -> Result<Self> {
        let memory = PinnedMemory::new(device, budget.bytes())?;
        let address = memory.as_ptr() as u64;
        Self::new(Memory::Pinned(memory), address, budget, routers, peers)
    }

    fn new(
        memory: Memory,
        address: u64,
        budget: Budget,
        routers: &mut [Router],
        peers: &[usize],
    ) -> Result<Self> {
        let is_accepted = vec![false; peers.last().map_or(0, |last| last + 1)];
        let mut pool = Self { registrations: Vec::new(), memory, address, budget, is_accepted };
        pool.register(routers, peers).map(|()| pool)
    }

    fn register(&mut self, routers: &mut [Router], peers: &[usize]) -> Result<()> {
        let descriptor;
        let region = match &self.memory {
            Memory::Pinned(memory) => Region::host(memory.as_ptr(), self.budget.bytes()),
            Memory::Device(memory, needs_flush) => {
                descriptor = memory.dma_buf();
                let dma_buf = descriptor.as_ref().map(|it| (it.as_raw_fd(), 0));
                let mut region = Region::device(memory.address() as _, memory.bytes(), dma_buf);
                region.needs_flush = *needs_flush;
                region
            }
        };
        let mut answers = HashMap::new();
        for &peer in peers {
            let name = routers[0].transport_name(peer).map(String::from);
            if !answers.contains_key(&name) {
                // SAFETY: the pool keeps the memory for longer than the registrations.
                let register = |router: &mut Router| unsafe { router.register(peer, region) };
                let accepted =
                    routers.iter_mut().map(register).collect::<Result<Option<Vec<_>>>>()?;
                answers.insert(name.clone(), accepted.is_some());
                self.registrations.extend(accepted.into_iter().flatten());
            }
            self.is_accepted[peer] = answers[&name];
        }
        Ok(())
    }

    pub fn deregister(&mut self) {
        self.registrations.clear();
    }

    /// With new transports, which must accept it as the old ones did.
    pub fn register_again(&mut self, routers: &mut [Router]) -> Result<()> {
        let peers: Vec<_> =
            (0..self.is_accepted.len()).filter(|it| self.is_accepted[*it]).collect();
        self.register(routers, &peers)?;
        let Some(&peer) = peers.iter().find(|peer| !self.is_accepted[**peer]) else {
            return Ok(());
        };
        let problem = format_args!("the transport to rank {peer} no longer accepts its buffers");
        Err(Error::new(ErrorKind::Unavailable, problem, "make a new communicator"))
    }

    pub fn device_bytes(&self) -> usize {
        if let Memory::Device(memory, _) = &self.memory { memory.bytes() } else { 0 }
    }

    /// Frees its device memory, which is not registered.
    pub fn release(&mut self) {
        if let Memory::Device(memory, _) = &mut self.memory {
            memory.release();
        }
    }

    /// Undoes [`Pool::release`].
    pub fn allocate(&mut self, stream: &Stream) -> Result<()> {
        let Memory::Device(memory, _) = &mut self.memory else { return Ok(()) };
        memory.allocate().and_then(|()| clear(memory, stream))
    }
}

/// Kernels poll new memory for headers, so it must hold none.
fn clear(memory: &RdmaMemory, stream: &Stream) -> Result<()> {
    // SAFETY: the memory is new.
    unsafe { stream.clear(memory.address(), memory.bytes()) }
}
