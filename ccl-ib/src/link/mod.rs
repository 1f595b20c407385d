//! One link: its queue pair, its rings, how it opens and how it ends.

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
    Buffer, Completion, CompletionQueue, Device, Path, Pinned, QueuePair, RECEIVE_DEPTH,
    SEND_DEPTH, Span,
};
use crate::window::{Credit, DEPTH, Immediate, RING_BYTES, Window};
use receive::{Fetch, Incoming};

/// The ring that the peer writes to, the one that we write from, and a page for flushing reads.
pub const RINGS_BYTES: usize = 2 * RING_BYTES + 4096;
const SEND_RING: usize = RING_BYTES;
const SCRATCH: usize = 2 * RING_BYTES;

/// Writes that carry only counts. The rest of the send queue is for messages and one read.
const MAX_NOTICES: usize = SEND_DEPTH - DEPTH - 1;
// Each message can cost the peer a receive for itself, and us one each for its fetch and release.
const _: () = assert!(RECEIVE_DEPTH >= 3 * DEPTH);

/// The low bits of a work request's id. The rest is its link.
const KIND_BITS: u32 = 2;
const RECEIVE: u64 = 0;
const MESSAGE: u64 = 1;
const NOTICE: u64 = 2;
const READ: u64 = 3;

/// The link that a completion belongs to.
pub fn owner(completion: &Completion) -> LinkId {
    (completion.id() >> KIND_BITS) as LinkId
}

/// What the ends of a link tell each other over the side channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub channel: u8,
    /// 0 offers the queue pair and ring below; 1 says that the sender's pair can now receive.
    pub ready: u8,
    pub reserved: u16,
    pub queue_pair: u32,
    /// Both ends' values, combined, give the first packet number.
    pub nonce: u32,
    pub ring_key: u32,
    pub ring_address: u64,
}

