//! The regions and the direct links of one transport. Every link registers every region that its
//! device may use.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, process};

use ccl_core::Result;
use ccl_core::transport::Region;

use super::link::SharedLink;
use super::queue::{Queue, Registered};
use crate::comm::Comm;
use crate::plugin::Device;

/// A link's peer and channel.
pub type LinkKey = (usize, u8);

/// A region, with a descriptor of its own for the dma-buf.
pub struct Memory {
    region: Region,
    dma_buf: Option<(OwnedFd, u64)>,
}

// SAFETY: the region's address is only handed to the plugin.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    ///
    /// As for `Transport::register`, where the registration is the [`Registration`] for this.
    pub unsafe fn new(region: Region) -> io::Result<Self> {
        let duplicate = |(file, offset)| {
            // SAFETY: the descriptor is open during this call.
            unsafe { BorrowedFd::borrow_raw(file) }.try_clone_to_owned().map(|file| (file, offset))
        };
        Ok(Self { region, dma_buf: region.dma_buf.map(duplicate).transpose()? })
    }

    pub fn on_device(&self) -> bool {
        self.region.on_device
    }

    /// Returns whether it had a dma-buf.
    pub fn forget_dma_buf(&mut self) -> bool {
        self.dma_buf.take().is_some()
    }

    pub fn register(&self, comm: &Arc<Comm>, device: &Device, id: u64) -> Result<Registered> {
        let dma_buf = self.dma_buf.as_ref().filter(|_| device.takes_dma_buf);
        let mut region = self.region;
        region.dma_buf = dma_buf.map(|(file, offset)| (file.as_raw_fd(), *offset));
        region.needs_flush |= device.forces_flush;
        // SAFETY: the promise given to `new`.
        unsafe { Registered::new(comm, id, &region) }
    }
}

#[derive(Default)]
pub struct Registry {
    /// Held while the plugin registers, so that a region cannot be freed meanwhile. The data path
    /// never takes it.
    regions: Mutex<BTreeMap<u64, Memory>>,
    /// Never held across a call of the plugin's.
    links: Mutex<BTreeMap<LinkKey, Arc<SharedLink>>>,
}

impl Registry {
    /// The same link for whichever thread asks first.
    pub fn link(&self, key: LinkKey) -> Arc<SharedLink> {
        lock(&self.links).entry(key).or_insert_with(|| SharedLink::new(key.0).into()).clone()
    }

    /// Gives `link` its sending and its receiving connection, with all regions so far. Those on
    /// the GPU are left out unless `device` is among the nearest.
    pub fn install(
        &self,
        link: &SharedLink,
        comms: [Arc<Comm>; 2],
        device: &Device,
        is_nearest: bool,
    ) -> Result<()> {
        let regions = lock(&self.regions);
        let queue = |comm: Arc<Comm>| -> Result<Queue> {
            let mut queue = Queue::new(comm.clone());
            for (&id, memory) in
                regions.iter().filter(|(_, memory)| is_nearest || !memory.on_device())
            {
                queue.add_region(memory.register(&comm, device, id)?);
            }
            Ok(queue)
        };
        let [outgoing, incoming] = comms;
        let queues = (queue(outgoing)?, queue(incoming)?);
        let link = &mut *link.lock();
        (link.outgoing, link.incoming) = queues;
        Ok(())
    }

    /// Adds a region. Peers may have opened `links` before this rank came to register it.
    pub fn add<'a>(
        self: &Arc<Self>,
        id: u64,
        memory: Memory,
        links: impl Iterator<Item = (&'a SharedLink, &'a Device)>,
    ) -> Registration {
        let mut regions = lock(&self.regions);
        for (shared, device) in links {
            let link = shared.lock();
            let comms = link.outgoing.comm.clone().zip(link.incoming.comm.clone());
            drop(link);
            let Some((outgoing, incoming)) = comms else { continue };
            let register = |comm| memory.register(comm, device, id);
            match register(&outgoing).and_then(|first| Ok((first, register(&incoming)?))) {
                Ok((outgoing, incoming)) => {
                    let mut link = shared.lock();
                    link.outgoing.add_region(outgoing);
                    link.incoming.add_region(incoming);
                }
                Err(failure) => shared.lock().fail(&failure),
            }
        }
        regions.insert(id, memory);
        Registration { registry: self.clone(), id, process: process::id() }
    }

    pub fn links(&self) -> Vec<Arc<SharedLink>> {
        lock(&self.links).values().cloned().collect()
    }

    /// Closes all links, and leaves nothing for a [`Registration`] to do.
    pub fn close(&self) {
        let _regions = lock(&self.regions);
        let links = std::mem::take(&mut *lock(&self.links));
        links.values().for_each(|link| link.close());
    }
}

/// Deregisters a region from every link when it is dropped.
pub struct Registration {
    registry: Arc<Registry>,
    id: u64,
    process: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A forked child must leave its parent's connections alone.
        if self.process != process::id() {
            return std::mem::forget(self.registry.clone());
        }
        let mut regions = lock(&self.registry.regions);
        for link in self.registry.links() {
            let mut link = link.lock();
            let removed =
                [link.outgoing.remove_region(self.id), link.incoming.remove_region(self.id)];
            drop(link);
            drop(removed);
        }
        regions.remove(&self.id);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
