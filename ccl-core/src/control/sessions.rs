//! Carries a member's messages in order and exactly once, over connections that may break.
//!
//! Messages are numbered, and kept until the peer acknowledges them. A connection that breaks or
//! goes quiet is dialled again, and what the peer may lack is sent again. So the member hears of a
//! peer's end only when that peer's host refuses a connection. All else is silence, which it times.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::fmt::Display;
use core::mem::take;
use core::time::Duration;

use super::member::Member;
use super::overlay::Output;
use super::wire::{Wire, wire_enum};

/// Both ends may connect at once, and a replaced connection may still have something to deliver.
const MAX_OPEN: usize = 3;
/// The first dial after a break is made at once, since its refusal is how a death is noticed.
/// Further ones wait this long, and twice as long each time.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// The connections that [`Sessions`] use. Each has a number, which is never used again.
pub trait Sockets {
    /// Starts to connect to `peer`. The outcome goes to [`Sessions::opened`] or
    /// [`Sessions::unreached`].
    fn dial(&mut self, peer: usize, peer_info: &[u8]) -> u64;

    /// Sends `frame` on an open connection.
    fn send(&mut self, connection: u64, frame: &[u8]);

    /// Closes a connection, or stops dialling it.
    fn close(&mut self, connection: u64);
}

enum Frame {
    /// Starts a connection. After `earlier_dials`, the connection replaces those before it.
    Greeting { rank: usize, earlier_dials: u64, peer_info: Vec<u8> },
    /// Message `number`, from a rank that has `received` that many.
    Message { number: u64, received: u64, bytes: Vec<u8> },
    /// The sender closes the link.
    Last { bytes: Vec<u8> },
}

wire_enum!(Frame {
    0 => Greeting { rank, earlier_dials, peer_info },
    1 => Message { number, received, bytes },
    2 => Last { bytes },
});

#[derive(Debug, Default)]
struct Session {
    /// From the peer's greeting, for a rank that has no directory yet.
    peer_info: Vec<u8>,
    /// The first is used for sending.
    open: Vec<u64>,
    /// The oldest dial, which may only be slow, and the newest, which is not backing off.
    dials: Vec<u64>,
    earlier_dials: u64,
    last_dial: Duration,
    /// The least time between two dials, which grows until the peer is heard.
    pause: Duration,
    /// Each with the time when it was first sent.
    unacknowledged: VecDeque<(Duration, Vec<u8>)>,
    acknowledged: u64,
    received: u64,
    heard: Duration,
    /// The peer is known to have heard from this rank at this time or later.
    confirmed: Duration,
}

impl Session {
    fn transmit(&self, first: usize, sockets: &mut dyn Sockets) {
        let Some(&connection) = self.open.first() else { return };
        for (index, (_, bytes)) in self.unacknowledged.iter().enumerate().skip(first) {
            let (number, received) = (self.acknowledged + index as u64, self.received);
            let frame = Frame::Message { number, received, bytes: bytes.clone() };
            sockets.send(connection, &frame.to_bytes());
        }
    }

    fn acknowledge(&mut self, count: u64) {
        while self.acknowledged < count
            && let Some((sent, _)) = self.unacknowledged.pop_front()
        {
            (self.acknowledged, self.confirmed) = (self.acknowledged + 1, sent);
        }
    }

    fn next_dial(&self, member: &Member) -> Duration {
        let limits = member.limits();
        if self.open.is_empty() && self.dials.is_empty() {
            return self.last_dial + self.pause;
        }
        // TCP doubles its wait after each loss, so it may stay quiet long after an outage.
        (self.heard + limits.overdue()).max(self.last_dial + limits.dial_interval())
    }
}

/// One rank's sessions with its peers. Every method takes the same [`Member`], whose time is used.
#[derive(Debug, Default)]
pub struct Sessions {
    sessions: BTreeMap<usize, Session>,
    /// The peer of each connection that has been dialled or has greeted.
    peers: BTreeMap<u64, usize>,
}

impl Sessions {
    /// Carries out the member's outputs, up to the first that is not for a peer.
    pub fn output(&mut self, member: &mut Member, sockets: &mut dyn Sockets) -> Option<Output> {
        loop {
            match member.output()? {
                Output::Send { peer, bytes } => {
                    let session = self.session(peer, member.now());
                    session.unacknowledged.push_back((member.now(), bytes));
                    session.transmit(session.unacknowledged.len() - 1, sockets);
                    if session.earlier_dials == 0 && session.open.is_empty() {
                        self.dial(peer, member, sockets);
                    }
                }
                Output::Close { peer, bytes } => {
                    let last = Frame::Last { bytes }.to_bytes();
                    let open = self.sessions.get(&peer).into_iter().flat_map(|it| &it.open);
                    open.for_each(|connection| sockets.send(*connection, &last));
                    self.remove(peer, sockets);
                }
                output => return Some(output),
            }
        }
    }

    /// Dials where that is due, and returns when to call again.
    pub fn tick(&mut self, member: &Member, sockets: &mut dyn Sockets) -> Option<Duration> {
        let due = self.sessions.iter().filter(|(_, it)| it.next_dial(member) <= member.now());
        for peer in due.map(|(peer, _)| *peer).collect::<Vec<_>>() {
            self.dial(peer, member, sockets);
        }
        self.sessions.values().map(|session| session.next_dial(member)).min()
    }

    /// Handles a dial that has succeeded.
    pub fn opened(&mut self, connection: u64, member: &Member, sockets: &mut dyn Sockets) {
        let Some((peer, session)) = self.session_of(connection) else { return };
        let (rank, earlier_dials) = (member.rank(), session.earlier_dials - 1);
        let peer_info = member.directory().map(|all| all[rank].clone()).unwrap_or_default();
        sockets.send(connection, &Frame::Greeting { rank, earlier_dials, peer_info }.to_bytes());
        session.dials.retain(|other| *other != connection);
        self.attach(peer, connection, true, sockets);
    }

