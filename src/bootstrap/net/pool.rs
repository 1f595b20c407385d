//! A listener and its connections in both directions, which carry frames between holders of a key.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::Diagnosis;
use ccl_core::{Error, Result};
use ccl_socket::system_error;
use ccl_socket::tcp::{
    self, ALWAYS_FITTING_BYTES, ConnectError, ConnectionManager, Connector, Delivery, FramedStream,
    Key, Obstacle, Ports, Stream,
};
use nix::sys::epoll::Epoll;

use super::contact::MAX_LISTED;
use crate::sys::warn;

/// Room for the peer info of the largest job.
const MAX_FRAME: usize = 1 << 28;
/// The status listener's epoll token. A connection's token is its id.
const STATUS: u64 = 0;
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub type ConnectionId = u64;

pub enum Event {
    /// A connection that this end started is open.
    Opened(ConnectionId),
    Frame(ConnectionId, Vec<u8>),
    /// With whether the other end has closed it in order, as opposed to a reset or an error.
    Closed(ConnectionId, bool),
    /// No address led to a holder of the key.
    Unreachable(ConnectionId, ConnectError),
    /// A connection has to wait, as this process is out of descriptors.
    OutOfFiles(Error),
    /// The descriptor given to [`ConnectionPool::watch_status_listener`] is ready.
    StatusRequest,
}

pub struct ConnectionPool {
    manager: ConnectionManager,
    /// Includes those that are still connecting.
    connections: BTreeMap<ConnectionId, FramedStream>,
    last_id: ConnectionId,
    /// The connections with a frame under way that a small MTU could stop, and when to look.
    watched: BTreeSet<ConnectionId>,
    next_look: Option<Instant>,
}

impl ConnectionPool {
    /// A pool that admits peers who know `key`.
    pub fn new(key: Key) -> Result<Self> {
        let manager = ConnectionManager::new(key).map_err(|e| system_error("watch sockets", e))?;
        let (connections, watched, next_look) = Default::default();
        Ok(Self { manager, connections, last_id: STATUS, watched, next_look })
    }

    /// Readable when [`poll`](Self::poll) has work.
    pub fn epoll(&self) -> Arc<Epoll> {
        self.manager.epoll().clone()
    }

    /// Listens on those of `addresses` that this host has, and returns them with their ports.
    pub fn listen(
        &mut self,
        addresses: &[SocketAddr],
        ports: Ports,
    ) -> io::Result<Vec<SocketAddr>> {
        self.manager.set_ports(ports);
        let results = addresses.iter().map(|&address| self.manager.listen(address));
        let is_ours = |result: &io::Result<_>| {
            result.as_ref().err().is_none_or(|cause| cause.kind() != ErrorKind::AddrNotAvailable)
        };
        let bound = results.filter(is_ours).take(MAX_LISTED).collect::<io::Result<Vec<_>>>()?;
        if bound.is_empty() { Err(ErrorKind::AddrNotAvailable.into()) } else { Ok(bound) }
    }

    /// Changes the key that peers must know. Nothing is accepted before the first poll.
    pub fn set_key(&mut self, key: Key) {
        self.manager.set_key(key);
    }

    pub fn set_peer_timeout(&mut self, timeout: Duration) {
        self.manager.set_peer_timeout(timeout);
    }

    pub fn watch_status_listener(&self, descriptor: impl AsFd) -> io::Result<()> {
        self.manager.watch(descriptor, STATUS)
    }

    /// Connects to whichever of `addresses` first proves `key`. Frames can be sent at once.
    pub fn connect(&mut self, key: Key, addresses: &[SocketAddr]) -> ConnectionId {
        self.start(Connector::new(key, addresses))
    }

    pub fn start(&mut self, connector: Connector) -> ConnectionId {
        let id = self.add();
        self.manager.connect(id, connector);
        id
    }

