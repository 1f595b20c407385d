//! The [`Transport`] itself.

use std::ptr::NonNull;
use std::sync::Arc;

use ccl_core::transport::{Arrival, Borrow, Identity, LinkClass, LinkCost, LinkId, Transport};
use ccl_core::{Error, Result, Signature};

use crate::control::Note;
use crate::error::shm_error;
use crate::heap::SharedHeap;
use crate::link::{Link, Look};
use crate::mailbox::Mailbox;
use crate::ring::{Loan, MIN_STREAMED, Producer, Size, Sleeper};
use crate::sender::Sender;

/// Below this, a copy through the ring is done before a loan would be back.
const MIN_MAPPED_LOAN: usize = 4 << 10;
/// After this many sends or receives in a row, the rank is taken to be one end of a stream.
const ONE_WAY_RUN: i32 = 24;
/// A caller that never sleeps still has to notice a death, so look this often while nothing moves.
const IDLE_POLLS_PER_LOOK: u32 = 1024;

/// Links to the ranks on this host, through shared memory.
pub struct ShmTransport {
    mailbox: Mailbox,
    heap: SharedHeap,
    size: Size,
    links: Vec<Link>,
    dirty_links: Vec<LinkId>,
    /// Links that may have loans out.
    lending_links: Vec<LinkId>,
    /// Whether the caller is about to sleep, so that every "not yet" must ask for a wake-up.
    is_armed: bool,
    needs_notes: bool,
    idle_polls: u32,
    /// How many messages in a row were sent, or if negative received.
    run: i32,
}

impl ShmTransport {
    /// Starts to listen for the peers of `identity`. Buffers from `heap` are sent without a copy.
    pub fn new(identity: &Identity, heap: &SharedHeap) -> Result<Self> {
        Ok(Self {
            mailbox: Mailbox::new(identity.clone())?,
            heap: heap.clone(),
            size: Size::among(identity.size),
            links: Vec::new(),
            dirty_links: Vec::new(),
            lending_links: Vec::new(),
            is_armed: false,
            needs_notes: false,
            idle_polls: 0,
            run: 0,
        })
    }

    fn socket_name<'a>(&self, address: &'a [u8]) -> Option<&'a [u8]> {
        address.strip_prefix(&self.mailbox.identity.host)
    }

    /// Notes that the peer has something new to see on `id`.
    #[inline]
    fn touch(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].is_dirty, true) {
            self.dirty_links.push(id);
        }
    }

    #[inline]
    fn moved(&mut self, id: LinkId, is_visible: bool) {
        if is_visible {
            self.touch(id);
        }
        self.is_armed = false;
        self.idle_polls = 0;
    }

    /// For an `attempt` on the outgoing ring of `id` that has failed. If the caller is about to
    /// sleep, it is made again after asking for a wake-up.
    #[inline(never)]
    fn retry_outgoing<T>(
        &mut self,
        id: LinkId,
        attempt: impl FnOnce(&mut Sender) -> Option<T>,
    ) -> Result<Option<T>> {
        let link = &mut self.links[id];
        let mut outcome = None;
        if self.is_armed {
            link.outgoing.ring.own_sleeper().announce();
            outcome = attempt(&mut link.outgoing);
        }
        if outcome.is_none() {
            self.mailbox.peers[link.peer].check_present()?;
        }
        Ok(outcome)
    }

    /// [`Transport::receive`], in all cases.
    #[inline(never)]
    unsafe fn look(
        &mut self,
        id: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let link = &mut self.links[id];
        let peer = &mut self.mailbox.peers[link.peer];
        // SAFETY: the caller vouches for the target.
        let mut look = unsafe { link.look(peer, target)? };
        let was_refused = matches!(look, Look::Refused);
        if self.is_armed
            && matches!(look, Look::Empty | Look::Refused)
            && let Some(ring) = &link.incoming
        {
            ring.own_sleeper().announce();
            // SAFETY: as above.
            look = unsafe { link.look(peer, target)? };
        }
        if let Look::Arrived(arrival) = look {
            return Ok(Some(arrival));
        }
        peer.check_present()?;
        self.needs_notes |= matches!(look, Look::NeedsNotes);
        if was_refused || matches!(look, Look::Refused) {
            self.touch(id);
        }
        Ok(None)
    }

    /// The loan of the `len` bytes at `data`, if they are in a buffer that the peer can map.
    fn mapped_loan(&mut self, id: LinkId, data: *const u8, len: usize) -> Result<Option<Loan>> {
        let link = &self.links[id];
        let Some(region) = self.heap.find(data, len) else { return Ok(None) };
        let loan = Loan::Mapped { region: region.id, offset: (data.addr() - region.start) as u64 };
        if !link.outgoing.ring.may_lend(loan) || !self.mailbox.peers[link.peer].share(&region)? {
            return Ok(None);
        }
        self.mailbox.posted(link.peer);
        Ok(Some(loan))
    }

    #[inline(never)]
    fn copy_refused_loans(&mut self) {
        for at in (0..self.lending_links.len()).rev() {
            let id = self.lending_links[at];
            let outgoing = &mut self.links[id].outgoing.ring;
            if !outgoing.has_loans() {
                self.lending_links.swap_remove(at);
                continue;
            }
            // A refusal must wake this rank, whatever else it waits for.
            if self.is_armed {
                outgoing.own_sleeper().announce();
            }
            if outgoing.copy_refused_loans() {
                self.touch(id);
            }
        }
    }

    #[inline]
    fn wake_peers(&mut self) -> Result<()> {
        Sleeper::settle();
        while let Some(id) = self.dirty_links.pop() {
            let link = &mut self.links[id];
            link.is_dirty = false;
            if link.take_sleeper() {
                self.mailbox.peers[link.peer].ring_doorbell()?;
            }
        }
        Ok(())
    }
}

