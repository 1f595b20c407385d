//! The [`Transport`] implementation.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use ccl_core::transport::{Arrival, Borrow, Identity, LinkClass, LinkCost, LinkId, Transport};
use ccl_core::{Error, Result, Signature};

use crate::control::ControlMessage;
use crate::control_sockets::ControlSockets;
use crate::error::shm_error;
use crate::heap::SharedHeap;
use crate::link::{Link, Polled};
use crate::reclaim::Reclaimer;
use crate::ring::{MIN_STREAMED, Producer, Rendezvous, RingSize, SleepFlag};

/// Below this, a copy through the ring is done before a rendezvous would complete.
const MIN_MAPPED_RENDEZVOUS: usize = 4 << 10;
/// After this many sends or receives in a row, the rank is taken to be one end of a stream.
const ONE_WAY_STREAK: i32 = 24;
/// A caller that never sleeps still has to notice a death, so poll the sockets this often while
/// nothing moves.
const IDLE_POLLS_PER_SOCKET_POLL: u32 = 1024;

/// Links to the ranks on this host, through shared memory.
#[doc(alias = "SHM")]
pub struct ShmTransport {
    sockets: ControlSockets,
    heap: SharedHeap,
    size: RingSize,
    links: Vec<Link>,
    reclaimer: Reclaimer,
    dirty_links: Vec<LinkId>,
    /// Links that may have outstanding rendezvous.
    rendezvous_links: Vec<LinkId>,
    /// Whether the caller is about to sleep, so that every "not yet" must ask for a wake-up.
    is_armed: bool,
    needs_descriptor: bool,
    idle_polls: u32,
    /// How many messages in a row were sent, or if negative received.
    streak: i32,
}

impl ShmTransport {
    /// Starts to listen for the peers of `identity`. Buffers from `heap` are sent without a copy.
    pub fn new(identity: &Identity, heap: &SharedHeap) -> Result<Self> {
        Ok(Self {
            sockets: ControlSockets::new(identity.clone())?,
            heap: heap.clone(),
            size: RingSize::for_ranks(identity.size),
            links: Vec::new(),
            reclaimer: Reclaimer::new(identity.size),
            dirty_links: Vec::new(),
            rendezvous_links: Vec::new(),
            is_armed: false,
            needs_descriptor: false,
            idle_polls: 0,
            streak: 0,
        })
    }

    /// Sets how long a link may wait to open while this user has too many descriptors in transit.
    /// That is 30 s otherwise, and never under 5 s.
    #[must_use]
    pub fn with_transit_timeout(mut self, timeout: Duration) -> Self {
        self.sockets.transit_timeout = timeout;
        self
    }

