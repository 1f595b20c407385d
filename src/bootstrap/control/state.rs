//! Carries a [`Member`]'s messages over the connections of a [`ConnectionPool`].

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ccl_core::control::{Diagnosis, Limits, Member, Output};
use ccl_socket::tcp::{ConnectError, Key};

use super::status::StatusListener;
use crate::Settings;
use crate::bootstrap::net::{
    Addresses, BootstrapListener, ConnectionId, ConnectionPool, Contact, Event,
};
use crate::bootstrap::runtime::{EPOCH, clock};

/// Starts the first frame on a connection, which gives the connecting end's rank.
const RANK_FRAME: u8 = 0xff;

/// Distant times are rounded up, so that many idle communicators share a wake-up.
fn instant(time: Duration) -> Instant {
    const GRID_MILLIS: u64 = 50;
    let on_grid =
        Duration::from_millis((time.as_millis() as u64 + 1).next_multiple_of(GRID_MILLIS));
    let is_distant = time > clock() + Duration::from_millis(5 * GRID_MILLIS);
    *EPOCH + if is_distant { on_grid } else { time }
}

/// The outcome of a one-off request to a root, or to a rank that is not yet a peer.
pub enum Reply {
    Answered(Vec<u8>),
    Closed,
    Unreachable(ConnectError),
}

pub struct State {
    pub member: Member,
    pub pool: ConnectionPool,
    /// The connection on which rendezvous has sent a request, and the reply once it has come.
    pub request: Option<(ConnectionId, Option<Reply>)>,
    /// Until set-up is over, running out of descriptors is a failure and not a delay.
    pub setting_up: bool,
    pub status: Option<StatusListener>,
    /// Outputs of the member that must be handled outside this state's lock.
    pub deferred: Vec<Output>,
    pub next_poll: Instant,
    pub has_left: bool,
    pub key: Key,
    rank: usize,
    addresses: Addresses,
    /// Where the root has answered, which is also where the ranks on its host can be reached.
    root_address: Option<IpAddr>,
    /// The first is used for sending. There are two when both ends connected at once.
    connections: BTreeMap<usize, Vec<ConnectionId>>,
    peers: BTreeMap<ConnectionId, usize>,
}

impl State {
    pub fn new(
        mut listener: BootstrapListener,
        (rank, size): (usize, usize),
        settings: &Settings,
        addresses: &Addresses,
    ) -> Self {
        listener.pool.set_peer_timeout(settings.peer_timeout);
        let mut limits = Limits::new(settings.peer_timeout);
        (limits.late_warning, limits.timeout) = (settings.late_warning, settings.timeout);
        Self {
            member: Member::new(rank, size, limits, listener.advertised_at),
            pool: listener.pool,
            request: None,
            setting_up: true,
            status: None,
            deferred: Vec::new(),
            next_poll: Instant::now(),
            has_left: false,
            rank,
            key: listener.key,
            addresses: addresses.clone(),
            root_address: None,
            connections: BTreeMap::new(),
            peers: BTreeMap::new(),
        }
    }

    /// Tells the peers that this rank leaves, and closes every socket, without waiting.
    pub fn leave(&mut self) {
        self.member.leave();
        self.handle_outputs();
        self.pool.close_all();
        (self.status, self.has_left) = (None, true);
    }

    /// Connects to the rank that `peer_info` describes, trying this host's own subnets first.
    pub fn connect(&mut self, peer_info: &[u8]) -> ConnectionId {
        let Some(mut contact) = Contact::decode(peer_info) else {
            return self.pool.connect(self.key, &[]);
        };
        let distance = |ip| (self.root_address != Some(ip), self.addresses.distance(ip));
        contact.addresses.sort_by_cached_key(|address| distance(address.ip()));
        self.pool.connect(contact.listener_key(&self.key), &contact.addresses)
    }

