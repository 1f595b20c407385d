//! The receiving half of a ring link.

use std::mem;
use std::ptr::NonNull;

use ccl_core::transport::{Arrival, Region};
use ccl_core::{Error, Result};

use super::{READ, RingLink, SCRATCH};
use crate::registry::{Pinned, Registry};
use crate::verbs::{Access, Span};
use crate::window::{self, DEPTH, HEADER_BYTES, Header};

/// A message in the ring. The header is a copy, which the peer cannot change after its check.
#[derive(Clone, Copy)]
pub(super) struct Incoming {
    offset: usize,
    header: Header,
}

impl Incoming {
    fn is_rendezvous(&self) -> bool {
        self.header.address != 0
    }
}

/// The progress of the oldest message's payload to its destination.
pub(super) enum Fetch {
    NotBegun,
    /// `target` is `None` if the payload goes to the ring.
    Reading {
        to: *mut u8,
        target: Option<Pinned>,
    },
    /// A completion can overtake data on its way to a GPU. A read from the GPU cannot.
    Flushing {
        to: *mut u8,
    },
    Done {
        at: *const u8,
    },
}

// SAFETY: the pointers are to the link's ring, or to a target that the caller has given it.
unsafe impl Send for Fetch {}

impl RingLink {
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
        // A rank may exit once it has its message, so first acknowledge the read to the sender.
        let is_acknowledged = !self.owes_read_ack && self.updates_in_flight == 0;
        match self.fetch {
            Fetch::Done { at }
                if !message.is_rendezvous() || is_acknowledged || self.connection.is_closing() =>
            {
                Ok(Some(Arrival { signature, data: at, len }))
            }
            _ => self.health().map(|()| None),
        }
    }

    /// # Safety
    ///
    /// `target` has the message's length, and stays writable until the message has arrived.
    unsafe fn begin_fetch(
        &mut self,
        registry: &Registry,
        message: Incoming,
        target: Option<*mut u8>,
    ) -> Result<()> {
        let Header { len, key, address, .. } = message.header;
        let (len, in_ring) = (len as usize, self.rings.at(message.offset + HEADER_BYTES));
        let on_device = target.is_some_and(|target| registry.is_on_device(target, len));
        if !message.is_rendezvous() && !on_device {
            self.fetch = Fetch::Done { at: in_ring };
            return Ok(());
        }
        self.health()?;
        let route = &self.connection.route;
        let rail = (route.rail, &route.device);
        // SAFETY: the result is dropped before the arrival is reported, and by `close`.
        let pin = |to| unsafe { registry.pin(rail, Region::host(to, len), Access::Target) };
        let pinned = target.map(pin).transpose()?.flatten();
        let (to, target) = target.zip(pinned).unzip();
        let to = to.unwrap_or(in_ring);
        let destination = target.as_ref().map_or(self.rings.keys, |it| it.keys).local(to, len);
        self.fetch = Fetch::Reading { to, target };
        let id = self.connection.request(0, READ);
        let (pair, source) = match message.is_rendezvous() {
            true => (self.connection.pair(), Span { address, len, key }),
            false => (self.connection.loopback(), self.rings.keys.remote(in_ring, len)),
        };
        // SAFETY: `self.fetch` keeps the destination pinned until the read ends.
        let posted = pair.and_then(|pair| unsafe { pair.read(id, source, destination) });
        self.check("post a read", posted)
    }

    pub(super) fn finish_read(&mut self) {
        let (to, flush) = match mem::replace(&mut self.fetch, Fetch::NotBegun) {
            Fetch::Reading { to, target } => {
                if self.arrivals.front().is_some_and(Incoming::is_rendezvous) {
                    self.fetched = self.fetched.wrapping_add(1);
                    self.owes_read_ack = true;
                }
                (to, target.filter(|target| target.needs_flush))
            }
            Fetch::Flushing { to } => (to, None),
            Fetch::NotBegun | Fetch::Done { .. } => unreachable!("reads are posted one at a time"),
        };
        let Some(target) = flush else { return self.fetch = Fetch::Done { at: to } };
        let (id, byte) = (self.connection.request(0, READ), target.keys.remote(to, 1));
        let scratch = self.rings.keys.local(self.rings.at(SCRATCH), 1);
        self.fetch = Fetch::Flushing { to };
        // SAFETY: the rings outlast the pair.
        let posted =
            self.connection.loopback().and_then(|pair| unsafe { pair.read(id, byte, scratch) });
        self.connection.record("flush GPU memory", posted);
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

    /// Never fails because the sender cancelled: a read that succeeded ended before the sender
    /// deregistered its memory.
    pub fn release(&mut self) -> Result<()> {
        let (Fetch::Done { .. }, Some(message)) = (&self.fetch, self.arrivals.front()) else {
            return Err(Error::invalid("no message has been received", "call receive first"));
        };
        self.credit.release(message.header.len as usize);
        self.arrivals.pop_front();
        self.fetch = Fetch::NotBegun;
        self.send_credit_update();
        Ok(())
    }
}