    fn socket_name<'a>(&self, address: &'a [u8]) -> Option<&'a [u8]> {
        address.strip_prefix(&self.sockets.identity.host)
    }

    /// Records that the peer may need a wake-up for link `id`.
    #[inline]
    fn mark_dirty(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].is_dirty, true) {
            self.dirty_links.push(id);
        }
    }

    #[inline]
    fn record_progress(&mut self, id: LinkId, is_visible: bool) {
        if is_visible {
            self.mark_dirty(id);
        }
        self.is_armed = false;
        self.idle_polls = 0;
    }

    /// The slow path of [`Transport::reserve`].
    #[inline(never)]
    fn reserve_slow(&mut self, id: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        let attempt = |this: &mut Self| {
            let outgoing = &mut this.links[id].outgoing;
            outgoing.ring.make_room(len, &mut this.reclaimer.budget);
            outgoing.reserve(len).and_then(NonNull::new)
        };
        let slot = self.or_retry(id, attempt)?;
        self.reclaimer.run(&mut self.links);
        Ok(slot)
    }

    /// Makes an `attempt` on the outgoing ring of `id`. If it fails and the caller is about to
    /// sleep, this requests a wake-up and tries once more.
    #[inline(never)]
    fn or_retry<T>(
        &mut self,
        id: LinkId,
        attempt: impl Fn(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut outcome = attempt(self);
        if outcome.is_none() && self.is_armed {
            self.links[id].outgoing.ring.own_sleep_flag().set();
            outcome = attempt(self);
        }
        if outcome.is_none() {
            self.sockets.peers[self.links[id].peer].check_alive()?;
        }
        Ok(outcome)
    }

    /// The slow path of [`Transport::receive`].
    #[inline(never)]
    unsafe fn receive_slow(
        &mut self,
        id: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let link = &mut self.links[id];
        let peer = &mut self.sockets.peers[link.peer];
        // SAFETY: the caller vouches for the target.
        let mut polled = unsafe { link.poll(peer, target)? };
        let was_rejected = matches!(polled, Polled::Rejected);
        if self.is_armed
            && matches!(polled, Polled::Empty | Polled::Rejected)
            && let Some(ring) = &link.incoming
        {
            ring.own_sleep_flag().set();
            // SAFETY: as above.
            polled = unsafe { link.poll(peer, target)? };
        }
        if let Polled::Arrived(arrival) = polled {
            return Ok(Some(arrival));
        }
        peer.check_alive()?;
        self.needs_descriptor |= matches!(polled, Polled::NeedsDescriptor);
        if was_rejected || matches!(polled, Polled::Rejected) {
            self.mark_dirty(id);
        }
        Ok(None)
    }

    /// The rendezvous for the `len` bytes at `data`, if they are in a buffer that the peer can map.
    fn mapped_rendezvous(
        &mut self,
        id: LinkId,
        data: *const u8,
        len: usize,
    ) -> Result<Option<Rendezvous>> {
        let link = &self.links[id];
        let Some(region) = self.heap.find(data, len) else { return Ok(None) };
        let rendezvous =
            Rendezvous::Mapped { region: region.id, offset: (data.addr() - region.start) as u64 };
        if !link.outgoing.ring.allows_rendezvous(rendezvous)
            || !self.sockets.peers[link.peer].share(&region)?
        {
            return Ok(None);
        }
        self.sockets.posted(link.peer);
        Ok(Some(rendezvous))
    }

    #[inline(never)]
    fn resend_rejected(&mut self) {
        for at in (0..self.rendezvous_links.len()).rev() {
            let id = self.rendezvous_links[at];
            let outgoing = &mut self.links[id].outgoing.ring;
            if !outgoing.has_rendezvous() {
                self.rendezvous_links.swap_remove(at);
                continue;
            }
            // A rejection must wake this rank, whatever else it waits for.
            if self.is_armed {
                outgoing.own_sleep_flag().set();
            }
            if outgoing.resend_rejected() {
                self.mark_dirty(id);
            }
        }
    }

    #[inline]
    fn wake_peers(&mut self) -> Result<()> {
        SleepFlag::fence();
        while let Some(id) = self.dirty_links.pop() {
            let link = &mut self.links[id];
            link.is_dirty = false;
            if link.take_sleep_flags() {
                self.sockets.peers[link.peer].ring_doorbell()?;
            }
        }
        Ok(())
    }
}

// SAFETY: slots and payloads are in rings, which stay mapped as long as the transport, in a bounce
// buffer that is not resized before its message is released, or in a peer's buffer that its link
// keeps mapped. None of that memory can shrink, and every offset from a peer is checked. This rank
// reads a rendezvous payload only until it is revoked, and writes a target only inside `receive`.
unsafe impl Transport for ShmTransport {
    fn name(&self) -> &str {
        "shm"
    }

    fn address(&self) -> Vec<u8> {
        [&self.sockets.identity.host, self.sockets.name.as_bytes()].concat()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.socket_name(address)?;
        let mut cost = LinkCost::typical(LinkClass::HostMemory);
        cost.max_message = self.size.max_message() as u32;
        cost.best_message = cost.max_message;
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let name = self.socket_name(address);
        let name = name.ok_or_else(|| Error::garbled(peer, "an address on this host"))?;
        let index = self.sockets.open(peer, name)?;
        let (ring, memory) =
            Producer::create(self.size).map_err(|it| shm_error("make a ring", it))?;
        let message = ControlMessage::new(ControlMessage::RING, channel.into());
        self.sockets.peers[index].post(message, Some(Arc::new(memory)))?;
        self.sockets.posted(index);
        self.links.push(Link::new(index, channel, ring));
        Ok(self.links.len() - 1)
    }