/// Where a link runs.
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
    // The pairs come first, so that they are gone before the memory that they use.
    pair: Option<QueuePair>,
    loopback: Option<QueuePair>,
    id: LinkId,
    pub route: Route,
    rings: Buffer,
    nonce: u32,
    peer_ring: Option<Span>,
    peer_ready: bool,
    /// Set once the peer has left. It becomes the failure when our last writes have ended.
    departure: Option<Error>,
    failure: Option<Error>,

    window: Window,
    /// The offset and length of the next message.
    reserved: Option<(usize, usize)>,
    /// Payloads that the peer has yet to read, oldest first.
    loans: VecDeque<Arc<Pinned>>,
    loans_returned: u8,
    loans_lost: bool,

    arrivals: VecDeque<Incoming>,
    /// How far the oldest arrival has come.
    fetch: Fetch,
    credit: Credit,
    fetched: u8,
    owes_fetch_notice: bool,
    notices_in_flight: usize,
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
            departure: None,
            failure: None,
            window: Window::default(),
            reserved: None,
            loans: VecDeque::new(),
            loans_returned: 0,
            loans_lost: false,
            arrivals: VecDeque::with_capacity(DEPTH),
            fetch: Fetch::NotBegun,
            credit: Credit::default(),
            fetched: 0,
            owes_fetch_notice: false,
            notices_in_flight: 0,
        };
        (0..RECEIVE_DEPTH).try_for_each(|_| link.pair()?.expect(link.request(RECEIVE)))?;
        Ok(link)
    }

    /// What the peer needs in order to join this end.
    pub fn offer(&self) -> Frame {
        let ring = self.rings.pinned.remote(self.rings.at(0), RING_BYTES);
        Frame {
            channel: self.route.channel,
            queue_pair: self.pair.as_ref().map_or(0, QueuePair::number),
            nonce: self.nonce,
            ring_key: ring.key,
            ring_address: ring.address,
            ..Frame::default()
        }
    }

    /// Takes a frame from the peer, and gives the reply. Nothing is sent until the peer says that
    /// it is ready: it may be arbitrarily late, and a card gives up after a few retries.
    pub fn hear(&mut self, frame: Frame) -> Option<Frame> {
        match (frame.ready, self.peer_ring) {
            (0, None) => {
                // A random start keeps out packets meant for an earlier pair of the same number.
                let start = (self.nonce ^ frame.nonce) & 0xff_ffff;
                let path = &self.route.path;
                let joined =
                    self.pair().and_then(|pair| pair.connect(path, frame.queue_pair, start));
                self.check("join its queue pair", joined).ok()?;
                let (address, key) = (frame.ring_address, frame.ring_key);
                self.peer_ring = Some(Span { address, len: RING_BYTES, key });
                return Some(Frame { channel: self.route.channel, ready: 1, ..Frame::default() });
            }
            (1, Some(_)) => self.peer_ready = true,
            _ => {
                self.note_violation("opened a link out of turn");
                self.close();
            }
        }
        self.send_notice();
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
            return self.note_fault(fault);
        }
        match completion.id() & ((1 << KIND_BITS) - 1) {
            MESSAGE => self.window.note_written(),
            NOTICE => self.notices_in_flight -= 1,
            READ => self.finish_read(),
            _ => match completion.immediate() {
                Some(word) => self.take_write(bytemuck::cast(word)),
                None => self.note_violation("sent a write without its immediate word"),
            },
        }
        self.send_notice();
    }

    fn take_write(&mut self, immediate: Immediate) {
        // A write can overtake the frame that says so.
        self.peer_ready = self.peer_ring.is_some();
        if !self.take_counts(immediate) {
            return self.note_violation("returned more credit than it had");
        }
        if immediate.offset().is_some_and(|offset| !self.take_message(offset)) {
            return self.note_violation("wrote a message outside its credit");
        }
        if let Err(cause) = self.pair().and_then(|pair| pair.expect(self.request(RECEIVE))) {
            self.note_fault(format_args!("cannot post a receive: {cause}"));
        }
    }

    /// Tells the peer our counts, if it could be waiting for them.
    fn send_notice(&mut self) {
        let due = self.owes_fetch_notice || self.credit.is_due();
        if due && self.peer_ready && self.notices_in_flight < MAX_NOTICES && !self.is_ending() {
            self.owes_fetch_notice = false;
            self.notices_in_flight += 1;
            if let Err(cause) = self.write(NOTICE, None, 0) {
                self.note_fault(format_args!("cannot post a write: {cause}"));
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

    fn is_ending(&self) -> bool {
        self.failure.is_some() || self.departure.is_some()
    }

    /// Whether the peer's card has acknowledged all that we sent.
    pub fn is_quiet(&self) -> bool {
        self.window.unwritten() == 0 && !self.is_fetching()
    }

    pub fn note_departure(&mut self, departure: Error) {
        self.departure.get_or_insert(departure);
    }

    /// Makes the departure final. Take the last completions next, then call [`close`](Self::close).
    pub fn halt(&mut self) {
        self.failure = self.failure.take().or_else(|| self.departure.clone());
        let _ = self.pair().and_then(QueuePair::halt);
    }

    pub fn must_close(&self) -> bool {
        self.failure.is_some() && self.pair.is_some()
    }

    /// Takes all of the caller's memory back from the device. The rings stay, as they may be lent.
    pub fn close(&mut self) {
        (self.pair, self.loopback) = (None, None);
        self.loans_lost |= !self.loans.is_empty();
        self.loans.clear();
        self.abandon_fetch();
    }

    /// The link's failure, if it has one. It is closed before the caller hears of that.
    fn health(&mut self) -> Result<()> {
        let Some(failure) = self.failure.clone() else { return Ok(()) };
        self.close();
        Err(failure)
    }

    fn check(&mut self, action: &str, result: io::Result<()>) -> Result<()> {
        if let Err(cause) = result {
            self.note_fault(format_args!("cannot {action}: {cause}"));
        }
        self.health()
    }

    #[cold]
    fn note_fault(&mut self, fault: impl Display) {
        let Route { peer, description, .. } = &self.route;
        self.failure.get_or_insert_with(|| {
            self.departure.clone().unwrap_or_else(|| {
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
    fn note_violation(&mut self, violation: &str) {
        let peer = self.route.peer;
        let problem = format_args!("rank {peer} {violation} over verbs");
        let error = Error::new(ErrorKind::Protocol, problem, "run one version of ccl on all ranks");
        self.failure = Some(error.with_peer(peer));
    }
}