    /// Handles a frame from a connection, which may be one that a peer has just made.
    pub fn receive(
        &mut self,
        connection: u64,
        frame: &[u8],
        member: &mut Member,
        sockets: &mut dyn Sockets,
    ) {
        let now = member.now();
        match (Frame::from_bytes(frame), self.session_of(connection)) {
            (Some(Frame::Greeting { rank, earlier_dials, peer_info }), None)
                if member.greet(rank) =>
            {
                let session = self.session(rank, now);
                let replaces = earlier_dials > 0 || session.open.is_empty();
                session.peer_info = peer_info;
                self.attach(rank, connection, replaces, sockets);
            }
            (_, None) => sockets.close(connection),
            (Some(Frame::Message { number, received, bytes }), Some((peer, session))) => {
                session.acknowledge(received);
                if number == session.received {
                    (session.received, session.heard) = (number + 1, now);
                    session.pause = Duration::ZERO;
                    let dials = take(&mut session.dials);
                    self.close(dials, sockets);
                    member.receive(peer, &bytes);
                }
            }
            (Some(Frame::Last { bytes }), Some((peer, _))) => {
                self.report_confirmation(member);
                member.receive(peer, &bytes);
            }
            // No message is empty, so the member reports this as garbled.
            (_, Some((peer, _))) => member.receive(peer, &[]),
        }
    }

    /// Handles the end of an open connection, whatever its cause.
    pub fn closed(&mut self, connection: u64, sockets: &mut dyn Sockets) {
        let Some((_, session)) = self.session_of(connection) else { return };
        let was_sending = session.open.first() == Some(&connection);
        session.open.retain(|other| *other != connection);
        session.dials.retain(|other| *other != connection);
        if was_sending {
            session.transmit(0, sockets);
        }
        self.peers.remove(&connection);
    }

    /// Handles a dial that has failed. A `refusal` is the peer's own host saying that the peer does
    /// not listen there any more, as a reason and a remedy.
    pub fn unreached(
        &mut self,
        connection: u64,
        refusal: Option<(&dyn Display, &str)>,
        member: &mut Member,
        sockets: &mut dyn Sockets,
    ) {
        let Some((peer, session)) = self.session_of(connection) else { return };
        // An open connection may still bring the peer's last message.
        let refusal = refusal.filter(|_| session.open.is_empty());
        self.closed(connection, sockets);
        if let Some((reason, remedy)) = refusal {
            self.report_confirmation(member);
            member.unreached(peer, true, reason, remedy);
            self.remove(peer, sockets);
        }
    }

    /// Whether every message has been handed to a connection.
    pub fn is_flushed(&self) -> bool {
        self.sessions.values().all(|it| it.unacknowledged.is_empty() || !it.open.is_empty())
    }

    /// The peer that a connection leads to.
    pub fn peer(&self, connection: u64) -> Option<usize> {
        self.peers.get(&connection).copied()
    }

    /// The peers, in order.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.sessions.keys().copied()
    }

    /// The connection that is used for sending to `peer`, or else the oldest that is being dialled.
    pub fn connection(&self, peer: usize) -> Option<u64> {
        self.sessions.get(&peer).and_then(|it| it.open.first().or(it.dials.first())).copied()
    }

    fn session(&mut self, peer: usize, now: Duration) -> &mut Session {
        let new = || Session { heard: now, confirmed: now, ..Session::default() };
        self.sessions.entry(peer).or_insert_with(new)
    }

    fn session_of(&mut self, connection: u64) -> Option<(usize, &mut Session)> {
        let peer = self.peer(connection)?;
        Some((peer, self.sessions.get_mut(&peer)?))
    }

    fn dial(&mut self, peer: usize, member: &Member, sockets: &mut dyn Sockets) {
        let session = self.session(peer, member.now());
        let peer_info = member.directory().map_or(&session.peer_info, |all| &all[peer]);
        let connection = sockets.dial(peer, peer_info);
        let replaced = session.dials.split_off(session.dials.len().min(1));
        session.dials.push(connection);
        (session.earlier_dials, session.last_dial) = (session.earlier_dials + 1, member.now());
        session.pause = (2 * session.pause).max(FIRST_PAUSE).min(member.limits().dial_interval());
        self.peers.insert(connection, peer);
        self.close(replaced, sockets);
    }

    fn attach(&mut self, peer: usize, connection: u64, sends: bool, sockets: &mut dyn Sockets) {
        let Some(session) = self.sessions.get_mut(&peer) else { return };
        session.open.insert(usize::from(!sends), connection);
        if sends {
            session.transmit(0, sockets);
        }
        let mut spare = take(&mut session.dials);
        spare.extend(session.open.drain(session.open.len().min(MAX_OPEN)..));
        self.peers.insert(connection, peer);
        self.close(spare, sockets);
    }

    fn remove(&mut self, peer: usize, sockets: &mut dyn Sockets) {
        if let Some(Session { open, dials, .. }) = self.sessions.remove(&peer) {
            self.close([open, dials].concat(), sockets);
        }
    }

    fn close(&mut self, connections: Vec<u64>, sockets: &mut dyn Sockets) {
        for connection in connections {
            self.peers.remove(&connection);
            sockets.close(connection);
        }
    }

    fn report_confirmation(&self, member: &mut Member) {
        member.set_confirmed(self.sessions.values().map(|session| session.confirmed).min());
    }
}
