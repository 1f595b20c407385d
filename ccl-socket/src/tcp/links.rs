//! One connection for each link of a transport, whichever end connects first.
//!
//! Each end connects when it first needs a link, and the other end's welcome opens it. If both have
//! sent a hello, the lower rank's connection wins.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, mem};

use ccl_core::transport::Identity;
use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::connector::Connector;
use super::diagnosis::ConnectError;
use super::handshake::{Incoming, Stage};
use super::key::Key;
use super::manager::{ConnectionManager, Event};
use super::ports::Ports;
use super::socket::{self, Stream};

const TIMER: u64 = 1 << 62;

/// A link's peer and channel.
pub type LinkKey = (usize, u8);

/// Why a link did not open.
#[derive(Debug)]
pub enum LinkError {
    /// None of the peer's addresses led to it.
    Unreachable(ConnectError),
    /// There was no descriptor for a socket.
    OutOfFiles(Errno),
}

/// Opens the links of one rank. Its descriptor is readable when [`poll`](Self::poll) has work.
pub struct LinkManager {
    manager: ConnectionManager,
    identity: Identity,
    purpose: &'static str,
    /// Stands in for the manager's deadline, since a transport sleeps on a descriptor alone.
    timer: TimerFd,
    timer_deadline: Option<Instant>,
    alarm: Option<Instant>,
    /// Peers' connections, unanswered for as long as this end's may win.
    waiting: HashMap<LinkKey, Incoming>,
    /// The links that have opened or failed. Each does so once, so a replayed hello is refused.
    settled: HashSet<LinkKey>,
    outcomes: Vec<(LinkKey, Result<Stream, LinkError>)>,
}

impl LinkManager {
    /// Only managers of one communicator that have the same `purpose` can connect to each other.
    pub fn new(identity: &Identity, purpose: &'static str) -> io::Result<Self> {
        let key = listener_key(identity, purpose, identity.rank);
        let manager = ConnectionManager::with_goals(key, Stage::Hello, Stage::Welcome)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        manager.watch(&timer, TIMER)?;
        let (timer_deadline, alarm, waiting, settled, outcomes) = Default::default();
        let identity = identity.clone();
        Ok(Self {
            manager,
            identity,
            purpose,
            timer,
            timer_deadline,
            alarm,
            waiting,
            settled,
            outcomes,
        })
    }

    /// Sets how long a peer's host may be silent. Keepalive ends an idle link somewhat later,
    /// since nothing else watches a rank that has left while its last data is on the way.
    pub fn set_peer_timeout(&mut self, timeout: Duration) {
        self.manager.set_peer_timeout(timeout);
    }

    /// How long a peer's host may be silent.
    pub fn peer_timeout(&self) -> Duration {
        self.manager.peer_timeout()
    }

    /// Bounds the ports of later listeners.
    pub fn set_ports(&mut self, ports: Ports) {
        self.manager.set_ports(ports);
    }

    /// Makes the descriptor readable at `time` too, in place of any earlier alarm.
    pub fn set_alarm(&mut self, time: Option<Instant>) -> io::Result<()> {
        self.alarm = time;
        Ok(self.set_timer()?)
    }

    /// What has happened so far to the addresses of a link that this end is trying to open.
    pub fn report(&self, link: LinkKey) -> Option<ConnectError> {
        self.manager.report(id_of(link))
    }

    /// Listens on one more address, and returns it with its port.
    pub fn listen(&mut self, ip: IpAddr) -> io::Result<SocketAddr> {
        let bound = self.manager.listen((ip, 0).into())?;
        // A launcher may open its ranks' transports, and then fork the ranks.
        self.manager.inherit_listeners_on_fork();
        Ok(bound)
    }

    /// Starts to open `link`, unless that has been done. `addresses` are in order of preference.
    pub fn connect(
        &mut self,
        link @ (peer, channel): LinkKey,
        addresses: &[SocketAddr],
    ) -> io::Result<()> {
        if self.settled.contains(&link) {
            return Ok(());
        }
        let key = listener_key(&self.identity, self.purpose, peer);
        let [a, b, c, d] = (self.identity.rank as u32).to_le_bytes();
        let connector = Connector::new(key, addresses).with_label(&[channel, a, b, c, d]);
        self.manager.connect(id_of(link), connector);
        let events = self.manager.take_events();
        self.handle(events).map(drop)
    }

