//! The memory that messages to and from other hosts pass through. It is allocated and registered
//! at set-up, since those calls can block behind a kernel.

use std::collections::HashMap;

use ccl_core::transport::{Region, Registration};
use ccl_core::{Result, Router};

use super::budget::Budget;
use crate::driver::{Device, PinnedMemory, RdmaMemory, Stream};

enum Memory {
    Device(#[expect(dead_code, reason = "it is only kept")] RdmaMemory),
    Pinned(#[expect(dead_code, reason = "it is only kept")] PinnedMemory),
}

pub struct Pool {
    /// They are dropped before the memory is.
    _registrations: Vec<Registration>,
    _memory: Memory,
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
        // SAFETY: the memory is new. Kernels poll it for headers, so it must hold none.
        unsafe { stream.clear(memory.address(), budget.bytes())? };
        stream.synchronize()?;
        let descriptor = memory.dma_buf();
        let dma_buf = descriptor.as_ref().map(|it| (std::os::fd::AsRawFd::as_raw_fd(it), 0));
        let mut region = Region::device(memory.address() as _, memory.bytes(), dma_buf);
        region.needs_flush = device.needs_rdma_flush();
        Self::register(Memory::Device(memory), region, budget, routers, peers)
    }

    pub fn pinned(
        device: &Device,
        budget: Budget,
        routers: &mut [Router],
        peers: &[usize],
    ) -> Result<Self> {
        let memory = PinnedMemory::new(device, budget.bytes())?;
        let region = Region::host(memory.as_ptr(), budget.bytes());
        Self::register(Memory::Pinned(memory), region, budget, routers, peers)
    }

    fn register(
        memory: Memory,
        region: Region,
        budget: Budget,
        routers: &mut [Router],
        peers: &[usize],
    ) -> Result<Self> {
        let mut pool = Self {
            _registrations: Vec::new(),
            _memory: memory,
            address: region.data as u64,
            budget,
            is_accepted: vec![false; peers.last().map_or(0, |last| last + 1)],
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
                pool._registrations.extend(accepted.into_iter().flatten());
            }
            pool.is_accepted[peer] = answers[&name];
        }
        Ok(pool)
    }
}
