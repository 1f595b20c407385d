//! What all links have: a queue pair, and its failure.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ccl_core::transport::LinkId;
use ccl_core::{Error, ErrorKind, Result};

use super::handshake::{Handshake, Stage};
use super::{LinkKind, Request, not_connected};
use crate::verbs::{
    Completion, CompletionQueue, Device, Ece, LOOPBACK, Path, QueuePair, Queues, Span,
};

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
    pub uses_ece: bool,
    /// Whether this end chooses among the ECE options that both offer. One end of a link does.
    pub chooses_ece: bool,
    /// How long to keep trying to resolve the peer's address.
    pub peer_timeout: Duration,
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
    pub(super) peer: Option<Handshake>,
    pub(super) peer_ready: bool,
    pub(super) stage: Stage,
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
            ece: if route.uses_ece { pair.ece() } else { Ece::default() },
        };
        Ok(Self {
            pair: Some(pair),
            loopback: None,
            route,
            announcement,
            peer: None,
            peer_ready: false,
            stage: Stage::Announced,
            disconnection: None,
            failure: None,
        })
    }

    pub fn peer_rank(&self) -> usize {
        self.route.peer
    }

    pub fn is_opening(&self) -> bool {
        !self.is_peer_ready() && self.failure.is_none()
    }

    /// Whether both ends' queue pairs are connected.
    pub(super) fn is_peer_ready(&self) -> bool {
        self.peer_ready && matches!(self.stage, Stage::Connected)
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

    /// Fails the link if its device has failed, after which no completion would come.
    pub fn check_device(&mut self) {
        if self.route.device.has_failed() {
            self.record_fault("its device reports a fatal error");
        }
    }

    /// Fails the link if `action` has failed.
    pub(super) fn record(&mut self, action: &str, result: io::Result<()>) {
        if let Err(cause) = result {
            self.record_fault(format_args!("cannot {action}: {cause}"));
        }
    }

    #[cold]
    pub(super) fn record_fault(&mut self, fault: impl Display) {
        let Route { peer, description, device, path, .. } = &self.route;
        self.failure.get_or_insert_with(|| {
            // The event may not have been read yet.
            device.take_events();
            let (name, port) = (&device.name, path.port());
            let (cause, remedy) = if device.has_failed() {
                (format!("{name} has failed"), "see what dmesg says of that device")
            } else if device.is_down(port) {
                (format!("port {name}:{port} is down"), "check its cable and its switch port")
            } else if let Some(disconnection) = &self.disconnection {
                return disconnection.clone();
            } else {
                let remedy = "check that the rank is alive, and that these ports reach each other \
                    with this MTU; NCCL_IB_HCA, NCCL_IB_GID_INDEX and NCCL_CROSS_NIC=0 choose others";
                (format!("its MTU is {}", path.mtu()), remedy)
            };
            let problem =
                format_args!("the verbs link to rank {peer} ({description}) failed: {fault}; {cause}");
            Error::new(ErrorKind::PeerLost, problem, remedy).with_peer(*peer)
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
