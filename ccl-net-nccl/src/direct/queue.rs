//! One direction of a direct link: its registered regions, and its requests in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::transport::{DIRECT_DEPTH, Region};
use ccl_core::{Error, Result};

use crate::comm::{Comm, MemoryHandle, Request};
use crate::errors::{DRAIN_TIMEOUT, LONGEST_POLL, attribute_mismatch};

/// Plugins must take 32 requests on a connection.
pub const MAX_REQUESTS: usize = 2 * DIRECT_DEPTH;

/// A region, as one connection has registered it.
pub struct Registered {
    /// The region's number, or `None` once the caller has dropped its registration.
    id: Option<u64>,
    addresses: Range<usize>,
    needs_flush: bool,
    handle: MemoryHandle,
}

impl Registered {
    /// # Safety
    ///
    /// As for [`MemoryHandle::new`].
    pub unsafe fn new(comm: &Arc<Comm>, id: u64, region: &Region) -> Result<Self> {
        let start = region.data.expose_provenance();
        // SAFETY: the caller's promise.
        let handle = unsafe { MemoryHandle::new(comm, region) }?;
        let (addresses, needs_flush) = (start..start + region.len, region.needs_flush);
        Ok(Self { id: Some(id), addresses, needs_flush, handle })
    }
}

/// A posted send or receive.
struct Transfer {
    /// Once a receive has arrived, this is its flush, if that is still in flight.
    request: Option<Request>,
    /// An index into [`Queue::regions`].
    region: usize,
    address: usize,
    /// Until a receive has arrived, this is its capacity.
    len: usize,
}

/// After a failure, the plugin is asked only about flushes.
#[derive(Default)]
pub struct Queue {
    regions: Vec<Registered>,
    pub comm: Option<Arc<Comm>>,
    /// Oldest first.
    transfers: VecDeque<Transfer>,
    /// How many of the oldest transfers are receives that have arrived.
    arrived: usize,
    /// All that the plugin has accepted so far.
    pub posted: u64,
    pub failure: Option<Error>,
    /// After the peer has gone: the last poll, and the polling time since the last completion.
    drain: Option<(Instant, Duration)>,
}

impl Queue {
    pub fn new(comm: Arc<Comm>) -> Self {
        let transfers = VecDeque::with_capacity(MAX_REQUESTS);
        Self { comm: Some(comm), transfers, ..Self::default() }
    }

    pub fn add_region(&mut self, region: Registered) {
        self.regions.push(region);
    }

    /// Takes out the region `id`, for the caller to deregister. One that a transfer still uses
    /// stays registered until the connection closes.
    pub fn remove_region(&mut self, id: u64) -> Option<Registered> {
        let index = self.regions.iter().position(|region| region.id == Some(id))?;
        self.regions[index].id = None;
        if self.transfers.iter().any(|transfer| transfer.region == index) {
            return None;
        }
        self.transfers.iter_mut().for_each(|it| it.region -= usize::from(it.region > index));
        Some(self.regions.remove(index))
    }

    /// The index of the region that holds the `len` bytes at `address`.
    #[inline]
    pub fn find_region(&self, address: usize, len: usize) -> Option<usize> {
        self.regions.iter().position(|Registered { id, addresses, .. }| {
            addresses.contains(&address) && len <= addresses.end - address && id.is_some()
        })
    }

    /// The index and first address of some region.
    pub fn any_region(&self) -> Option<(usize, usize)> {
        let index = self.regions.iter().position(|region| region.id.is_some())?;
        Some((index, self.regions[index].addresses.start))
    }

    pub fn len(&self) -> usize {
        self.transfers.len()
    }

    /// Whether the plugin has no request that could still complete.
    pub fn is_idle(&self) -> bool {
        self.failure.is_some() || self.transfers.iter().all(|transfer| transfer.request.is_none())
    }

    /// Posts a send or a receive, if the plugin takes it.
    ///
    /// # Safety
    ///
    /// `start` is [`MemoryHandle::send`] or [`MemoryHandle::receive`], whose rules the bytes meet.
    #[inline]
    pub unsafe fn post(
        &mut self,
        start: unsafe fn(&MemoryHandle, *mut u8, usize) -> Result<Option<Request>>,
        (region, address): (usize, usize),
        len: usize,
    ) -> bool {
        if self.transfers.len() == MAX_REQUESTS || self.failure.is_some() {
            return false;
        }
        // SAFETY: the caller's promise.
        let result = unsafe { start(&self.regions[region].handle, pointer(address), len) };
        let request @ Some(_) = self.check(result) else { return false };
        self.transfers.push_back(Transfer { request, region, address, len });
        self.posted += 1;
        true
    }