    #[inline(always)]
    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        if len > self.size.max_message() {
            return Err(too_long(len, self.size.max_message()));
        }
        self.sockets.peers[self.links[link].peer].check_alive()?;
        match self.links[link].outgoing.reserve(len) {
            None => self.reserve_slow(link, len),
            slot => Ok(slot.and_then(NonNull::new)),
        }
    }

    #[inline(always)]
    fn borrows(&self, link: LinkId, data: *const u8, len: usize) -> Borrow {
        if len < MIN_STREAMED {
            return Borrow::No;
        }
        let is_cma = self.links[link].outgoing.wants_rendezvous(data, len);
        let is_mapped = || len >= MIN_MAPPED_RENDEZVOUS && self.heap.find(data, len).is_some();
        if is_cma || is_mapped() { Borrow::UntilFlushed } else { Borrow::Briefly }
    }

    #[inline(always)]
    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        let mapped = if len < MIN_MAPPED_RENDEZVOUS {
            None
        } else {
            self.mapped_rendezvous(link, data, len)?
        };
        // In an exchange, prefetch the reply while this message is on its way.
        if self.streak < 0
            && let Some(ring) = &self.links[link].incoming
        {
            ring.read_ahead(0);
        }
        let outgoing = &mut self.links[link].outgoing;
        // SAFETY: the caller keeps the memory as `borrows` asked.
        unsafe {
            match mapped {
                Some(rendezvous) => outgoing.send_rendezvous(signature, data, len, rendezvous),
                None => outgoing.send(signature, data, len, self.streak >= ONE_WAY_STREAK),
            }
        }
        if outgoing.ring.has_rendezvous() && !self.rendezvous_links.contains(&link) {
            self.rendezvous_links.push(link);
        }
        self.links[link].last_used = self.reclaimer.count_sent(len);
        self.streak = self.streak.clamp(0, ONE_WAY_STREAK) + 1;
        self.record_progress(link, true);
        Ok(())
    }

    #[inline(always)]
    unsafe fn receive(
        &mut self,
        id: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        match self.links[id].poll_eager() {
            Some(Polled::Arrived(arrival)) => Ok(Some(arrival)),
            Some(Polled::Empty) if !self.is_armed => {
                self.sockets.peers[self.links[id].peer].check_alive().map(|()| None)
            }
            // SAFETY: passed on from the caller.
            _ => unsafe { self.receive_slow(id, target) },
        }
    }

    #[inline(always)]
    fn release(&mut self, id: LinkId) -> Result<()> {
        let link = &mut self.links[id];
        self.streak = self.streak.clamp(-ONE_WAY_STREAK, 0) - 1;
        let is_visible = link.release(&self.sockets.peers, self.streak < -ONE_WAY_STREAK)?;
        self.record_progress(id, is_visible);
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self, link: LinkId) -> Result<bool> {
        let attempt = |this: &mut Self| this.links[link].outgoing.is_flushed().then_some(());
        let is_flushed = attempt(self).is_some() || self.or_retry(link, attempt)?.is_some();
        let peer = || &self.sockets.peers[self.links[link].peer];
        Ok(is_flushed && !(self.sockets.has_deferred_work() && peer().has_queued_messages()))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        if !self.rendezvous_links.is_empty() {
            self.resend_rejected();
        }
        if !self.dirty_links.is_empty() {
            self.wake_peers()?;
        }
        self.idle_polls += 1;
        let is_due = self.idle_polls >= IDLE_POLLS_PER_SOCKET_POLL;
        // Once armed, control messages stay unread, so that they keep the descriptor readable.
        if (std::mem::take(&mut self.needs_descriptor)
            || is_due
            || self.sockets.has_deferred_work())
            && !self.is_armed
        {
            self.idle_polls = 0;
            self.sockets.poll()?;
        } else if is_due {
            // The caller is polling after all.
            self.is_armed = false;
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        self.sockets.poll()?;
        self.is_armed = true;
        self.idle_polls = 0;
        Ok((!self.sockets.has_deferred_work()).then(|| self.sockets.descriptor()))
    }

    fn cancel(&mut self) {
        self.links.iter_mut().for_each(|link| link.outgoing.ring.revoke());
        // A communicator that has failed may be kept for long, beside the one that replaces it.
        self.sockets.drain();
    }

    fn maintain(&mut self) -> bool {
        self.sockets.drain()
    }
}

#[cold]
fn too_long(len: usize, limit: usize) -> Error {
    let remedy = format_args!("send at most {limit}");
    Error::invalid(format_args!("a message has {len} bytes"), remedy)
}
