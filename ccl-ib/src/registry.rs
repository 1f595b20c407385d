//! Registration of the caller's memory.
//!
//! Nothing is cached by address, since freed memory can come back at the same address with other
//! pages. Memory is pinned either for as long as its owner holds a registration, or for the one
//! message that travels from or into it.

use std::ops::Range;
use std::sync::{Arc, Weak};

use ccl_core::transport::{Region, Registration};

use crate::rail::Rail;
use crate::verbs::{Access, Device, MemoryRegion};

/// Below this, copying registered host memory is assumed to be cheaper than the peer's RDMA read.
const MIN_RENDEZVOUS_BYTES: usize = 32 << 10;

/// A registration's regions, one for each rail.
type Regions = Vec<Arc<MemoryRegion>>;

struct Entry {
    addresses: Range<usize>,
    on_device: bool,
    regions: Weak<Regions>,
}

pub struct Registry {
    entries: Vec<Entry>,
    pin_bytes: usize,
}

impl Registry {
    /// Unregistered memory is pinned for payloads of `pin_bytes` or more.
    pub fn new(pin_bytes: usize) -> Self {
        Self { entries: Vec::new(), pin_bytes }
    }

    /// # Safety
    ///
    /// As for `Transport::register`.
    pub unsafe fn register(&mut self, rails: &[Rail], region: Region) -> Option<Registration> {
        let pin = |rail: &Rail| {
            // SAFETY: the caller's promise.
            let pinned =
                unsafe { MemoryRegion::new(&rail.device, region, Access::SourceAndTarget) };
            let log_failure =
                |cause: &_| log::info!("verbs: {} cannot register memory: {cause}", rail.name);
            pinned.inspect_err(log_failure).ok().map(Arc::new)
        };
        let regions = Arc::new(rails.iter().map(pin).collect::<Option<Regions>>()?);
        self.entries.retain(|entry| entry.regions.strong_count() > 0);
        self.entries.push(Entry {
            addresses: region.data.addr()..region.data.addr() + region.len,
            on_device: region.on_device,
            regions: Arc::downgrade(&regions),
        });
        Some(Box::new(regions))
    }

    fn entry(&self, data: *const u8, len: usize) -> Option<&Entry> {
        self.entries.iter().find(|Entry { addresses, regions, .. }| {
            addresses.contains(&data.addr())
                && len <= addresses.end - data.addr()
                && regions.strong_count() > 0
        })
    }

    pub fn is_on_device(&self, data: *const u8, len: usize) -> bool {
        len > 0 && self.entry(data, len).is_some_and(|entry| entry.on_device)
    }

    /// Whether a payload should go by rendezvous, and not be copied into the peer's ring.
    pub fn prefers_rendezvous(&self, data: *const u8, len: usize) -> bool {
        let least = |entry: &Entry| if entry.on_device { 1 } else { MIN_RENDEZVOUS_BYTES };
        len >= self.pin_bytes || self.entry(data, len).is_some_and(|entry| len >= least(entry))
    }

    /// A region on the rail numbered `rail` that covers `memory`. With `None`, as under a low limit
    /// on locked memory, the payload goes through the ring.
    ///
    /// # Safety
    ///
    /// The memory may be used as `access` says until the region is dropped.
    pub unsafe fn pin(
        &self,
        (rail, device): (usize, &Arc<Device>),
        memory: Region,
        access: Access,
    ) -> Option<Arc<MemoryRegion>> {
        match self.entry(memory.data, memory.len) {
            Some(entry) => Some(entry.regions.upgrade()?[rail].clone()),
            None if memory.len < self.pin_bytes => None,
            // SAFETY: the caller's promise.
            None => unsafe { MemoryRegion::new(device, memory, access) }.ok().map(Arc::new),
        }
    }
}