    /// Ends the oldest send if it has completed, and returns its length.
    #[inline]
    pub fn finish_send(&mut self) -> Option<usize> {
        self.test_transfer(0)?;
        self.transfers.pop_front().map(|send| send.len)
    }

    /// Ends the oldest receive if it has arrived and been flushed, and returns its length.
    #[inline]
    pub fn finish_receive(&mut self, peer: usize) -> Option<usize> {
        if self.arrived == 0 && !self.test_arrival(peer) {
            return None;
        }
        if !self.test_flush(0) {
            // The next flush overlaps with this one.
            self.test_arrival(peer);
            return None;
        }
        self.arrived -= 1;
        self.transfers.pop_front().map(|receive| receive.len)
    }

    /// Completes what receives it can, and leaves them in the queue.
    pub fn poll_receives(&mut self, peer: usize) {
        while self.test_arrival(peer) {}
        _ = (0..self.arrived).all(|index| self.test_flush(index));
    }

    /// Whether a receive has arrived, so that [`finish_receive`](Self::finish_receive) will end it.
    #[inline]
    pub fn has_arrival(&self) -> bool {
        self.arrived > 0
    }

    /// Counts a poll that found nothing after the peer had gone. Returns whether to give up.
    #[cold]
    pub fn is_drained(&mut self) -> bool {
        let now = Instant::now();
        let (last, idle) = self.drain.unwrap_or((now, Duration::ZERO));
        let idle = idle + LONGEST_POLL.min(now - last);
        self.drain = Some((now, idle));
        idle > DRAIN_TIMEOUT
    }

    /// Tests the oldest receive that has not arrived, and starts its flush if it now has.
    #[inline]
    fn test_arrival(&mut self, peer: usize) -> bool {
        let Some(len) = self.test_transfer(self.arrived) else {
            self.failure.iter_mut().for_each(|failure| attribute_mismatch(peer, failure));
            return false;
        };
        let receive = &mut self.transfers[self.arrived];
        let Ok(len) = usize::try_from(len) else {
            self.failure = Some(Error::garbled(peer, "a message with a length"));
            return false;
        };
        if len > receive.len {
            self.failure = Some(Error::overflow(peer, len, receive.len));
            return false;
        }
        receive.len = len;
        let region = &self.regions[receive.region];
        if region.needs_flush && len > 0 {
            // SAFETY: the bytes are those of a receive that the caller has not got back.
            match unsafe { region.handle.flush(pointer(receive.address), len) } {
                Ok(request) => receive.request = request,
                Err(failure) => {
                    self.failure = Some(failure);
                    return false;
                }
            }
        }
        self.arrived += 1;
        true
    }

    #[inline]
    fn test_transfer(&mut self, index: usize) -> Option<i32> {
        if self.failure.is_some() {
            return None;
        }
        let result = self.test(index);
        self.check(result)
    }

    /// Whether the receive at `index`, which has arrived, has been flushed.
    #[inline]
    fn test_flush(&mut self, index: usize) -> bool {
        if self.transfers[index].request.is_none() {
            return true;
        }
        let result = self.test(index).inspect_err(|_| self.arrived = index);
        self.check(result).is_some()
    }

    #[inline]
    fn test(&mut self, index: usize) -> Result<Option<i32>> {
        let Some(transfer) = self.transfers.get_mut(index) else { return Ok(None) };
        let Some(request) = transfer.request else { return Ok(None) };
        // SAFETY: the request is forgotten once it has completed, and not reached after a failure.
        let len = unsafe { self.regions[transfer.region].handle.test(request) }?;
        if len.is_some() {
            (transfer.request, self.drain) = (None, None);
        }
        Ok(len)
    }

    #[inline]
    fn check<T>(&mut self, result: Result<Option<T>>) -> Option<T> {
        result.unwrap_or_else(|failure| {
            self.failure.get_or_insert(failure);
            None
        })
    }
}

fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}