    pub fn send(&mut self, id: ConnectionId, frame: &[u8]) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.send(frame);
        }
        if frame.len() > ALWAYS_FITTING_BYTES {
            self.watched.insert(id);
            self.next_look.get_or_insert_with(|| Instant::now() + STALL_CHECK_INTERVAL);
        }
    }

    /// The address at the other end of a connection that is open.
    pub fn peer_address(&self, id: ConnectionId) -> Option<SocketAddr> {
        self.connections.get(&id)?.stream()?.peer_addr().ok()
    }

    /// Says where a connection leads, and whether the network is why nothing comes from it.
    pub fn diagnose(&self, id: ConnectionId) -> Option<Diagnosis> {
        let (detail, obstacle) = match self.connections.get(&id)?.stream() {
            None => {
                let tried = self.manager.report(id)?;
                (tried.to_string(), (!tried.was_accepted()).then(|| tried.obstacle()))
            }
            Some(stream) => match Delivery::of(stream) {
                Delivery::Stalled(stall)
                    if stall.is_lasting() && stall.obstacle() == Obstacle::Mtu =>
                {
                    (stall.to_string(), Some(Obstacle::Mtu))
                }
                _ => (format!("{}: connected, but no answer", stream.peer_addr().ok()?), None),
            },
        };
        Some(Diagnosis { detail, remedy: obstacle.map(Obstacle::remedy) })
    }

    /// Only the sender of a frame that is lost can tell why its peer will report it as silent.
    fn warn_of_stalls(&mut self) {
        self.watched.retain(|id| {
            let Some(connection) = self.connections.get(id) else { return false };
            match connection.stream().map_or(Delivery::Pending, |stream| Delivery::of(stream)) {
                Delivery::Stalled(stall) if stall.is_lasting() => {
                    let remedy = stall.obstacle().remedy();
                    warn(&format!("a control message does not arrive ({stall}); {remedy}"));
                    false
                }
                delivery => !matches!(delivery, Delivery::Complete),
            }
        });
        self.next_look = self.watched.first().map(|_| Instant::now() + STALL_CHECK_INTERVAL);
    }

    pub fn close(&mut self, id: ConnectionId) {
        self.manager.cancel(id);
        self.connections.remove(&id);
    }

    pub fn close_all(&mut self) {
        self.manager.close();
        self.connections.clear();
    }

    /// Whether all that was sent has reached the kernel, and so would outlive this process.
    pub fn is_flushed(&self) -> bool {
        self.connections.values().all(FramedStream::is_flushed)
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty() || !self.manager.is_idle()
    }

    /// When [`poll`](Self::poll) has work even if no socket is ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.manager.deadline().into_iter().chain(self.next_look).min()
    }

    pub fn poll(&mut self) -> Vec<Event> {
        if self.next_look.is_some_and(|time| time <= Instant::now()) {
            self.warn_of_stalls();
        }
        let mut events = Vec::new();
        for event in self.manager.poll() {
            match event {
                tcp::Event::Ready(STATUS) => events.push(Event::StatusRequest),
                tcp::Event::Ready(id) => self.serve(id, &mut events),
                tcp::Event::Connected(id, stream) => {
                    events.push(Event::Opened(id));
                    self.open(id, stream, &mut events);
                }
                tcp::Event::Incoming(incoming) => {
                    let id = self.add();
                    self.open(id, incoming.accept(), &mut events);
                }
                tcp::Event::Unreachable(id, error) => {
                    let removed = self.connections.remove(&id);
                    events.extend(removed.map(|_| Event::Unreachable(id, error)));
                }
                tcp::Event::CannotAccept(cause) => {
                    events.push(Event::OutOfFiles(system_error("accept a connection", cause)));
                }
                tcp::Event::OutOfFiles(_, cause) => {
                    events.push(Event::OutOfFiles(system_error("open a connection", cause)));
                }
            }
        }
        events
    }

    fn add(&mut self) -> ConnectionId {
        self.last_id += 1;
        self.connections.insert(self.last_id, FramedStream::default());
        self.last_id
    }

    fn open(&mut self, id: ConnectionId, stream: Stream, events: &mut Vec<Event>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if self.manager.watch(&stream, id).is_err() {
            self.connections.remove(&id);
            return events.push(Event::Closed(id, false));
        }
        connection.open(stream);
        self.serve(id, events);
    }

    fn serve(&mut self, id: ConnectionId, events: &mut Vec<Event>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.flush();
        let (mut frames, mut has_more) = (Vec::new(), Ok(true));
        while matches!(has_more, Ok(true)) {
            has_more = connection.receive(MAX_FRAME, &mut frames);
        }
        events.extend(frames.into_iter().map(|frame| Event::Frame(id, frame)));
        if let Err(cause) = has_more {
            self.connections.remove(&id);
            events.push(Event::Closed(id, cause.kind() == ErrorKind::UnexpectedEof));
        }
    }
}
