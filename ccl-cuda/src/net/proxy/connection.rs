//! One link of a transport, between a kernel's outgoing and incoming queues.

use std::ptr::NonNull;

use ccl_core::transport::{Arrival, Borrow, Registration, Transport};
use ccl_core::{Error, ErrorKind, Link, Result, Router};

use super::{OpenRequest, Queue};

/// After a message either way, the link is polled on this many passes in a row.
const ACTIVE_PASSES: u32 = 256;

pub(super) struct Connection {
    pub link: Link,
    outgoing: Queue,
    incoming: Queue,
    /// These count messages, and wrap.
    sent: u32,
    flushed: u32,
    received: u32,
    /// Whether the transport still reads slots of the outgoing queue.
    is_borrowed: bool,
    /// A transport fills a target only if its length is right, and most chunks are like the last.
    likely_len: usize,
    /// Whether the incoming queue had no room at the last poll.
    is_full: bool,
    is_broken: bool,
    active_passes: u32,
    _registrations: [Option<Registration>; 2],
}

impl Connection {
    pub fn open(router: &mut Router, request: OpenRequest) -> Result<Self> {
        let OpenRequest { peer, channel, queues: [outgoing, incoming] } = request;
        let link = router.link(peer, channel)?;
        // SAFETY: the queues' memory outlives the connection.
        let mut register =
            |queue: &Queue| unsafe { router.transport(link).register(queue.region()) };
        Ok(Self {
            _registrations: [register(&outgoing)?, register(&incoming)?],
            link,
            outgoing,
            incoming,
            sent: 0,
            flushed: 0,
            received: 0,
            is_borrowed: false,
            likely_len: 0,
            is_full: false,
            is_broken: false,
            active_passes: ACTIVE_PASSES,
        })
    }

    pub fn is_active(&self) -> bool {
        self.active_passes > 0
    }

    /// Whether a kernel has sent a message, or made room for one.
    pub fn has_work(&self) -> bool {
        self.outgoing.peek(self.sent).is_some()
            || (self.is_full && self.incoming.has_room(self.received))
    }

    /// Passes on the kernel's next message, or else flushes. Says whether anything moved.
    pub fn send(&mut self, transport: &mut dyn Transport) -> Result<bool> {
        let id = self.link.id;
        let mut moved = false;
        if let Some((signature, len)) = self.outgoing.peek(self.sent) {
            let Some(slot) = transport.reserve(id, len)? else { return Ok(false) };
            let on_device = self.outgoing.payload_on_device(self.sent, len);
            let mut data = on_device.unwrap_or(self.outgoing.payload(self.sent));
            match transport.borrows(id, data.as_ptr(), len) {
                Borrow::No if on_device.is_some() => return Err(refuses_device_memory(transport)),
                Borrow::No => {
                    // SAFETY: both slots hold `len` bytes, and the kernel is done with its own.
                    unsafe { slot.copy_from_nonoverlapping(data, len) };
                    data = slot;
                }
                borrow => self.is_borrowed |= borrow != Borrow::Briefly,
            }
            // SAFETY: the kernel gets the slot back only once the transport has no more use for it.
            unsafe { transport.send(id, signature, data.as_ptr(), len) }?;
            self.sent = self.sent.wrapping_add(1);
            if !self.is_borrowed {
                self.outgoing.release(self.sent);
            }
            (moved, self.active_passes) = (true, ACTIVE_PASSES);
        }
        let is_due = self.flushed != self.sent && self.outgoing.peek(self.sent).is_none();
        if is_due && transport.flush(id)? {
            (moved, self.flushed, self.is_borrowed) = (true, self.sent, false);
            self.outgoing.mark_flushed(self.sent);
        }
        Ok(moved)
    }

    /// Hands the kernel the link's next message, and says whether there was one. A peer may leave
    /// when it is done, so an error here fails only a kernel that still expects a message.
    pub fn receive(&mut self, transport: &mut dyn Transport) -> bool {
        self.active_passes = self.active_passes.saturating_sub(1);
        self.is_full = !self.incoming.has_room(self.received);
        if self.is_broken || self.is_full {
            return false;
        }
        match self.fetch(transport) {
            Ok(None) => return false,
            Ok(Some(len)) => {
                self.received = self.received.wrapping_add(1);
                (self.likely_len, self.active_passes) = (len, ACTIVE_PASSES);
            }
            Err(error) => {
                log::info!("a link has closed: {error}");
                self.incoming.publish_broken(self.received);
                self.is_broken = true;
            }
        }
        true
    }

    /// Gets the next payload into its host or device slot, and publishes it. Returns its length.
    fn fetch(&self, transport: &mut dyn Transport) -> Result<Option<usize>> {
        let slot = self.incoming.payload(self.received);
        let on_device = self.incoming.payload_on_device(self.received, self.likely_len);
        let target = NonNull::slice_from_raw_parts(on_device.unwrap_or(slot), self.likely_len);
        // SAFETY: the slot is ours until it is published, and the target changes only after that.
        let arrival =
            unsafe { transport.receive(self.link.id, Some(target).filter(|it| !it.is_empty())) }?;
        let Some(Arrival { signature, data, len }) = arrival else { return Ok(None) };
        if len > self.incoming.slot_bytes {
            return Err(Error::garbled(self.link.peer as usize, "short enough for a GPU's queue"));
        }
        let is_in_target = data == target.as_ptr().cast();
        if !is_in_target {
            // SAFETY: the arrival holds `len` bytes, which fit the slot.
            unsafe { slot.as_ptr().copy_from_nonoverlapping(data, len) };
        }
        transport.release(self.link.id)?;
        self.incoming.publish(
            self.received,
            signature,
            len as u32,
            is_in_target && on_device.is_some(),
        );
        Ok(Some(len))
    }
}

#[cold]
fn refuses_device_memory(transport: &dyn Transport) -> Error {
    let problem = format_args!(
        "the transport {} has registered GPU memory, but cannot send from it",
        transport.name()
    );
    Error::new(ErrorKind::Unavailable, problem, "set NCCL_NET_GDR_LEVEL=LOC")
}
