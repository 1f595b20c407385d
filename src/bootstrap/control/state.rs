//! Carries a [`Member`]'s messages over the connections of a [`ConnectionPool`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::control::{Diagnosis, Limits, Member, Output, PeerNews, Refusal, Sessions};
use ccl_socket::tcp::{ConnectError, Key};

use super::dialer::Dialer;
use super::status::StatusListener;
use crate::Settings;
use crate::bootstrap::net::{Addresses, BootstrapListener, ConnectionId, ConnectionPool, Event};
use crate::bootstrap::runtime::{EPOCH, clock};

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

pub type Listener = Arc<dyn Fn(Vec<PeerNews>) + Send + Sync>;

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
    /// Takes the news for one-sided calls, outside the lock too.
    pub listener: Option<Listener>,
    pub next_poll: Instant,
    pub has_left: bool,
    pub key: Key,
    dialer: Dialer,
    sessions: Sessions,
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
        limits.setup_timeout = settings.setup_timeout;
        Self {
            member: Member::new(rank, size, limits, listener.advertised_at),
            pool: listener.pool,
            request: None,
            setting_up: true,
            status: None,
            deferred: Vec::new(),
            listener: None,
            next_poll: Instant::now(),
            has_left: false,
            key: listener.key,
            dialer: Dialer::new(listener.key, addresses.clone()),
            sessions: Sessions::default(),
        }
    }

    /// Tells the peers that this rank leaves, without waiting. All sockets close once the peers on
    /// other hosts have answered.
    pub fn leave(&mut self) {
        if !std::mem::replace(&mut self.has_left, true) {
            self.sessions.leave(&mut self.member, &mut self.dialer.with(&mut self.pool));
            self.status = None;
        }
    }

    /// Whether this rank has left, and needs no more polls.
    pub fn is_over(&self) -> bool {
        self.sessions.is_over(&self.member)
    }

    /// Connects to the rank that `peer_info` describes.
    pub fn connect(&mut self, peer_info: &[u8]) -> ConnectionId {
        self.pool.start(self.dialer.connector(peer_info, None))
    }

    /// The first connection to a peer that the network is in the way of.
    pub fn obstacle(&self) -> Option<Diagnosis> {
        let diagnose = |peer| self.dialer.diagnose(peer, &self.sessions, &self.pool);
        self.sessions.peers().filter_map(diagnose).find(|diagnosis| diagnosis.remedy.is_some())
    }

    /// Whether all that was sent has reached the kernel, and so would outlive this process.
    pub fn is_flushed(&self) -> bool {
        self.sessions.is_flushed() && self.pool.is_flushed()
    }

    pub fn advance(&mut self) {
        if self.is_over() {
            return self.pool.close_all();
        }
        self.handle_outputs();
        // Frames go first: one connection may close while a new one to that peer is unread.
        let mut events = self.pool.poll();
        events.sort_by_key(|event| !matches!(event, Event::Opened(_) | Event::Frame(..)));
        for event in events {
            self.handle(event);
            self.handle_outputs();
        }
        if self.is_over() {
            return self.pool.close_all();
        }
        let diagnose = |peer| self.dialer.diagnose(peer, &self.sessions, &self.pool);
        let tick = (!self.has_left).then(|| self.member.tick_with(&diagnose));
        self.handle_outputs();
        let next_dial = self.sessions.tick(&self.member, &mut self.dialer.with(&mut self.pool));
        let tick = instant(tick.into_iter().chain(next_dial).min().unwrap_or_default());
        if let Some(listener) = &mut self.status {
            listener.answer(&mut self.member);
        }
        self.next_poll = self.pool.deadline().map_or(tick, |deadline| deadline.min(tick));
    }

    fn handle(&mut self, event: Event) {
        let is_orderly = matches!(event, Event::Closed(_, true));
        let (id, reply) = match event {
            Event::Opened(id) => {
                self.sessions.opened(id, &self.member, &mut self.dialer.with(&mut self.pool));
                return self.note_address(id);
            }
            Event::Frame(id, frame) => (id, Reply::Answered(frame)),
            Event::Closed(id, _) => (id, Reply::Closed),
            Event::Unreachable(id, error) => (id, Reply::Unreachable(error)),
            Event::OutOfFiles(error) if self.setting_up => return self.member.fail(error),
            Event::OutOfFiles(_) => return,
            Event::StatusRequest => {
                if let Some(listener) = &mut self.status {
                    listener.admit(&self.pool, &mut self.member);
                }
                return;
            }
        };
        if let Some((_, slot)) = self.request.as_mut().filter(|(asked, _)| *asked == id) {
            slot.get_or_insert(reply);
            self.dialer.note_root(self.pool.peer_address(id));
            return self.pool.close(id);
        }
        let peer = self.sessions.peer(id);
        let sockets = &mut self.dialer.with(&mut self.pool);
        match reply {
            Reply::Answered(frame) => {
                self.sessions.receive(id, &frame, &mut self.member, sockets);
                match peer {
                    Some(peer) => self.dialer.note_frame(peer),
                    None => self.note_address(id),
                }
            }
            Reply::Closed => self.sessions.closed(id, is_orderly, sockets),
            Reply::Unreachable(error) => {
                let refusal = error.is_gone().then(|| Refusal {
                    is_local: error.is_local(),
                    reason: &error,
                    remedy: error.obstacle().remedy(),
                });
                self.sessions.unreached(id, refusal, &mut self.member, sockets);
                if let Some(peer) = peer {
                    self.dialer.note_failure(peer, error);
                }
            }
        }
    }

    fn note_address(&mut self, id: ConnectionId) {
        if let Some((peer, address)) = self.sessions.peer(id).zip(self.pool.peer_address(id)) {
            self.dialer.note_connection(peer, address);
        }
    }

    fn handle_outputs(&mut self) {
        let sockets = &mut self.dialer.with(&mut self.pool);
        while let Some(output) = self.sessions.output(&mut self.member, sockets) {
            self.deferred.push(output);
        }
    }
}
