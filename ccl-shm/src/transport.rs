//! The [`Transport`] itself.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ccl_core::transport::{Arrival, Borrow, Identity, LinkClass, LinkCost, LinkId, Transport};
use ccl_core::{Error, Result, Signature};

use crate::heap::SharedHeap;
use crate::link::{Link, Look};
use crate::mailbox::Mailbox;
use crate::ring::{Loan, MAX_MESSAGE, Producer};
use crate::socket::Note;
use crate::system_error;

/// Below this, a copy through the ring is done before a loan would be back.
const MIN_MAPPED_LOAN: usize = 4 << 10;
/// Below this, two copies cost less than the system call that saves one.
const MIN_REMOTE_LOAN: usize = 64 << 10;
/// A caller that never sleeps still has to notice a death, so look this often while nothing moves.
const IDLE_POLLS_PER_LOOK: u32 = 1024;

/// Links to the ranks on this host, through shared memory.
pub struct ShmTransport {
    mailbox: Mailbox,
    heap: SharedHeap,
    links: Vec<Link>,
    dirty_links: Vec<LinkId>,
    /// Links that may have loans out.
    lending_links: Vec<LinkId>,
    /// Whether the caller is about to sleep, so that every "not yet" must ask for a wake-up.
    is_armed: bool,
    needs_notes: bool,
    idle_polls: u32,
}

impl ShmTransport {
    /// Starts to listen for the peers of `identity`. Buffers from `heap` are sent without a copy.
    pub fn new(identity: &Identity, heap: &SharedHeap) -> Result<Self> {
        Ok(Self {
            mailbox: Mailbox::new(identity.clone())?,
            heap: heap.clone(),
            links: Vec::new(),
            dirty_links: Vec::new(),
            lending_links: Vec::new(),
            is_armed: false,
            needs_notes: false,
            idle_polls: 0,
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
    fn moved(&mut self, id: LinkId) {
        self.touch(id);
        self.is_armed = false;
        self.idle_polls = 0;
    }

    /// Runs `attempt` on the outgoing ring of `id`, and again after asking for a wake-up if the
    /// caller is about to sleep.
    #[inline]
    fn try_outgoing<T>(
        &mut self,
        id: LinkId,
        mut attempt: impl FnMut(&mut Producer) -> Option<T>,
    ) -> Result<Option<T>> {
        let link = &mut self.links[id];
        let mut outcome = attempt(&mut link.outgoing);
        if outcome.is_none() && self.is_armed {
            link.outgoing.own_sleeper().announce();
            outcome = attempt(&mut link.outgoing);
        }
        if outcome.is_none() {
            self.mailbox.peers[link.peer].check_present()?;
        }
        Ok(outcome)
    }

    /// How to lend the `len` bytes at `data` on `id`, if at all.
    fn loan(&mut self, id: LinkId, data: *const u8, len: usize) -> Result<Option<Loan>> {
        let link = &self.links[id];
        if let Some(region) = self.heap.find(data, len) {
            let offset = (data.addr() - region.start) as u64;
            let loan = Loan::Mapped { region: region.id, offset };
            if link.outgoing.may_lend(loan) && self.mailbox.peers[link.peer].share(&region)? {
                self.mailbox.posted(link.peer);
                return Ok(Some(loan));
            }
        }
        let loan = Loan::Remote { address: data.addr() as u64 };
        Ok((len >= MIN_REMOTE_LOAN && link.outgoing.may_lend(loan)).then_some(loan))
    }

    fn copy_refused_loans(&mut self) {
        for at in (0..self.lending_links.len()).rev() {
            let id = self.lending_links[at];
            let outgoing = &mut self.links[id].outgoing;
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
        // One fence serves all changes since the last call; see `Sleeper::announce`.
        fence(Ordering::SeqCst);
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
        cost.max_message = MAX_MESSAGE as u32;
        cost.best_message = 64 << 10;
        Some(cost)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let name = self.socket_name(address);
        let name = name.ok_or_else(|| Error::garbled(peer, "an address on this host"))?;
        let index = self.mailbox.open(peer, name)?;
        let (ring, memory) = Producer::create().map_err(|it| system_error("make a ring", it))?;
        let note = Note::new(Note::RING, channel.into());
        self.mailbox.peers[index].post(note, Some(Arc::new(memory)))?;
        self.mailbox.posted(index);
        self.links.push(Link::new(index, channel, ring));
        Ok(self.links.len() - 1)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        if len > MAX_MESSAGE {
            let remedy = format_args!("send at most {MAX_MESSAGE}");
            return Err(Error::invalid(format_args!("a message has {len} bytes"), remedy));
        }
        self.mailbox.peers[self.links[link].peer].check_present()?;
        self.try_outgoing(link, |ring| NonNull::new(ring.reserve(len)?))
    }

    fn borrows(&self, link: LinkId, data: *const u8, len: usize) -> Borrow {
        let remote = Loan::Remote { address: 0 };
        let is_worth_it = (len >= MIN_REMOTE_LOAN && self.links[link].outgoing.may_lend(remote))
            || (len >= MIN_MAPPED_LOAN && self.heap.find(data, len).is_some());
        if is_worth_it { Borrow::UntilFlushed } else { Borrow::No }
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        if self.links[link].outgoing.is_slot(data, len) {
            self.links[link].outgoing.send(signature, len);
        } else if let Some(loan) = self.loan(link, data, len)? {
            // SAFETY: the caller keeps the memory as it is until the link is flushed.
            unsafe { self.links[link].outgoing.lend(signature, data, len, loan) };
            if !self.lending_links.contains(&link) {
                self.lending_links.push(link);
            }
        } else if let Some(slot) = self.links[link].outgoing.reserve(len) {
            // The peer has refused loans since `borrows` was asked.
            // SAFETY: the caller vouches for `data`, and the slot holds `len` bytes.
            unsafe { std::ptr::copy_nonoverlapping(data, slot, len) };
            self.links[link].outgoing.send(signature, len);
        }
        self.moved(link);
        Ok(())
    }

    unsafe fn receive(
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

    fn release(&mut self, id: LinkId) -> Result<()> {
        let link = &mut self.links[id];
        link.release(&self.mailbox.peers[link.peer])?;
        self.moved(id);
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        let is_flushed = self.try_outgoing(link, |ring| ring.is_flushed().then_some(()))?.is_some();
        Ok(is_flushed && !self.mailbox.peers[self.links[link].peer].has_waiting_notes())
    }

    fn progress(&mut self) -> Result<()> {
        self.copy_refused_loans();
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
        self.links.iter_mut().for_each(|link| link.outgoing.revoke());
    }
}
