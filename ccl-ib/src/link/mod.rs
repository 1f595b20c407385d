//! One link: its queue pair and rings, its handshake and its teardown.

mod receive;
mod send;

use std::collections::VecDeque;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::LinkId;
use ccl_core::{Error, ErrorKind, Result};

use crate::verbs::{
    Buffer, Completion, CompletionQueue, Device, MemoryRegion, Path, QueuePair, RECEIVE_DEPTH,
    SEND_DEPTH, Span,
};
use crate::window::{Credit, DEPTH, Immediate, RING_BYTES, Window};
use receive::{Fetch, Incoming};

/// The ring that the peer writes to, the one that we write from, and a page for flushing reads.
pub const RINGS_BYTES: usize = 2 * RING_BYTES + 4096;
const SEND_RING: usize = RING_BYTES;
const SCRATCH: usize = 2 * RING_BYTES;

/// The limit on credit updates in flight: writes that carry only the immediate word. The rest of
/// the send queue is for messages and one read.
const MAX_CREDIT_UPDATES: usize = SEND_DEPTH - DEPTH - 1;
// A message consumes one posted receive at the peer, and up to two here: for the acknowledgement of
// its read, and for its credit.
const _: () = assert!(RECEIVE_DEPTH >= 3 * DEPTH);

/// The low bits of a work request's id. The rest is its link.
const KIND_BITS: u32 = 2;
const RECEIVE: u64 = 0;
const MESSAGE: u64 = 1;
const CREDIT_UPDATE: u64 = 2;
const READ: u64 = 3;

/// The link that a completion belongs to.
pub fn owner(completion: &Completion) -> LinkId {
    (completion.id() >> KIND_BITS) as LinkId
}

/// A link's handshake message, which travels over the side channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Handshake {
    pub channel: u8,
    /// 0 offers the queue pair and ring below; 1 says that the sender's pair can now receive.
    pub ready: u8,
    pub reserved: u16,
    pub queue_pair: u32,
    /// Both ends' values, combined, give the initial packet sequence number.
    pub nonce: u32,
    pub ring_key: u32,
    pub ring_address: u64,
}

/// The peer, ports and queues of a link.
pub struct Route {
    pub peer: usize,
    pub channel: u8,
    pub rail: usize,
    pub device: Arc<Device>,
    pub completions: Arc<CompletionQueue>,
    pub path: Path,
    /// From the local port to itself.
    pub loopback: Path,
    /// Both ports, for errors.
    pub description: String,
}

pub struct Link {
    // The queue pairs come first, so that they are destroyed before the memory that they use.
    pair: Option<QueuePair>,
    loopback: Option<QueuePair>,
    id: LinkId,
    pub route: Route,
    rings: Buffer,
    nonce: u32,
    peer_ring: Option<Span>,
    peer_ready: bool,
    /// Set once the peer has disconnected. It becomes the failure when our last writes have
    /// completed.
    disconnection: Option<Error>,
    failure: Option<Error>,