    /// Whether this end is trying to open a link.
    #[inline]
    pub fn is_connecting(&self) -> bool {
        self.manager.is_connecting()
    }

    /// See [`ConnectionManager::watch`]. `token` must be below 2^62.
    pub fn watch(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        self.manager.watch(descriptor, token)
    }

    /// Serves the sockets, and returns the tokens of the watched descriptors that have changed.
    pub fn poll(&mut self) -> io::Result<Vec<u64>> {
        let events = self.manager.poll();
        self.handle(events)
    }

    /// The links that have opened or failed since the last call.
    pub fn take_outcomes(&mut self) -> Vec<(LinkKey, Result<Stream, LinkError>)> {
        mem::take(&mut self.outcomes)
    }

    fn handle(&mut self, events: Vec<Event>) -> io::Result<Vec<u64>> {
        let (mut ready, mut failed, mut accept_error) = (Vec::new(), Vec::new(), None);
        for event in events {
            match event {
                Event::Incoming(incoming) => self.note_incoming(incoming),
                Event::CannotAccept(cause) => accept_error = Some(cause),
                Event::Connected(id, stream) => self.settle(link_of(id), Ok(stream)),
                Event::Unreachable(id, error) => failed.push((id, LinkError::Unreachable(error))),
                Event::OutOfFiles(id, cause) => failed.push((id, LinkError::OutOfFiles(cause))),
                Event::Ready(TIMER) => {}
                Event::Ready(token) => ready.push(token),
            }
        }
        let (rank, manager) = (self.identity.rank, &self.manager);
        let wins =
            |link: &LinkKey, _: &mut _| link.0 < rank || !manager.has_sent_hello(id_of(*link));
        for (link, incoming) in self.waiting.extract_if(wins).collect::<Vec<_>>() {
            self.settle(link, Ok(incoming.accept()));
        }
        failed.into_iter().for_each(|(id, error)| self.settle(link_of(id), Err(error)));
        self.set_timer()?;
        accept_error.map_or(Ok(ready), |cause| Err(cause.into()))
    }

    fn note_incoming(&mut self, incoming: Incoming) {
        let [attempt, channel, a, b, c, d, ..] = incoming.label();
        let link = (u32::from_le_bytes([a, b, c, d]) as usize, channel);
        // A peer that had to wait has tried several addresses by now, and its first is its best.
        let is_best = self.waiting.get(&link).is_none_or(|other| attempt < other.label()[0]);
        if is_best && link.0 < self.identity.size && !self.settled.contains(&link) {
            self.waiting.insert(link, incoming);
        }
    }

    /// Records a link's first outcome, and closes its other connections.
    fn settle(&mut self, link @ (peer, channel): LinkKey, outcome: Result<Stream, LinkError>) {
        if !self.settled.insert(link) {
            return;
        }
        self.manager.cancel(id_of(link));
        self.waiting.remove(&link);
        if let Ok(stream) = &outcome {
            socket::keep_alive(stream, self.manager.peer_timeout());
            if let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr()) {
                let purpose = self.purpose;
                log::debug!("{purpose}: channel {channel} to rank {peer} is {ours} to {theirs}");
            }
        }
        self.outcomes.push((link, outcome));
    }

    fn set_timer(&mut self) -> nix::Result<()> {
        let deadline = self.manager.deadline().into_iter().chain(self.alarm).min();
        if mem::replace(&mut self.timer_deadline, deadline) == deadline {
            return Ok(());
        }
        let Some(deadline) = deadline else { return self.timer.unset() };
        // A delay of zero would stop the timer.
        let delay = deadline.saturating_duration_since(Instant::now()) + Duration::from_micros(1);
        self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())
    }
}

impl AsFd for LinkManager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.manager.epoll().0.as_fd()
    }
}

/// Each rank has its own key, so an address that leads to another rank fails the handshake.
fn listener_key(identity: &Identity, purpose: &str, rank: usize) -> Key {
    Key(identity.secret).derive(purpose, &[(rank as u64).to_le_bytes()])
}

fn id_of((peer, channel): LinkKey) -> u64 {
    (peer as u64) << 8 | u64::from(channel)
}

fn link_of(id: u64) -> LinkKey {
    ((id >> 8) as usize, id as u8)
}