// SAFETY: slots and payloads are in rings, which stay mapped as long as the transport, in a bounce
// buffer that is not resized while it is lent, or in a peer's buffer that its link keeps mapped.
// None of that memory can shrink, and every offset from a peer is checked. Loans are read by this
// rank only until they are revoked, and a target is written only inside `receive`.
unsafe impl Transport for ShmTransport {
    fn name(&self) -> &str {
        "shm"
    }

    fn address(&self) -> Vec<u8> {
        [&self.mailbox.identity.host, self.mailbox.name.as_bytes()].concat()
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
        let index = self.mailbox.open(peer, name)?;
        let (ring, memory) =
            Producer::create(self.size).map_err(|it| shm_error("make a ring", it))?;
        let note = Note::new(Note::RING, channel.into());
        self.mailbox.peers[index].post(note, Some(Arc::new(memory)))?;
        self.mailbox.posted(index);
        self.links.push(Link::new(index, channel, ring));
        Ok(self.links.len() - 1)
    }

    #[inline(always)]
    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        if len > self.size.max_message() {
            return Err(too_long(len, self.size.max_message()));
        }
        self.mailbox.peers[self.links[link].peer].check_present()?;
        match self.links[link].outgoing.reserve(len) {
            None => self.retry_outgoing(link, |ring| NonNull::new(ring.reserve(len)?)),
            slot => Ok(slot.and_then(NonNull::new)),
        }
    }

    #[inline(always)]
    fn borrows(&self, link: LinkId, data: *const u8, len: usize) -> Borrow {
        if len < MIN_STREAMED {
            return Borrow::No;
        }
        let is_remote = self.links[link].outgoing.wants_loan(data, len);
        let is_mapped = || len >= MIN_MAPPED_LOAN && self.heap.find(data, len).is_some();
        if is_remote || is_mapped() { Borrow::UntilFlushed } else { Borrow::Briefly }
    }

    #[inline(always)]
    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        let mapped = if len < MIN_MAPPED_LOAN { None } else { self.mapped_loan(link, data, len)? };
        // In an exchange, the answer can travel while this message does.
        if self.run < 0
            && let Some(ring) = &self.links[link].incoming
        {
            ring.read_ahead(0);
        }
        let outgoing = &mut self.links[link].outgoing;
        // SAFETY: the caller keeps the memory as `borrows` asked.
        unsafe {
            match mapped {
                Some(loan) => outgoing.lend(signature, data, len, loan),
                None => outgoing.send(signature, data, len, self.run >= ONE_WAY_RUN),
            }
        }
        if outgoing.ring.has_loans() && !self.lending_links.contains(&link) {
            self.lending_links.push(link);
        }
        self.run = self.run.clamp(0, ONE_WAY_RUN) + 1;
        self.moved(link, true);
        Ok(())
    }

    #[inline(always)]
    unsafe fn receive(
        &mut self,
        id: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        match self.links[id].glance() {
            Some(Look::Arrived(arrival)) => Ok(Some(arrival)),
            Some(Look::Empty) if !self.is_armed => {
                self.mailbox.peers[self.links[id].peer].check_present().map(|()| None)
            }
            // SAFETY: passed on from the caller.
            _ => unsafe { self.look(id, target) },
        }
    }

    #[inline(always)]
    fn release(&mut self, id: LinkId) -> Result<()> {
        let link = &mut self.links[id];
        self.run = self.run.clamp(-ONE_WAY_RUN, 0) - 1;
        let is_visible = link.release(&self.mailbox.peers, self.run < -ONE_WAY_RUN)?;
        self.moved(id, is_visible);
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self, link: LinkId) -> Result<bool> {
        let is_flushed = self.links[link].outgoing.is_flushed()
            || self.retry_outgoing(link, |ring| ring.is_flushed().then_some(()))?.is_some();
        let peer = || &self.mailbox.peers[self.links[link].peer];
        Ok(is_flushed && !(self.mailbox.has_chores() && peer().has_waiting_notes()))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<()> {
        if !self.lending_links.is_empty() {
            self.copy_refused_loans();
        }
        if !self.dirty_links.is_empty() {
            self.wake_peers()?;
        }
        self.idle_polls += 1;
        let is_due = self.idle_polls >= IDLE_POLLS_PER_LOOK;
        // Once armed, notes stay in their sockets: there they keep the descriptor readable.
        if (std::mem::take(&mut self.needs_notes) || is_due || self.mailbox.has_chores())
            && !self.is_armed
        {
            self.idle_polls = 0;
            self.mailbox.collect()?;
        } else if is_due {
            // The caller is polling after all.
            self.is_armed = false;
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        self.mailbox.collect()?;
        self.is_armed = true;
        self.idle_polls = 0;
        Ok((!self.mailbox.has_chores()).then(|| self.mailbox.descriptor()))
    }

    fn cancel(&mut self) {
        self.links.iter_mut().for_each(|link| link.outgoing.ring.revoke());
    }
}

#[cold]
fn too_long(len: usize, limit: usize) -> Error {
    let remedy = format_args!("send at most {limit}");
    Error::invalid(format_args!("a message has {len} bytes"), remedy)
}
