//! The receiving half of a link.

use std::io;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use ccl_core::transport::{Arrival, Region};
use ccl_core::{Error, Result};

use super::{Link, READ, SCRATCH};
use crate::registry::Registry;
use crate::verbs::{Access, Pinned, QueuePair, Span};
use crate::window::{self, DEPTH, HEADER_BYTES, Header};

/// A message in the ring. The header is a copy, which the peer cannot change after its check.
#[derive(Clone, Copy)]
pub(super) struct Incoming {
    offset: usize,
    header: Header,
}

impl Incoming {
    fn is_lent(&self) -> bool {
        self.header.address != 0
    }
}

/// The way of the oldest message's payload to where the caller will find it.
pub(super) enum Fetch {
    NotBegun,
    /// `target` is `None` if the payload goes to the ring.
    Reading {
        to: *mut u8,
        target: Option<Arc<Pinned>>,
        on_device: bool,
    },
    /// A completion can overtake data on its way to a GPU. A read from the GPU cannot.
    Flushing {
        to: *mut u8,
        _target: Arc<Pinned>,
    },
    Done {
        at: *const u8,
    },
}

// SAFETY: the pointers are to the link's ring, or to a target that the caller has lent to it.
unsafe impl Send for Fetch {}

impl Link {
    /// Queues the message at `offset`, if the peer was entitled to write it.
    pub(super) fn take_message(&mut self, offset: usize) -> bool {
        if !window::fits(offset, 0) || self.arrivals.len() == DEPTH {
            return false;
        }
        // SAFETY: the offset is aligned and inside the ring, and any bytes make a header.
        let header = unsafe { self.rings.at(offset).cast::<Header>().read_volatile() };
        let fits = window::fits(offset, header.len as usize);
        self.arrivals.extend(fits.then_some(Incoming { offset, header }));
        fits
    }

    /// # Safety
    ///
    /// As for `Transport::receive`.
    pub unsafe fn receive(
        &mut self,
        registry: &Registry,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let Some(&message) = self.arrivals.front() else { return self.health().map(|()| None) };
        let (signature, len) = (message.header.signature, message.header.len as usize);
        if let Fetch::NotBegun = self.fetch {
            let target = target.filter(|target| target.len() == len);
            // SAFETY: the caller's promise.
            unsafe { self.begin_fetch(registry, message, target.map(|to| to.as_ptr().cast())) }?;
        }
        // A rank may exit once it has its message, and the lender must still learn of the read.
        let lender_knows = !self.owes_fetch_notice && self.notices_in_flight == 0;
        match self.fetch {
            Fetch::Done { at } if !message.is_lent() || lender_knows || self.is_ending() => {
                Ok(Some(Arrival { signature, data: at, len }))
            }
            _ => self.health().map(|()| None),
        }
    }

    /// # Safety
    ///
    /// `target` has the message's length, and is lent until the message has arrived.
    unsafe fn begin_fetch(
        &mut self,
        registry: &Registry,
        message: Incoming,
        target: Option<*mut u8>,
    ) -> Result<()> {
        let Header { len, key, address, .. } = message.header;
        let (len, in_ring) = (len as usize, self.rings.at(message.offset + HEADER_BYTES));
        let on_device = target.is_some_and(|target| registry.is_on_device(target, len));
        if !message.is_lent() && !on_device {
            self.fetch = Fetch::Done { at: in_ring };
            return Ok(());
        }
        self.health()?;
        let rail = (self.route.rail, &self.route.device);
        // SAFETY: the region is dropped before the arrival is reported, and by `close`.
        let pin =
            |to| Some((to, unsafe { registry.pin(rail, Region::host(to, len), Access::Target) }?));
        let (to, target) = target.and_then(pin).unzip();
        let to = to.unwrap_or(in_ring);
        let landing = target.as_deref().unwrap_or(&self.rings.pinned).local(to, len);
        self.fetch = Fetch::Reading { to, target, on_device };
        let (id, own_ring) = (self.request(READ), self.rings.pinned.remote(in_ring, len));
        // SAFETY: `self.fetch` keeps the landing place pinned until the read ends.
        let posted = unsafe {
            match message.is_lent() {
                true => {
                    self.pair().and_then(|pair| pair.read(id, Span { address, len, key }, landing))
                }
                false => self.loopback().and_then(|pair| pair.read(id, own_ring, landing)),
            }
        };
        self.check("post a read", posted)
    }

    pub(super) fn finish_read(&mut self) {
        let (to, flush) = match mem::replace(&mut self.fetch, Fetch::NotBegun) {
            Fetch::Reading { to, target, on_device } => {
                if self.arrivals.front().is_some_and(Incoming::is_lent) {
                    self.fetched = self.fetched.wrapping_add(1);
                    self.owes_fetch_notice = true;
                }
                (to, target.filter(|_| on_device))
            }
            Fetch::Flushing { to, .. } => (to, None),
            Fetch::NotBegun | Fetch::Done { .. } => unreachable!("reads are posted one at a time"),
        };
        let Some(target) = flush else { return self.fetch = Fetch::Done { at: to } };
        let (id, byte) = (self.request(READ), target.remote(to, 1));
        let scratch = self.rings.pinned.local(self.rings.at(SCRATCH), 1);
        self.fetch = Fetch::Flushing { to, _target: target };
        // SAFETY: the rings outlast the pair.
        if let Err(cause) = self.loopback().and_then(|pair| unsafe { pair.read(id, byte, scratch) })
        {
            self.note_fault(format_args!("cannot flush GPU memory: {cause}"));
        }
    }

    /// Whether the oldest message still needs the device.
    pub(super) fn is_fetching(&self) -> bool {
        matches!(self.fetch, Fetch::Reading { .. } | Fetch::Flushing { .. })
    }

    pub(super) fn abandon_fetch(&mut self) {
        if self.is_fetching() {
            self.fetch = Fetch::NotBegun;
        }
    }

    /// A pair joined to itself, by which the card reaches GPU memory for us.
    fn loopback(&mut self) -> io::Result<&QueuePair> {
        let pair = match self.loopback.take() {
            Some(pair) => pair,
            None => {
                let pair = QueuePair::new(&self.route.completions, &self.route.loopback)?;
                pair.connect(&self.route.loopback, pair.number(), 0)?;
                pair
            }
        };
        Ok(self.loopback.insert(pair))
    }

    /// A read that succeeded ended before its lender took the memory back, so this cannot fail
    /// for that reason.
    pub fn release(&mut self) -> Result<()> {
        let (Fetch::Done { .. }, Some(message)) = (&self.fetch, self.arrivals.front()) else {
            return Err(Error::invalid("no message is lent", "call receive first"));
        };
        self.credit.release(message.header.len as usize);
        self.arrivals.pop_front();
        self.fetch = Fetch::NotBegun;
        self.send_notice();
        Ok(())
    }
}
