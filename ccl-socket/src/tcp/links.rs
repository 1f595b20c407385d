//! One connection for each link of a transport, whichever end connects first.
//!
//! Each end connects when it first needs a link, and the other end's welcome opens it. If both have
//! sent a hello, the lower rank's connection wins.
//!
//! Either end may later replace a link's connection. Its hello then has a higher *generation* than
//! any that has opened the link, so a replayed hello is refused. The higher generation wins.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, mem};

use ccl_core::transport::Identity;
use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::connector::Connector;
use super::diagnosis::ConnectError;
use super::dial::Dial;
use super::handshake::{Incoming, Stage};
use super::key::Key;
use super::limits::DIAL_ROUND;
use super::manager::{ConnectionManager, Event};
use super::ports::Ports;
use super::socket::{self, Stream};

const TIMER: u64 = 1 << 62;
/// In place of the next generation, for a link that takes no more connections.
const CLOSED: u32 = u32::MAX;

/// A link's peer and channel.
pub type LinkKey = (usize, u8);

/// A link's connection.
pub struct Opened {
    /// It is past the handshake.
    pub stream: Stream,
    /// `false` if it may replace another at either end. Both ends agree on that.
    pub is_first: bool,
}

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
    /// Whether peers' first connections are left unanswered for now.
    is_holding: bool,
    allows_reconnects: bool,
    dials: HashMap<LinkKey, Dial>,
    /// For links whose last dial was stopped, its generation. The peer may have accepted that.
    stopped_dials: HashMap<LinkKey, u32>,
    /// No dial is due before this.
    next_dial: Option<Instant>,
    /// The lowest generation that may still open each link that has opened or failed.
    generations: HashMap<LinkKey, u32>,
    outcomes: Vec<(LinkKey, Result<Opened, LinkError>)>,
}

