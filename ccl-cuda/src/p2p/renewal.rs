//! Gives the symmetric buffers new device memory after a suspension. Their paths are known to work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Exchange, Result};

use super::socket::Packet;
use super::{Sharing, SymmetricBuffers};
use crate::driver::bindings::FabricHandle;
use crate::driver::{Device, PhysicalMemory};

/// This rank's memory, if its buffer is on the device.
pub struct NewBuffer {
    memory: Option<PhysicalMemory>,
    local_rank: usize,
    device: Device,
}

impl NewBuffer {
    pub fn new(device: &Device, buffers: &SymmetricBuffers, local_rank: usize) -> Result<Self> {
        let allocate =
            if buffers.uses_fabric { PhysicalMemory::for_fabric } else { PhysicalMemory::new };
        let memory = buffers.on_device.as_ref().map(|_| allocate(device, buffers.stride));
        Ok(Self { memory: memory.transpose()?, local_rank, device: device.clone() })
    }

    /// Maps the new buffers of `domain` where the old ones were. All ranks call this together.
    pub fn share(
        self,
        buffers: &mut SymmetricBuffers,
        (domain, sharing, timeout): (&[usize], Option<&Sharing>, Duration),
        exchange: &mut dyn Exchange,
    ) -> Result<()> {
        let on_fabric = self.memory.as_ref().filter(|_| buffers.uses_fabric);
        let handle = on_fabric.map(PhysicalMemory::export_to_fabric).transpose()?;
        let handles = exchange.all_gather(handle.as_ref().map_or(&[], |it| &it.0))?;
        let (Some(own), Some(mapping)) = (self.memory, &mut buffers.on_device) else {
            return Ok(());
        };
        let on_device = || domain.iter().enumerate().filter(|it| !buffers.is_through_host[it.0]);
        let by_descriptor = sharing.filter(|_| !buffers.uses_fabric);
        if let Some(sharing) = by_descriptor {
            let letter =
                (Packet::new(Packet::SYMMETRIC_BUFFER, 0, [0; 2]), Some(Arc::new(own.export()?)));
            let peers = on_device().filter(|it| it.0 != self.local_rank);
            peers.for_each(|(_, peer)| sharing.post(*peer, [letter.clone()]));
        }
        let deadline = Instant::now() + timeout;
        let import = |peer: usize| {
            if let Ok(handle) = handles[peer][..].try_into().map(FabricHandle) {
                return PhysicalMemory::import_from_fabric(&self.device, &handle);
            }
            let arrived = by_descriptor.and_then(|it| {
                it.mailbox.wait(peer, (deadline, &it.status), |from| from.symmetric_buffer.take())
            });
            let descriptor = arrived.and_then(|it| it.ok().flatten()).ok_or_else(|| {
                let problem = format_args!("the memory of rank {peer} did not arrive");
                let remedy = "see that rank's error, and check `ulimit -n`";
                Error::new(ErrorKind::Unavailable, problem, remedy).with_peer(peer)
            })?;
            PhysicalMemory::import(&self.device, &descriptor)
        };
        for (index, &peer) in on_device() {
            let theirs = (index != self.local_rank).then(|| import(peer)).transpose()?;
            mapping.map(index * buffers.stride, theirs.as_ref().unwrap_or(&own), buffers.stride)?;
        }
        buffers.own = Some(own);
        Ok(())
    }
}
