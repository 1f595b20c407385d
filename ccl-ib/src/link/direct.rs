//! A direct link. The receiver *offers* each receive as it is posted, in a 16-byte send. The sender
//! answers the oldest offer with one RDMA write, whose immediate word is the message's length.
//!
//! Counts are totals, and number `n` uses slot `n % DEPTH`.

use std::io;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::DIRECT_DEPTH as DEPTH;
use ccl_core::{Error, Result};

use super::{Connection, Request, Route};
use crate::registry::Registry;
use crate::verbs::{BufferPart, Completion, LOOPBACK, Queues, Span};

/// Soft-RoCE allows no more. NICs allow far more than callers need.
pub const MAX_DIRECT_MESSAGE: usize = 8 << 20;

/// Only every `DEPTH`th offer has a completion, which frees those before it from the send queue.
const MAX_UNCOMPLETED_OFFERS: usize = 3 * DEPTH;
/// Each of the peer's offers and messages consumes a receive, and `DEPTH` of each can be under way.
pub const QUEUES: Queues =
    Queues { sends: DEPTH + MAX_UNCOMPLETED_OFFERS, receives: 2 * DEPTH, peer_reads: false };
const _: () = assert!(LOOPBACK.sends >= DEPTH);

/// The link's own memory, in units of an offer: one for each receive of the queue pair, those that
/// we send, and a target for flushing reads.
const OUTGOING: usize = QUEUES.receives;
const SCRATCH: usize = OUTGOING + DEPTH;

const RECEIVE: u8 = 0;
const MESSAGE: u8 = 1;
const OFFER: u8 = 2;
const FLUSH: u8 = 3;

/// Room for one message.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    address: u64,
    capacity: u32,
    key: u32,
}

#[derive(Clone, Copy, Default)]
struct Receive {
    offer: Offer,
    needs_flush: bool,
    state: State,
}

/// A receive's progress, with its message's length.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Waiting,
    Flushing(u32),
    Done(u32),
}

/// No count exceeds the one before it.
#[derive(Default)]
struct Sends {
    offers: [Offer; DEPTH],
    offered: usize,
    posted: usize,
    completed: usize,
    ended: usize,
    /// The length and room of the newest message, if it did not fit.
    overlong: Option<(usize, u32)>,
}

/// No count exceeds the one before it.
#[derive(Default)]
struct Receives {
    slots: [Receive; DEPTH],
    posted: usize,
    offered: usize,
    arrived: usize,
    ended: usize,
}

pub struct DirectLink {
    pub connection: Connection,
    memory: BufferPart,
    sends: Sends,
    receives: Receives,
    offers_completed: usize,
    /// Whether a call has returned the link's failure.
    has_failed: bool,
}

impl DirectLink {
    pub const MEMORY_BYTES: usize = ((SCRATCH + 1) * size_of::<Offer>()).next_multiple_of(64);

    /// `memory` has [`MEMORY_BYTES`](Self::MEMORY_BYTES). With `flushes`, the pair for that is made
    /// now, and not amid a message.
    pub fn new(route: Route, memory: BufferPart, flushes: bool) -> io::Result<Self> {
        let mut link = Self {
            connection: Connection::new(route, QUEUES, None)?,
            memory,
            sends: Sends::default(),
            receives: Receives::default(),
            offers_completed: 0,
            has_failed: false,
        };
        (0..QUEUES.receives).try_for_each(|slot| link.listen(slot))?;
        if flushes {
            link.connection.loopback()?;
        }
        Ok(link)
    }