    /// The first connection to a peer that the network is in the way of.
    pub fn obstacle(&self) -> Option<Diagnosis> {
        let mut diagnoses = self.peers.keys().filter_map(|&id| self.pool.diagnose(id));
        diagnoses.find(|diagnosis| diagnosis.remedy.is_some())
    }

    pub fn advance(&mut self) {
        if self.has_left {
            return;
        }
        self.handle_outputs();
        // Frames go first: one connection may close while a new one to that peer is unread.
        let mut events = self.pool.poll();
        events.sort_by_key(|event| !matches!(event, Event::Frame(..)));
        for event in events {
            self.handle(event);
            self.handle_outputs();
        }
        let diagnose = |peer| self.pool.diagnose(*self.connections.get(&peer)?.first()?);
        let tick = instant(self.member.tick_with(&diagnose));
        self.handle_outputs();
        if let Some((listener, text)) = self.status.as_mut().zip(self.member.take_status()) {
            listener.answer(&text);
        }
        self.next_poll = self.pool.deadline().map_or(tick, |deadline| deadline.min(tick));
    }

    fn handle(&mut self, event: Event) {
        let (id, reply) = match event {
            Event::Frame(id, frame) => (id, Reply::Answered(frame)),
            Event::Closed(id) => (id, Reply::Closed),
            Event::Unreachable(id, error) => (id, Reply::Unreachable(error)),
            Event::OutOfFiles(error) if self.setting_up => return self.member.fail(error),
            Event::OutOfFiles(_) => return,
            Event::StatusRequest => {
                if self.status.as_mut().is_some_and(StatusListener::admit) {
                    self.member.start_status();
                }
                return;
            }
        };
        if let Some((_, slot)) = self.request.as_mut().filter(|(asked, _)| *asked == id) {
            slot.get_or_insert(reply);
            self.root_address = self.pool.peer_address(id).map(|it| it.ip()).or(self.root_address);
            return self.pool.close(id);
        }
        match (self.peers.get(&id), reply) {
            (Some(&peer), Reply::Answered(frame)) => self.member.receive(peer, &frame),
            (Some(&peer), ending) => {
                self.peers.remove(&id);
                let connections = self.connections.entry(peer).or_default();
                connections.retain(|other| *other != id);
                match ending {
                    _ if !connections.is_empty() => {}
                    Reply::Unreachable(error) => {
                        let remedy = error.obstacle().remedy();
                        self.member.unreached(peer, error.was_refused(), &error, remedy);
                    }
                    _ => self.member.closed(peer),
                }
            }
            (None, Reply::Answered(frame)) => match frame[..] {
                [RANK_FRAME, a, b, c, d] => {
                    self.attach(id, u32::from_le_bytes([a, b, c, d]) as usize);
                }
                _ => self.pool.close(id),
            },
            (None, _) => {}
        }
    }

    fn attach(&mut self, id: ConnectionId, peer: usize) {
        self.peers.insert(id, peer);
        self.connections.entry(peer).or_default().push(id);
    }

    fn handle_outputs(&mut self) {
        while let Some(output) = self.member.output() {
            match output {
                Output::Send { peer, bytes } => {
                    let id = self.connection_to(peer);
                    self.pool.send(id, &bytes);
                }
                Output::Close { peer, bytes } => {
                    for id in self.connections.remove(&peer).unwrap_or_default() {
                        self.pool.send(id, &bytes);
                        self.pool.close(id);
                        self.peers.remove(&id);
                    }
                }
                output => self.deferred.push(output),
            }
        }
    }

    fn connection_to(&mut self, peer: usize) -> ConnectionId {
        if let Some(id) = self.connections.get(&peer).and_then(|connections| connections.first()) {
            return *id;
        }
        let peer_info =
            self.member.directory().and_then(|peer_infos| peer_infos.get(peer)).cloned();
        let id = self.connect(&peer_info.unwrap_or_default());
        self.pool.send(id, &[&[RANK_FRAME][..], &(self.rank as u32).to_le_bytes()].concat());
        self.attach(id, peer);
        id
    }
}