    window: Window,
    /// The offset and length of the next message.
    reserved: Option<(usize, usize)>,
    /// Rendezvous payloads that the peer has yet to read, oldest first.
    rendezvous: VecDeque<Arc<MemoryRegion>>,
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

impl Link {
    pub fn new(id: LinkId, route: Route) -> io::Result<Self> {
        let rings = Buffer::new(&route.device, RINGS_BYTES)?;
        let link = Self {
            pair: Some(QueuePair::new(&route.completions, &route.path)?),
            loopback: None,
            id,
            route,
            rings,
            nonce: RandomState::new().hash_one(id) as u32,
            peer_ring: None,
            peer_ready: false,
            disconnection: None,
            failure: None,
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
        (0..RECEIVE_DEPTH).try_for_each(|_| link.pair()?.post_receive(link.request(RECEIVE)))?;
        Ok(link)
    }

    /// What the peer needs in order to connect to this end.
    pub fn offer(&self) -> Handshake {
        let ring = self.rings.pinned.remote(self.rings.at(0), RING_BYTES);
        Handshake {
            channel: self.route.channel,
            queue_pair: self.pair.as_ref().map_or(0, QueuePair::number),
            nonce: self.nonce,
            ring_key: ring.key,
            ring_address: ring.address,
            ..Handshake::default()
        }
    }

    /// Handles a handshake message, and returns the reply. Nothing is written until the peer is
    /// ready: it may be arbitrarily late, and a NIC gives up after a few retries.
    pub fn on_handshake(&mut self, handshake: Handshake) -> Option<Handshake> {
        match (handshake.ready, self.peer_ring) {
            (0, None) => {
                // A random initial sequence number rejects packets meant for an earlier queue pair
                // of the same number.
                let start = (self.nonce ^ handshake.nonce) & 0xff_ffff;
                let path = &self.route.path;
                let connected =
                    self.pair().and_then(|pair| pair.connect(path, handshake.queue_pair, start));
                self.check("connect its queue pair", connected).ok()?;
                let (address, key) = (handshake.ring_address, handshake.ring_key);
                self.peer_ring = Some(Span { address, len: RING_BYTES, key });
                return Some(Handshake {
                    channel: self.route.channel,
                    ready: 1,
                    ..Handshake::default()
                });
            }
            (1, Some(_)) => self.peer_ready = true,
            _ => {
                self.record_violation("opened a link out of turn");
                self.close();
            }
        }
        self.send_credit_update();
        None
    }

    pub fn is_opening(&self) -> bool {
        !self.peer_ready && self.failure.is_none()
    }

    pub fn complete(&mut self, completion: &Completion) {
        let violated = self.failure.as_ref().is_some_and(|f| f.kind() == ErrorKind::Protocol);
        if self.pair.is_none() || violated {
            return;
        }
        if let Some(fault) = completion.fault() {
            return self.record_fault(fault);
        }
        match completion.id() & ((1 << KIND_BITS) - 1) {
            MESSAGE => self.window.on_written(),
            CREDIT_UPDATE => self.updates_in_flight -= 1,
            READ => self.finish_read(),
            _ => match completion.immediate() {
                Some(word) => self.take_write(bytemuck::cast(word)),
                None => self.record_violation("sent a write without its immediate word"),
            },
        }
        self.send_credit_update();
    }

    fn take_write(&mut self, immediate: Immediate) {
        // A write can overtake the handshake message that says that the peer is ready.
        self.peer_ready = self.peer_ring.is_some();
        if !self.take_counts(immediate) {
            return self.record_violation("returned more credit than it had");
        }
        if immediate.offset().is_some_and(|offset| !self.take_message(offset)) {
            return self.record_violation("wrote a message outside its credit");
        }
        if let Err(cause) = self.pair().and_then(|pair| pair.post_receive(self.request(RECEIVE))) {
            self.record_fault(format_args!("cannot post a receive: {cause}"));
        }
    }

    /// Sends a credit update, if the peer could be waiting for one.
    fn send_credit_update(&mut self) {
        let due = self.owes_read_ack || self.credit.is_due();
        if due
            && self.peer_ready
            && self.updates_in_flight < MAX_CREDIT_UPDATES
            && !self.is_closing()
        {
            self.owes_read_ack = false;
            self.updates_in_flight += 1;
            if let Err(cause) = self.write(CREDIT_UPDATE, None, 0) {
                self.record_fault(format_args!("cannot post a write: {cause}"));
            }
        }
    }

    /// Writes `len` bytes at `offset` in our ring to the same place in the peer's.
    fn write(&mut self, kind: u64, offset: Option<usize>, len: usize) -> io::Result<()> {
        let immediate = Immediate::new(offset, self.credit.grant(), self.fetched);
        let (offset, ring) =
            (offset.unwrap_or(0), self.peer_ring.ok_or(io::ErrorKind::NotConnected)?);
        let from = self.rings.pinned.local(self.rings.at(SEND_RING + offset), len);
        let to = Span { address: ring.address.wrapping_add(offset as u64), ..ring };
        // SAFETY: the rings outlast the pair.
        unsafe { self.pair()?.write(self.request(kind), from, to, bytemuck::cast(immediate)) }
    }

    fn request(&self, kind: u64) -> u64 {
        (self.id as u64) << KIND_BITS | kind
    }

    fn pair(&self) -> io::Result<&QueuePair> {
        Ok(self.pair.as_ref().ok_or(io::ErrorKind::NotConnected)?)
    }

    fn is_closing(&self) -> bool {
        self.failure.is_some() || self.disconnection.is_some()
    }

    /// Whether the peer's NIC has acknowledged all that we sent.
    pub fn is_drained(&self) -> bool {
        self.window.unwritten() == 0 && !self.is_fetching()
    }

    pub fn on_disconnection(&mut self, disconnection: Error) {
        self.disconnection.get_or_insert(disconnection);
    }

    /// Moves the queue pair to the error state after a disconnection. Drain the completions next,
    /// then call [`close`](Self::close).
    pub fn halt(&mut self) {
        self.failure = self.failure.take().or_else(|| self.disconnection.clone());
        let _ = self.pair().and_then(QueuePair::halt);
    }

    pub fn must_close(&self) -> bool {
        self.failure.is_some() && self.pair.is_some()
    }

    /// Ends the NIC's access to the caller's memory. The rings stay, as the caller may still point
    /// into them.
    pub fn close(&mut self) {
        (self.pair, self.loopback) = (None, None);
        self.rendezvous_lost |= !self.rendezvous.is_empty();
        self.rendezvous.clear();
        self.abandon_fetch();
    }

    /// The link's failure, if it has one. The link is closed before the error is returned.
    fn health(&mut self) -> Result<()> {
        let Some(failure) = self.failure.clone() else { return Ok(()) };
        self.close();
        Err(failure)
    }

    fn check(&mut self, action: &str, result: io::Result<()>) -> Result<()> {
        if let Err(cause) = result {
            self.record_fault(format_args!("cannot {action}: {cause}"));
        }
        self.health()
    }

    #[cold]
    fn record_fault(&mut self, fault: impl Display) {
        let Route { peer, description, .. } = &self.route;
        self.failure.get_or_insert_with(|| {
            self.disconnection.clone().unwrap_or_else(|| {
                Error::new(
                    ErrorKind::PeerLost,
                    format_args!("the verbs link to rank {peer} ({description}) failed: {fault}"),
                    "check that the rank is alive and that these ports can reach each other; \
                     NCCL_IB_HCA and NCCL_IB_GID_INDEX choose others",
                )
                .with_peer(*peer)
            })
        });
    }

    #[cold]
    fn record_violation(&mut self, violation: &str) {
        let peer = self.route.peer;
        let problem = format_args!("rank {peer} {violation} over verbs");
        let error = Error::new(ErrorKind::Protocol, problem, "run one version of ccl on all ranks");
        self.failure = Some(error.with_peer(peer));
    }
}