    /// # Safety
    ///
    /// As for `Transport::post_send`.
    pub unsafe fn post_send(
        &mut self,
        registry: &Registry,
        data: *const u8,
        len: usize,
    ) -> Result<bool> {
        self.health()?;
        self.connection.check_peer()?;
        if !(1..=MAX_DIRECT_MESSAGE).contains(&len) {
            let problem = format_args!("a direct verbs link cannot send {len} bytes");
            return Err(Error::invalid(problem, format_args!("send 1 to {MAX_DIRECT_MESSAGE}")));
        }
        let Sends { offered, posted, ended, overlong, .. } = self.sends;
        if posted == offered || posted - ended == DEPTH || overlong.is_some() {
            return Ok(false);
        }
        let source = registry.find(self.connection.route.rail, data, len)?;
        let Offer { address, capacity, key } = self.sends.offers[posted % DEPTH];
        // Of a message that does not fit only the length is sent, so that both ends fail.
        let fits = len <= capacity as usize;
        self.sends.overlong = (!fits).then_some((len, capacity));
        self.sends.posted += 1;
        let from = source.keys.local(data, if fits { len } else { 0 });
        let (id, to) = (self.connection.request(0, MESSAGE), Span { address, len, key });
        // SAFETY: the caller's promise, and the pair is destroyed before a failure is reported.
        let written = (self.connection.pair())
            .and_then(|pair| unsafe { pair.write(id, from, to, len as u32, source.on_device) });
        self.connection.record("post a write", written);
        self.health().map(|()| true)
    }

    pub fn test_send(&mut self) -> Result<bool> {
        if self.sends.ended == self.sends.completed {
            return self.health().map(|()| false);
        }
        self.sends.ended += 1;
        Ok(true)
    }

    /// Receives are posted ahead, also to a peer that has sent its last message and left. So this
    /// leaves it to [`test_receive`](Self::test_receive) to be the first to report a failure.
    ///
    /// # Safety
    ///
    /// As for `Transport::post_receive`.
    pub unsafe fn post_receive(
        &mut self,
        registry: &Registry,
        data: *mut u8,
        capacity: usize,
    ) -> Result<bool> {
        if self.has_failed {
            self.health()?;
        }
        let Receives { posted, ended, .. } = self.receives;
        if posted - ended == DEPTH {
            return Ok(false);
        }
        let target = registry.find(self.connection.route.rail, data, capacity)?;
        let Span { address, len, key } = target.keys.remote(data, capacity.min(MAX_DIRECT_MESSAGE));
        let offer = Offer { address, capacity: len as u32, key };
        self.receives.slots[posted % DEPTH] =
            Receive { offer, needs_flush: target.needs_flush, state: State::Waiting };
        self.receives.posted += 1;
        self.send_offers();
        Ok(true)
    }

    pub fn test_receive(&mut self) -> Result<Option<usize>> {
        let Receives { arrived, ended, .. } = self.receives;
        match self.receives.slots[ended % DEPTH].state {
            State::Done(len) if ended < arrived => {
                self.receives.ended += 1;
                Ok(Some(len as usize))
            }
            // A flush does not need the peer, so it outlasts a failure.
            State::Flushing(_) => Ok(None),
            _ => self.health().map(|()| None),
        }
    }

    /// Offers the receives that the peer does not know of yet.
    pub(super) fn send_offers(&mut self) {
        while self.receives.offered < self.receives.posted
            && self.receives.offered - self.offers_completed < MAX_UNCOMPLETED_OFFERS
            && self.connection.is_peer_ready()
            && !self.connection.is_closing()
        {
            let slot = self.receives.offered % DEPTH;
            self.receives.offered += 1;
            let (id, from) = (self.connection.request(slot, OFFER), self.cell(OUTGOING + slot));
            // SAFETY: the cell is aligned, and outlasts the pair. The peer has answered the offer
            // that it held before.
            let sent = unsafe {
                (from.address as *mut Offer).write(self.receives.slots[slot].offer);
                self.connection.pair().and_then(|pair| pair.send(id, from, slot == DEPTH - 1))
            };
            self.connection.record("post a send", sent);
        }
    }

