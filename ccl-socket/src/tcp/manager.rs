//! One listener and any number of connectors, driven through one epoll set.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};

use super::connector::{Connector, Context, Progress};
use super::diagnosis::ConnectError;
use super::handshake::{Incoming, Stage};
use super::key::Key;
use super::listener::{self, Listener};
use super::ports::Ports;
use super::socket::{self, Stream, edge_triggered};

/// Marks a connector's epoll token. The owner's ids and tokens are below it.
const CONNECTOR: u64 = 1 << 63;

/// What a [`ConnectionManager`] reports. Ids are those given to [`ConnectionManager::connect`].
pub enum Event {
    /// A peer has connected and proved the key.
    Incoming(Incoming),
    /// A peer is waiting, but the process lacks the descriptors or the memory to accept it. The
    /// listener keeps trying.
    CannotAccept(Errno),
    /// One of this connector's addresses has proved the key.
    Connected(u64, Stream),
    /// All of this connector's addresses have failed.
    Unreachable(u64, ConnectError),
    /// This connector has no descriptor for a socket. It keeps trying until it is cancelled.
    OutOfFiles(u64, Errno),
    /// The descriptor that [`ConnectionManager::watch`] was given with this token has changed.
    Ready(u64),
}

/// Opens authenticated connections in both directions.
pub struct ConnectionManager {
    epoll: Arc<Epoll>,
    listener: Listener,
    ports: Ports,
    connectors: HashMap<u64, Connector>,
    context: Context,
    /// No timeout ends before this. It spares an idle poll a look at every connector.
    deadline: Option<Instant>,
    events: Vec<Event>,
}

impl ConnectionManager {
    /// Admits any number of connections from peers that prove `key`.
    pub fn new(key: Key) -> io::Result<Self> {
        Self::with_goals(key, Stage::Confirm, Stage::Confirm)
    }

    /// The goals are how far the listener and the connectors take each handshake.
    pub(super) fn with_goals(key: Key, incoming: Stage, outgoing: Stage) -> io::Result<Self> {
        let peer_timeout = Duration::from_secs(30);
        Ok(Self {
            epoll: Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
            listener: Listener::new(key, incoming),
            ports: Ports::default(),
            connectors: HashMap::new(),
            context: Context { goal: outgoing, peer_timeout, slow: HashSet::new() },
            deadline: None,
            events: Vec::new(),
        })
    }

    /// Changes the key that peers must prove. Nothing is accepted before the first poll.
    pub fn set_key(&mut self, key: Key) {
        self.listener.key = key;
    }

    /// Sets how long a peer's host may be silent. It is 30 s at first.
    pub fn set_peer_timeout(&mut self, timeout: Duration) {
        self.context.peer_timeout = timeout;
    }

    pub(super) fn peer_timeout(&self) -> Duration {
        self.context.peer_timeout
    }

    /// Bounds the ports of later listeners.
    pub fn set_ports(&mut self, ports: Ports) {
        self.ports = ports;
    }

    /// Listens at one more address, and returns it with its port. Port 0 stands for any that is
    /// allowed. Every listening TCP socket of ccl is made here.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = match address.port() {
            0 => self.ports.bind(|port| socket::listen((address.ip(), port).into())),
            _ => socket::listen(address),
        };
        self.listener.add(socket?, &self.epoll)
    }

    /// What has happened so far to the addresses of a connector that is still running.
    pub fn report(&self, id: u64) -> Option<ConnectError> {
        self.connectors.get(&id).map(Connector::report)
    }

    /// Lets forked children inherit the listening sockets so far.
    pub(super) fn inherit_listeners_on_fork(&mut self) {
        self.listener.inherit_on_fork();
    }

    /// Starts `connector`, unless one with this `id` is running. `id` must be below 2^62.
    pub fn connect(&mut self, id: u64, mut connector: Connector) {
        connector.put_last(&self.context.slow);
        self.connectors.entry(id).or_insert(connector);
        self.advance(id);
        let next = self.connectors.get(&id).and_then(Connector::deadline);
        self.deadline = self.deadline.into_iter().chain(next).min();
    }

    /// Stops a connector, and closes its sockets.
    pub fn cancel(&mut self, id: u64) {
        self.connectors.remove(&id);
    }

    /// Stops listening, and closes every socket that has not been handed over.
    pub fn close(&mut self) {
        self.listener.close();
        self.connectors.clear();
        self.events.clear();
    }

    /// Adds one of the owner's descriptors to the epoll set, edge-triggered. `token` must be below
    /// 2^63. Watching a descriptor again reports it again if it is still ready.
    pub fn watch(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        match self.epoll.add(&descriptor, edge_triggered(token)) {
            Err(Errno::EEXIST) => Ok(self.epoll.modify(descriptor, &mut edge_triggered(token))?),
            added => Ok(added?),
        }
    }

    /// Readable when [`poll`](Self::poll) has work.
    pub fn epoll(&self) -> &Arc<Epoll> {
        &self.epoll
    }

    /// When [`poll`](Self::poll) has work even if the epoll set is not readable.
    pub fn deadline(&self) -> Option<Instant> {
        if self.events.is_empty() { self.deadline } else { Some(Instant::now()) }
    }

    /// Whether a connector is running.
    #[inline]
    pub fn is_connecting(&self) -> bool {
        !self.connectors.is_empty()
    }

    /// Whether it holds no connection in either direction.
    pub fn is_idle(&self) -> bool {
        self.listener.is_idle() && !self.is_connecting()
    }

    pub(super) fn has_sent_hello(&self, id: u64) -> bool {
        self.connectors.get(&id).is_some_and(Connector::has_sent_hello)
    }

    /// Serves the sockets that are ready and the timeouts that have ended.
    pub fn poll(&mut self) -> Vec<Event> {
        let mut ready = [EpollEvent::empty(); 256];
        let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|it| it <= Instant::now());
        if count == 0 && !is_due(self.deadline) {
            return self.take_events();
        }
        let mut has_incoming = is_due(self.listener.deadline());
        for token in ready[..count].iter().map(EpollEvent::data) {
            match token {
                listener::TOKEN => has_incoming = true,
                CONNECTOR.. => self.advance(token - CONNECTOR),
                _ => self.events.push(Event::Ready(token)),
            }
        }
        let due = self.connectors.iter().filter(|(_, connector)| is_due(connector.deadline()));
        due.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.advance(id));
        if has_incoming {
            match self.listener.poll(&self.epoll) {
                Ok(incoming) => self.events.extend(incoming.into_iter().map(Event::Incoming)),
                Err(cause) => self.events.push(Event::CannotAccept(cause)),
            }
        }
        let deadlines = self.connectors.values().filter_map(Connector::deadline);
        self.deadline = deadlines.chain(self.listener.deadline()).min();
        self.take_events()
    }

    pub(super) fn take_events(&mut self) -> Vec<Event> {
        mem::take(&mut self.events)
    }

    fn advance(&mut self, id: u64) {
        let Some(connector) = self.connectors.get_mut(&id) else { return };
        let last = match connector.advance(&mut self.context, &self.epoll, CONNECTOR + id) {
            Progress::Waiting => return,
            Progress::OutOfFiles(cause) => return self.events.push(Event::OutOfFiles(id, cause)),
            Progress::Connected(stream) => Event::Connected(id, stream),
            Progress::Failed(error) => Event::Unreachable(id, error),
        };
        self.connectors.remove(&id);
        self.events.push(last);
    }
}
