//! Registration of the caller's memory.
//!
//! Nothing is cached by address, since freed memory can come back at the same address with other
//! pages. Memory is pinned for as long as its owner holds a registration, or, where
//! `CCL_IB_PIN_BYTES` asks for that, for the one message that travels from or into it.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ccl_core::transport::{Region, Registration};
use ccl_core::{Error, Result};

use crate::rail::Rail;
use crate::verbs::{Access, Device, Keys, MemoryRegion};

/// A registration's memory regions, or `None` once it has been dropped.
type Regions = Arc<Mutex<Option<Vec<MemoryRegion>>>>;

/// What the caller holds. Any thread may drop it, even while a link is being opened.
struct Guard(Regions);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Ok(mut regions) = self.0.lock() {
            *regions = None;
        }
    }
}

struct Entry {
    addresses: Range<usize>,
    on_device: bool,
    needs_flush: bool,
    /// By rail. They are copies, so that a lookup takes no lock.
    keys: Vec<Option<Keys>>,
    regions: Regions,
}

impl Entry {
    fn is_live(&self) -> bool {
        Arc::strong_count(&self.regions) > 1
    }

    fn covers(&self, data: *const u8, len: usize) -> bool {
        let Range { start, end } = self.addresses;
        (start..end).contains(&data.addr()) && len <= end - data.addr() && self.is_live()
    }

    fn pin(&mut self, index: usize, rail: &Rail, dma_buf: Option<(i32, u64)>) -> io::Result<()> {
        let mut regions = self.regions.lock();
        let Ok(Some(regions)) = regions.as_deref_mut() else { return Ok(()) };
        let mut memory = Region::host(self.addresses.start as *mut u8, self.addresses.len());
        memory.dma_buf = dma_buf;
        // SAFETY: the memory is the transport's to use until the guard drops the region.
        let region = unsafe { MemoryRegion::new(&rail.device, memory, Access::Shared) }?;
        self.keys[index] = Some(region.keys());
        regions.push(region);
        Ok(())
    }
}

/// Registered memory, as one rail knows it.
#[derive(Clone, Copy)]
pub struct Registered {
    pub keys: Keys,
    pub on_device: bool,
    pub needs_flush: bool,
}

/// A rendezvous payload or target.
pub struct Pinned {
    pub keys: Keys,
    pub needs_flush: bool,
    /// Set if it is pinned for this message alone.
    _region: Option<MemoryRegion>,
}

pub struct Registry {
    entries: Vec<Entry>,
    pin_bytes: usize,
}

impl Registry {
    /// Ring links pin host memory for payloads of `pin_bytes` or more.
    pub fn new(pin_bytes: usize) -> Self {
        Self { entries: Vec::new(), pin_bytes }
    }

    /// Host memory is only noted here. [`pin_host_memory`](Self::pin_host_memory) pins it on the
    /// rails that direct links come to use. GPU memory is pinned at once, as its descriptor may be
    /// closed, and as a refusal must be known before links open.
    ///
    /// # Safety
    ///
    /// As for `Transport::register`.
    pub unsafe fn register(&mut self, rails: &mut [Rail], region: Region) -> Option<Registration> {
        let guard = Guard(Arc::new(Mutex::new(Some(Vec::new()))));
        let mut entry = Entry {
            addresses: region.data as usize..region.data as usize + region.len,
            on_device: region.on_device,
            needs_flush: region.needs_flush,
            keys: vec![None; rails.len()],
            regions: guard.0.clone(),
        };
        if region.on_device && !pin_device_memory(&mut entry, rails, region.dma_buf) {
            return None;
        }
        self.entries.retain(Entry::is_live);
        self.entries.push(entry);
        Some(Box::new(guard))
    }

    pub fn pin_host_memory(&mut self, index: usize, rail: &Rail) -> io::Result<()> {
        let is_unpinned = |entry: &&mut Entry| {
            !entry.on_device && entry.keys[index].is_none() && !entry.addresses.is_empty()
        };
        let mut unpinned = self.entries.iter_mut().filter(is_unpinned);
        unpinned.try_for_each(|entry| entry.pin(index, rail, None))
    }

    /// Whether a receive on the rail numbered `rail` could need a flush.
    pub fn needs_flush(&self, rail: usize) -> bool {
        self.entries.iter().any(|entry| entry.needs_flush && entry.keys[rail].is_some())
    }

    #[inline]
    pub fn find(&self, rail: usize, data: *const u8, len: usize) -> Result<Registered> {
        let found = self.entries.iter().filter(|entry| entry.covers(data, len)).find_map(|entry| {
            let Entry { on_device, needs_flush, .. } = *entry;
            Some(Registered { keys: entry.keys[rail]?, on_device, needs_flush })
        });
        found.ok_or_else(unregistered)
    }

    pub fn is_on_device(&self, data: *const u8, len: usize) -> bool {
        len > 0 && self.entries.iter().any(|entry| entry.on_device && entry.covers(data, len))
    }

    /// Whether a payload should go by rendezvous, and not be copied into the peer's ring.
    pub fn prefers_rendezvous(&self, data: *const u8, len: usize) -> bool {
        len >= self.pin_bytes || self.is_on_device(data, len)
    }

    /// Keys for a rendezvous on the rail numbered `rail`. With `None`, as under a low limit on
    /// locked memory, the payload goes through the ring. GPU memory never gives `None`.
    ///
    /// # Safety
    ///
    /// The memory may be used as `access` says until the result is dropped.
    pub unsafe fn pin(
        &self,
        (rail, device): (usize, &Arc<Device>),
        memory: Region,
        access: Access,
    ) -> Result<Option<Pinned>> {
        if self.is_on_device(memory.data, memory.len) {
            let Registered { keys, needs_flush, .. } = self.find(rail, memory.data, memory.len)?;
            return Ok(Some(Pinned { keys, needs_flush, _region: None }));
        }
        if memory.len < self.pin_bytes {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let region = unsafe { MemoryRegion::new(device, memory, access) }.ok();
        Ok(region.map(|it| Pinned { keys: it.keys(), needs_flush: false, _region: Some(it) }))
    }
}

/// Returns whether the memory is usable. A rail that refuses it loses GPUDirect.
fn pin_device_memory(entry: &mut Entry, rails: &mut [Rail], dma_buf: Option<(i32, u64)>) -> bool {
    if !rails.iter().any(|rail| rail.has_gpudirect) {
        // Only ring links can use it then, and their callers do not ask which rails have it.
        return rails.iter().enumerate().all(|(index, rail)| {
            let log = |cause: &_| log::info!("verbs: {} refuses GPU memory: {cause}", rail.name);
            entry.pin(index, rail, dma_buf).inspect_err(log).is_ok()
        });
    }
    let mut refusals = Vec::new();
    for (index, rail) in rails.iter_mut().enumerate().filter(|(_, rail)| rail.has_gpudirect) {
        if let Err(cause) = entry.pin(index, rail, dma_buf) {
            rail.has_gpudirect = false;
            refusals.push(format!("{} ({cause})", rail.name));
        }
    }
    if !refusals.is_empty() {
        log::warn!(
            "verbs cannot register GPU memory with {}, so links there go through host memory, \
             which is slower. GPUDirect needs dma-buf or the module nvidia-peermem, and enough \
             locked memory",
            refusals.join(", ")
        );
    }
    entry.keys.iter().any(Option::is_some)
}

#[cold]
fn unregistered() -> Error {
    Error::invalid(
        "a message's memory is not registered with the port of its verbs link",
        "register it before the link opens, and use GPU memory only where `direct` allows it",
    )
}
