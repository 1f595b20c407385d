//! What all links have: a queue pair, its handshake, and its failure.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ccl_core::transport::LinkId;
use ccl_core::{Error, ErrorKind, Result};

use super::{LinkKind, Request, not_connected};
use crate::verbs::{Completion, CompletionQueue, Device, LOOPBACK, Path, QueuePair, Queues, Span};

/// A link's handshake message, which travels over the side channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Handshake {
    pub channel: u8,
    /// 0 announces the queue pair and ring below; 1 says that the sender's pair can now receive.
    ready: u8,
    /// A [`LinkKind`].
    kind: u16,
    queue_pair: u32,
    /// Both ends' values, combined, give the initial packet sequence number.
    nonce: u32,
    /// Both are 0 for a direct link.
    ring_key: u32,
    ring_address: u64,
}

/// The peer, ports and queues of a link.
pub struct Route {
    pub id: LinkId,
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

/// Its owner declares it first, so that its queue pairs are destroyed before their memory.
pub struct Connection {
    pair: Option<QueuePair>,
    loopback: Option<QueuePair>,
    pub(super) route: Route,
    /// What the peer needs in order to connect to this end.
    pub announcement: Handshake,
    peer: Option<Handshake>,
    peer_ready: bool,
    /// Set once the peer has disconnected. It becomes the failure when our last writes have
    /// completed.
    disconnection: Option<Error>,
    failure: Option<Error>,
}

impl Connection {
    pub(super) const fn completions(queues: Queues) -> usize {
        queues.sends + queues.receives + LOOPBACK.sends
    }

    pub(super) fn new(route: Route, queues: Queues, ring: Option<Span>) -> io::Result<Self> {
        let pair = QueuePair::new(&route.completions, &route.path, queues)?;
        let announcement = Handshake {
            channel: route.channel,
            ready: 0,
            kind: ring.map_or(LinkKind::Direct, |_| LinkKind::Ring) as u16,
            queue_pair: pair.number(),
            nonce: RandomState::new().hash_one(route.id) as u32,
            ring_key: ring.map_or(0, |ring| ring.key),
            ring_address: ring.map_or(0, |ring| ring.address),
        };
        Ok(Self {
            pair: Some(pair),
            loopback: None,
            route,
            announcement,
            peer: None,
            peer_ready: false,
            disconnection: None,
            failure: None,
        })
    }

    /// Handles a handshake message, and returns the reply. Nothing is written until the peer is
    /// ready: it may be arbitrarily late, and a NIC gives up after a few retries.
    pub(super) fn on_handshake(&mut self, handshake: Handshake) -> Option<Handshake> {
        match (handshake.ready, self.peer) {
            (0, None) if handshake.kind != self.announcement.kind => {
                self.record_violation("opened a link of another kind");
            }
            (0, None) => {
                // A random initial sequence number rejects packets meant for an earlier queue pair
                // of the same number.
                let start = (self.announcement.nonce ^ handshake.nonce) & 0xff_ffff;
                let path = &self.route.path;
                let connected =
                    self.pair().and_then(|pair| pair.connect(path, handshake.queue_pair, start));
                self.record("connect its queue pair", connected);
                self.peer = Some(handshake);
                return self.failure.is_none().then_some(Handshake {
                    channel: self.route.channel,
                    ready: 1,
                    ..Handshake::default()
                });
            }
            (1, Some(_)) => self.peer_ready = true,
            _ => self.record_violation("opened a link out of turn"),
        }
        None
    }

    pub fn is_opening(&self) -> bool {
        !self.peer_ready && self.failure.is_none()
    }

    pub(super) fn is_peer_ready(&self) -> bool {
        self.peer_ready
    }

    /// Traffic can overtake the handshake message that says that the peer is ready.
    pub(super) fn on_traffic(&mut self) {
        self.peer_ready = self.peer.is_some();
    }

    /// The `len` bytes at `offset` in the peer's ring.
    pub(super) fn peer_ring(&self, offset: usize, len: usize) -> io::Result<Span> {
        let Handshake { ring_address, ring_key, .. } = self.peer.ok_or_else(not_connected)?;
        Ok(Span { address: ring_address.wrapping_add(offset as u64), len, key: ring_key })
    }

    /// Whether a completion is a success that the link should act on.
    pub(super) fn accepts(&mut self, completion: &Completion) -> bool {
        let violated = self
            .failure
            .as_ref()
            .is_some_and(|it| matches!(it.kind(), ErrorKind::Protocol | ErrorKind::Mismatch));
        if self.pair.is_none() || violated {
            return false;
        }
        completion.fault().map(|fault| self.record_fault(fault)).is_none()
    }

    pub(super) fn request(&self, slot: usize, kind: u8) -> u64 {
        Request::new(self.route.id, slot, kind).0
    }

    pub(super) fn pair(&self) -> io::Result<&QueuePair> {
        self.pair.as_ref().ok_or_else(not_connected)
    }

    /// A queue pair connected to itself, through which the NIC copies to GPU memory and flushes it.
    pub(super) fn loopback(&mut self) -> io::Result<&QueuePair> {
        let pair = match self.loopback.take() {
            Some(pair) => pair,
            None => QueuePair::loopback(&self.route.completions, &self.route.loopback)?,
        };
        Ok(self.loopback.insert(pair))
    }

    pub(super) fn is_closing(&self) -> bool {
        self.failure.is_some() || self.disconnection.is_some()
    }

    pub fn on_disconnection(&mut self, disconnection: Error) {
        self.disconnection.get_or_insert(disconnection);
    }

    /// Moves the queue pair to the error state after a disconnection. Drain the completions next,
    /// then close the link.
    pub fn halt(&mut self) {
        self.failure = self.failure.take().or_else(|| self.disconnection.clone());
        let _ = self.pair().and_then(QueuePair::halt);
    }

    pub fn must_close(&self) -> bool {
        self.failure.is_some() && self.pair.is_some()
    }

    pub(super) fn close(&mut self) {
        self.pair = None;
    }

    pub(super) fn close_loopback(&mut self) {
        self.loopback = None;
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Fails once the peer has disconnected, as nothing more can be sent to it.
    pub(super) fn check_peer(&self) -> Result<()> {
        self.disconnection.clone().map_or(Ok(()), Err)
    }

    /// Fails the link if `action` has failed.
    pub(super) fn record(&mut self, action: &str, result: io::Result<()>) {
        if let Err(cause) = result {
            self.record_fault(format_args!("cannot {action}: {cause}"));
        }
    }

    #[cold]
    pub(super) fn record_fault(&mut self, fault: impl Display) {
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
    pub(super) fn record_overflow(&mut self, len: usize, capacity: u32) {
        self.failure = Some(Error::overflow(self.route.peer, len, capacity as usize));
    }

    #[cold]
    pub(super) fn record_violation(&mut self, violation: impl Display) {
        let peer = self.route.peer;
        let problem = format_args!("rank {peer} {violation} over verbs");
        let error = Error::new(ErrorKind::Protocol, problem, "run one version of ccl on all ranks");
        self.failure = Some(error.with_peer(peer));
    }
}