    pub(super) fn complete(&mut self, completion: &Completion) {
        let request = Request::of(completion);
        match request.kind() {
            FLUSH => return self.finish_flush(request.slot(), completion),
            _ if !self.connection.accepts(completion) => return,
            MESSAGE => self.finish_send(),
            OFFER => self.offers_completed += DEPTH,
            _ => {
                self.connection.on_traffic();
                match completion.immediate() {
                    Some(len) => self.take_message(len),
                    None => self.take_offer(request.slot()),
                }
                let posted = self.listen(request.slot());
                self.connection.record("post a receive", posted);
            }
        }
        self.send_offers();
    }

    fn finish_send(&mut self) {
        match self.sends.overlong {
            Some((len, capacity)) if self.sends.completed + 1 == self.sends.posted => {
                self.connection.record_overflow(len, capacity)
            }
            _ => self.sends.completed += 1,
        }
    }

    /// Nothing in an offer is trusted: the peer's NIC checks the address against the key.
    fn take_offer(&mut self, cell: usize) {
        if self.sends.offered - self.sends.posted == DEPTH {
            return self.connection.record_violation("offered too many receives");
        }
        // SAFETY: the cell is aligned, and any bytes make an offer.
        let offer = unsafe { (self.cell(cell).address as *const Offer).read_volatile() };
        self.sends.offers[self.sends.offered % DEPTH] = offer;
        self.sends.offered += 1;
    }

    fn take_message(&mut self, len: u32) {
        if self.receives.arrived == self.receives.offered {
            return self.connection.record_violation("sent a message that had no receive");
        }
        let slot = self.receives.arrived % DEPTH;
        let Receive { offer: Offer { address, capacity, key }, needs_flush, .. } =
            self.receives.slots[slot];
        if len == 0 {
            return self.connection.record_violation("sent an empty message");
        } else if len > capacity {
            return self.connection.record_overflow(len as usize, capacity);
        }
        self.receives.arrived += 1;
        if !needs_flush {
            return self.receives.slots[slot].state = State::Done(len);
        }
        // A completion can overtake data on its way to a GPU. A read from the GPU cannot.
        let last_byte = Span { address: address + u64::from(len) - 1, len: 1, key };
        let (id, to) =
            (self.connection.request(slot, FLUSH), Span { len: 1, ..self.cell(SCRATCH) });
        // SAFETY: the cell outlasts the pair.
        match self.connection.loopback().and_then(|pair| unsafe { pair.read(id, last_byte, to) }) {
            Ok(()) => self.receives.slots[slot].state = State::Flushing(len),
            failed => self.connection.record("flush GPU memory", failed),
        }
    }

    fn finish_flush(&mut self, slot: usize, completion: &Completion) {
        let state = &mut self.receives.slots[slot].state;
        *state = match (*state, completion.fault()) {
            (State::Flushing(len), None) => State::Done(len),
            (other, None) => other,
            (_, Some(fault)) => {
                self.connection.record_fault(format_args!("cannot flush GPU memory: {fault}"));
                State::Waiting
            }
        };
    }

    /// Posts a receive of the queue pair. An offer lands in `cell`, and a message leaves it alone.
    fn listen(&self, cell: usize) -> io::Result<()> {
        let id = self.connection.request(cell, RECEIVE);
        // SAFETY: the cell outlasts the pair.
        unsafe { self.connection.pair()?.post_receive(id, self.cell(cell)) }
    }

    fn cell(&self, index: usize) -> Span {
        self.memory.local(index * size_of::<Offer>(), size_of::<Offer>())
    }

    pub(super) fn is_drained(&self) -> bool {
        self.sends.completed == self.sends.posted
    }

    /// The link's failure, if it has one. The link is closed before the error is returned.
    #[inline]
    fn health(&mut self) -> Result<()> {
        let Some(failure) = self.connection.failure().cloned() else { return Ok(()) };
        self.connection.close();
        self.has_failed = true;
        Err(failure)
    }
}