impl LinkManager {
    /// Only managers of one communicator that have the same `purpose` can connect to each other.
    pub fn new(identity: &Identity, purpose: &'static str) -> io::Result<Self> {
        let key = listener_key(identity, purpose, identity.rank);
        let manager = ConnectionManager::with_goals(key, Stage::Hello, Stage::Welcome)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        manager.watch(&timer, TIMER)?;
        Ok(Self {
            manager,
            identity: identity.clone(),
            purpose,
            timer,
            timer_deadline: None,
            alarm: None,
            waiting: HashMap::new(),
            is_holding: false,
            allows_reconnects: true,
            dials: HashMap::new(),
            stopped_dials: HashMap::new(),
            next_dial: None,
            generations: HashMap::new(),
            outcomes: Vec::new(),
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

    /// Gives each link one connection only, for an owner that cannot send again what was lost.
    pub fn refuse_reconnects(&mut self) {
        self.allows_reconnects = false;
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
        let dial = self.dials.get(&link)?;
        self.manager.report(id_of(link)).or_else(|| Some(dial.error.clone().unwrap_or_default()))
    }

    /// Listens on one more address, and returns it with its port.
    pub fn listen(&mut self, ip: IpAddr) -> io::Result<SocketAddr> {
        let bound = self.manager.listen((ip, 0).into())?;
        // A launcher may open its ranks' transports, and then fork the ranks.
        self.manager.inherit_listeners_on_fork();
        Ok(bound)
    }

    /// Starts to open `link`, unless that has been done. `addresses` are in order of preference.
    /// It keeps trying for somewhat over the peer timeout, unless the peer has gone from this host.
    pub fn connect(&mut self, link: LinkKey, addresses: &[SocketAddr]) -> io::Result<()> {
        if self.generations.contains_key(&link) {
            return Ok(());
        }
        self.start(link, Dial::new(addresses, 0, Instant::now()))
    }

    /// Starts to replace the connection of `link`, which led to `known`, after a `pause`.
    pub fn reconnect(
        &mut self,
        link: LinkKey,
        addresses: &[SocketAddr],
        known: Option<IpAddr>,
        pause: Duration,
    ) -> io::Result<()> {
        let unused = self.stopped_dials.remove(&link).map_or(0, |it| it.saturating_add(1));
        let mut dial =
            Dial::new(addresses, self.generation(link).max(unused), Instant::now() + pause);
        dial.known = known;
        self.start(link, dial)
    }

    /// Stops dialling `link`, and refuses it from now on.
    pub fn close(&mut self, link: LinkKey) {
        self.stop(link, CLOSED);
    }

    /// Whether this end is trying to open a link.
    #[inline]
    pub fn is_connecting(&self) -> bool {
        !self.dials.is_empty()
    }

    /// Leaves peers' first connections unanswered in later polls, or stops doing so.
    pub fn hold_new_links(&mut self, is_holding: bool) {
        self.is_holding = is_holding;
    }

    /// Whether a peer's connection is unanswered.
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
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
    pub fn take_outcomes(&mut self) -> Vec<(LinkKey, Result<Opened, LinkError>)> {
        mem::take(&mut self.outcomes)
    }

    fn generation(&self, link: LinkKey) -> u32 {
        self.generations.get(&link).copied().unwrap_or(0)
    }

    fn start(&mut self, link: LinkKey, dial: Dial) -> io::Result<()> {
        let due = self.dials.entry(link).or_insert(dial).due;
        match due <= Instant::now() {
            true => self.advance_dial(link),
            false => self.plan(due),
        }
        let events = self.manager.take_events();
        self.handle(events).map(drop)
    }

    fn plan(&mut self, due: Instant) {
        self.next_dial = self.next_dial.into_iter().chain([due]).min();
    }

    /// Starts the next round of a dial, or ends the present one.
    fn advance_dial(&mut self, link @ (peer, channel): LinkKey) {
        let Some(dial) = self.dials.get_mut(&link) else { return };
        match self.manager.report(id_of(link)) {
            Some(tried) if tried.was_accepted() => dial.extend(Instant::now()),
            Some(tried) => return self.end_round(link, tried),
            None => {
                let rank = (self.identity.rank as u32).to_le_bytes();
                let label = [&[channel][..], &rank, &dial.generation.to_le_bytes()].concat();
                let key = listener_key(&self.identity, self.purpose, peer);
                let connector = Connector::new(key, &dial.addresses).known_at(dial.known);
                // Dropping a connection that the peer has accepted is safe if another may follow.
                let connector = connector.probed(self.allows_reconnects).with_label(&label);
                self.manager.connect(id_of(link), connector);
                dial.due = Instant::now() + DIAL_ROUND;
            }
        }
        let due = dial.due;
        self.plan(due);
    }

    fn end_round(&mut self, link: LinkKey, error: ConnectError) {
        let Some(dial) = self.dials.get_mut(&link) else { return };
        self.manager.cancel(id_of(link));
        let (last_error, due) = (dial.retry(error, self.manager.peer_timeout()), dial.due);
        match last_error {
            Some(error) => self.give_up(link, LinkError::Unreachable(error)),
            None => self.plan(due),
        }
    }

    fn handle(&mut self, events: Vec<Event>) -> io::Result<Vec<u64>> {
        let (mut ready, mut failed, mut accept_error) = (Vec::new(), Vec::new(), None);
        for event in events {
            match event {
                Event::Incoming(incoming) => self.note_incoming(incoming),
                Event::CannotAccept(cause) => accept_error = Some(cause),
                Event::Connected(id, stream) => {
                    if let Some(dial) = self.dials.get(&link_of(id)) {
                        self.open(link_of(id), stream, dial.generation);
                    }
                }
                Event::Unreachable(id, error) => failed.push((id, LinkError::Unreachable(error))),
                Event::OutOfFiles(id, cause) => failed.push((id, LinkError::OutOfFiles(cause))),
                Event::Ready(TIMER) => {}
                Event::Ready(token) => ready.push(token),
            }
        }
        self.accept_winners();
        for (id, error) in failed {
            match error {
                LinkError::Unreachable(error) => self.end_round(link_of(id), error),
                error => self.give_up(link_of(id), error),
            }
        }
        if self.next_dial.take_if(|time| *time <= Instant::now()).is_some() {
            let dials: Vec<_> = self.dials.iter().map(|(link, dial)| (*link, dial.due)).collect();
            for (link, due) in dials {
                if due <= Instant::now() { self.advance_dial(link) } else { self.plan(due) }
            }
        }
        self.set_timer()?;
        accept_error.map_or(Ok(ready), |cause| Err(cause.into()))
    }

    fn note_incoming(&mut self, incoming: Incoming) {
        let [_, channel, a, b, c, d, ..] = incoming.label();
        let link = (u32::from_le_bytes([a, b, c, d]) as usize, channel);
        // A peer that had to wait has tried several addresses by now, and its first is its best.
        let merit = |it: &Incoming| (generation_of(it), Reverse(it.label()[0]));
        // Hellos of equal merit are from different rounds, and a round starts when the last is over.
        let is_best = self.waiting.get(&link).is_none_or(|other| {
            let is_replay = incoming.label() == other.label();
            !is_replay && (merit(&incoming) >= merit(other) || other.has_ended())
        });
        let is_fresh = (self.generation(link)..CLOSED).contains(&generation_of(&incoming));
        if is_best && is_fresh && link.0 < self.identity.size {
            self.waiting.insert(link, incoming);
        }
    }

    fn accept_winners(&mut self) {
        let Self { manager, dials, is_holding, identity: Identity { rank, .. }, .. } = self;
        let wins = |link: &LinkKey, incoming: &mut Incoming| {
            let theirs = (generation_of(incoming), Reverse(link.0));
            let ours = dials.get(link).filter(|_| manager.has_sent_hello(id_of(*link)));
            ours.is_none_or(|dial| theirs > (dial.generation, Reverse(*rank)))
                && !(*is_holding && theirs.0 == 0)
        };
        for (link, mut incoming) in self.waiting.extract_if(wins).collect::<Vec<_>>() {
            let generation = generation_of(&incoming);
            // A peer whose connection has been reset meanwhile will send the same hello again.
            if incoming.welcome() {
                self.open(link, incoming.accept(), generation);
            }
        }
    }

    fn open(&mut self, link @ (peer, channel): LinkKey, stream: Stream, generation: u32) {
        self.stop(link, generation.saturating_add(1));
        socket::keep_alive(&stream, self.manager.peer_timeout());
        if let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr()) {
            let purpose = self.purpose;
            log::debug!("{purpose}: channel {channel} to rank {peer} is {ours} to {theirs}");
        }
        self.outcomes.push((link, Ok(Opened { stream, is_first: generation == 0 })));
    }

    fn give_up(&mut self, link: LinkKey, error: LinkError) {
        if self.dials.contains_key(&link) {
            self.stop(link, self.generation(link).max(1));
            self.outcomes.push((link, Err(error)));
        }
    }

    /// Closes the link's connections that are opening, but for those of generation `next` or later.
    fn stop(&mut self, link: LinkKey, next: u32) {
        let next = if self.allows_reconnects { next } else { CLOSED };
        self.generations.insert(link, next);
        self.manager.cancel(id_of(link));
        if let Some(dial) = self.dials.remove(&link).filter(|dial| dial.generation >= next) {
            self.stopped_dials.insert(link, dial.generation);
        }
        self.next_dial = self.next_dial.filter(|_| !self.dials.is_empty());
        if self.waiting.get(&link).is_some_and(|incoming| generation_of(incoming) < next) {
            self.waiting.remove(&link);
        }
    }

    fn set_timer(&mut self) -> nix::Result<()> {
        let deadline =
            self.manager.deadline().into_iter().chain(self.alarm).chain(self.next_dial).min();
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

fn generation_of(incoming: &Incoming) -> u32 {
    let [_, _, _, _, _, _, a, b, c, d, ..] = incoming.label();
    u32::from_le_bytes([a, b, c, d])
}

fn id_of((peer, channel): LinkKey) -> u64 {
    (peer as u64) << 8 | u64::from(channel)
}

fn link_of(id: u64) -> LinkKey {
    ((id >> 8) as usize, id as u8)
}
