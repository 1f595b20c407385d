//! A ring link, with a ring of registered memory at each end. An *eager* message is an RDMA write
//! into the receiver's ring, and its credit returns when it is released. In a *rendezvous* only the
//! header is written, and the receiver fetches the payload with an RDMA read.

mod receive;
mod send;

use std::collections::VecDeque;
use std::io;

use ccl_core::Result;

use super::{Connection, Request, Route};
use crate::registry::Pinned;
use crate::verbs::{Access, Buffer, Completion, Queues, Span};
use crate::window::{Credit, DEPTH, Immediate, RING_BYTES, Window};
use receive::{Fetch, Incoming};

/// The ring that the peer writes to, the one that we write from, and a page for flushing reads.
pub const RINGS_BYTES: usize = 2 * RING_BYTES + 4096;
const SEND_RING: usize = RING_BYTES;
const SCRATCH: usize = 2 * RING_BYTES;

pub const QUEUES: Queues = Queues { sends: 64, receives: 64, peer_reads: true };
/// The limit on credit updates in flight: writes that carry only the immediate word. The rest of
/// the send queue is for messages and one read.
const MAX_CREDIT_UPDATES: usize = QUEUES.sends - DEPTH - 1;
// A message consumes one posted receive at the peer, and up to two here: for the acknowledgement of
// its read, and for its credit.
const _: () = assert!(QUEUES.receives >= 3 * DEPTH);

const RECEIVE: u8 = 0;
const MESSAGE: u8 = 1;
const CREDIT_UPDATE: u8 = 2;
const READ: u8 = 3;

pub struct RingLink {
    pub connection: Connection,
    rings: Buffer,

    window: Window,
    /// The offset and length of the next message.
    reserved: Option<(usize, usize)>,
    /// Rendezvous payloads that the peer has yet to read, oldest first.
    rendezvous: VecDeque<Pinned>,
    rendezvous_completed: u8,
    rendezvous_lost: bool,

    arrivals: VecDeque<Incoming>,
    /// The state of the oldest arrival's payload.
    fetch: Fetch,
    credit: Credit,
    fetched: u8,
    owes_read_ack: bool,
    updates_in_flight: usize,
}

impl RingLink {
    pub fn new(route: Route) -> io::Result<Self> {
        let rings = Buffer::new(&route.device, RINGS_BYTES, Access::Shared)?;
        let ring = rings.keys.remote(rings.at(0), RING_BYTES);
        let link = Self {
            connection: Connection::new(route, QUEUES, Some(ring))?,
            rings,
            window: Window::default(),
            reserved: None,
            rendezvous: VecDeque::new(),
            rendezvous_completed: 0,
            rendezvous_lost: false,
            arrivals: VecDeque::with_capacity(DEPTH),
            fetch: Fetch::NotBegun,
            credit: Credit::default(),
            fetched: 0,
            owes_read_ack: false,
            updates_in_flight: 0,
        };
        (0..QUEUES.receives).try_for_each(|_| link.listen())?;
        Ok(link)
    }

    pub(super) fn complete(&mut self, completion: &Completion) {
        if !self.connection.accepts(completion) {
            return;
        }
        match Request::of(completion).kind() {
            MESSAGE => self.window.on_written(),
            CREDIT_UPDATE => self.updates_in_flight -= 1,
            READ => self.finish_read(),
            _ => match completion.immediate() {
                Some(word) => self.take_write(bytemuck::cast(word)),
                None => self.connection.record_violation("sent a write without its immediate word"),
            },
        }
        self.send_credit_update();
    }

    fn take_write(&mut self, immediate: Immediate) {
        self.connection.on_traffic();
        if !self.take_counts(immediate) {
            return self.connection.record_violation("returned more credit than it had");
        }
        if immediate.offset().is_some_and(|offset| !self.take_message(offset)) {
            return self.connection.record_violation("wrote a message outside its credit");
        }
        let posted = self.listen();
        self.connection.record("post a receive", posted);
    }

    /// Posts a receive, which one of the peer's writes consumes.
    fn listen(&self) -> io::Result<()> {
        let id = self.connection.request(0, RECEIVE);
        // SAFETY: the request names no memory.
        unsafe { self.connection.pair()?.post_receive(id, Span::default()) }
    }

    /// Sends a credit update, if the peer could be waiting for one.
    pub(super) fn send_credit_update(&mut self) {
        let due = self.owes_read_ack || self.credit.is_due();
        if due
            && self.connection.is_peer_ready()
            && self.updates_in_flight < MAX_CREDIT_UPDATES
            && !self.connection.is_closing()
        {
            self.owes_read_ack = false;
            self.updates_in_flight += 1;
            let posted = self.write(CREDIT_UPDATE, None, 0);
            self.connection.record("post a write", posted);
        }
    }

    /// Writes `len` bytes at `offset` in our ring to the same place in the peer's.
    fn write(&mut self, kind: u8, offset: Option<usize>, len: usize) -> io::Result<()> {
        let immediate = bytemuck::cast(Immediate::new(offset, self.credit.grant(), self.fetched));
        let (id, offset) = (self.connection.request(0, kind), offset.unwrap_or(0));
        let from = self.rings.keys.local(self.rings.at(SEND_RING + offset), len);
        let to = self.connection.peer_ring(offset, len)?;
        // SAFETY: the rings outlast the pair.
        unsafe { self.connection.pair()?.write(id, from, to, immediate, false) }
    }

    pub(super) fn is_drained(&self) -> bool {
        self.window.unwritten() == 0 && !self.is_fetching()
    }

    /// Ends the NIC's access to the caller's memory. The rings stay, as the caller may still point
    /// into them.
    pub(super) fn close(&mut self) {
        self.connection.close();
        self.connection.close_loopback();
        self.rendezvous_lost |= !self.rendezvous.is_empty();
        self.rendezvous.clear();
        self.abandon_fetch();
    }

    /// The link's failure, if it has one. The link is closed before the error is returned.
    fn health(&mut self) -> Result<()> {
        let Some(failure) = self.connection.failure().cloned() else { return Ok(()) };
        self.close();
        Err(failure)
    }

    fn check(&mut self, action: &str, result: io::Result<()>) -> Result<()> {
        self.connection.record(action, result);
        self.health()
    }
}
