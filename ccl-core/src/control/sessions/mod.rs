//! Carries a member's messages in order and exactly once, over connections that may break.
//!
//! Messages are numbered, and kept until the peer acknowledges them. A connection that breaks or
//! goes quiet is dialled again, and what the peer may lack is sent again. So the member hears of a
//! peer's end only when a connection is refused. All else is silence, which it times.

mod lifeline;
mod session;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt::Display;
use core::mem::take;
use core::time::Duration;

use self::session::{Frame, Session};
use super::member::Member;
use super::message::Message;
use super::overlay::Output;
use super::wire::Wire;

/// Both ends may connect at once, and a replaced connection may still have something to deliver.
const MAX_OPEN: usize = 3;
/// The first dial after a break is made at once, since its refusal is how a death is noticed.
/// Further ones wait this long, and twice as long each time.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// How long a peer without a lifeline is refused before it is given up. By then a rank that has seen
/// its end has said so, and a firewall that is the cause has blocked other sessions too.
const EVIDENCE_WAIT: Duration = Duration::from_millis(200);

/// The connections that [`Sessions`] use. Each has a number, which is never used again.
pub trait Sockets {
    /// Starts to connect to `peer`. The outcome goes to [`Sessions::opened`] or
    /// [`Sessions::unreached`].
    fn dial(&mut self, peer: usize, peer_info: &[u8]) -> u64;

    /// Sends `frame` on an open connection.
    fn send(&mut self, connection: u64, frame: &[u8]);

    /// Closes a connection, or stops dialling it.
    fn close(&mut self, connection: u64);

    /// Whether `peer` has been reached on another host.
    fn is_remote(&self, peer: usize) -> bool;
}

/// An answer to a dial, which says that the peer does not listen there any more.
pub struct Refusal<'a> {
    /// Whether it has come from this rank's own host.
    pub is_local: bool,
    /// For an error's text.
    pub reason: &'a dyn Display,
    /// For an error's remedy.
    pub remedy: &'a str,
}

/// One rank's sessions with its peers. Every method takes the same [`Member`], whose time is used.
#[derive(Debug, Default)]
pub struct Sessions {
    sessions: BTreeMap<usize, Session>,
    /// The peer of each connection that has been dialled or has greeted.
    peers: BTreeMap<u64, usize>,
    /// Set when this rank leaves.
    lingering_until: Option<Duration>,
}

impl Sessions {
    /// Carries out the member's outputs, up to the first that is not for a peer.
    pub fn output(&mut self, member: &mut Member, sockets: &mut dyn Sockets) -> Option<Output> {
        loop {
            match member.output()? {
                Output::Send { .. } if self.lingering_until.is_some() => {}
                Output::Send { peer, bytes } => {
                    let session = self.session(peer, member.now());
                    session.unacknowledged.push_back((member.now(), bytes));
                    session.transmit(session.unacknowledged.len() - 1, sockets);
                    if session.earlier_dials == 0 && session.open.is_empty() {
                        self.dial(peer, member, sockets);
                    }
                }
                Output::Close { peer, bytes } => {
                    let stops_peer = matches!(
                        Message::from_bytes(&bytes),
                        Some(Message::Expelled | Message::Disbanded)
                    );
                    let last = Frame::Last { bytes }.to_bytes();
                    let Some(session) = self.sessions.get_mut(&peer) else { continue };
                    if session.last.is_none() {
                        session.open.iter().for_each(|connection| sockets.send(*connection, &last));
                        // A reset may lose those copies, and a peer that saw only the lifeline's
                        // end would take this rank for dead and go on without it.
                        if stops_peer {
                            let lifelines = session.lifeline.open_connections();
                            lifelines.iter().for_each(|it| sockets.send(*it, &last));
                        }
                        session.last = Some(last);
                    }
                    if !session.lingers {
                        self.remove(peer, sockets);
                    }
                }
                output => return Some(output),
            }
        }
    }

    /// Makes the member leave. A goodbye that is lost makes a rank look dead, so the sessions with
    /// the peers on other hosts go on until these have answered it, or have been silent too long.
    pub fn leave(&mut self, member: &mut Member, sockets: &mut dyn Sockets) {
        while self.output(member, sockets).is_some() {}
        self.sessions
            .iter_mut()
            .for_each(|(peer, session)| session.lingers = sockets.is_remote(*peer));
        member.leave();
        while self.output(member, sockets).is_some() {}
        self.lingering_until = Some(member.now() + member.limits().longest_silence());
    }

    /// Whether this rank has left, and has nothing more to tell its peers.
    pub fn is_over(&self, member: &Member) -> bool {
        self.lingering_until.is_some_and(|time| self.sessions.is_empty() || time <= member.now())
    }

    /// Dials where that is due, and returns when to call again.
    pub fn tick(&mut self, member: &Member, sockets: &mut dyn Sockets) -> Option<Duration> {
        let due = self.sessions.iter().filter(|(_, it)| it.next_dial(member) <= member.now());
        for peer in due.map(|(peer, _)| *peer).collect::<Vec<_>>() {
            self.dial(peer, member, sockets);
        }
        let mut next = self.lingering_until;
        for (&peer, session) in &mut self.sessions {
            let is_remote = sockets.is_remote(peer);
            if session.next_lifeline(is_remote).is_some_and(|time| time <= member.now()) {
                let connection = sockets.dial(peer, session.peer_info(peer, member));
                (session.lifeline.ours, session.lifeline.is_dialling) = (Some(connection), true);
                session.lifeline.next_dial = member.now() + member.limits().dial_interval();
                self.peers.insert(connection, peer);
            }
            let times = session.next_lifeline(is_remote).into_iter().chain(next);
            next = times.chain([session.next_dial(member)]).min();
        }
        next
    }

    /// Handles a dial that has succeeded.
    pub fn opened(&mut self, connection: u64, member: &Member, sockets: &mut dyn Sockets) {
        let Some((peer, session)) = self.session_of(connection) else { return };
        let (rank, earlier_dials) = (member.rank(), session.earlier_dials - 1);
        if session.lifeline.ours == Some(connection) {
            session.lifeline.is_dialling = false;
            session.lifeline.note_opened(member.now());
            return sockets.send(connection, &Frame::Lifeline { rank }.to_bytes());
        }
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
        let (now, has_left) = (member.now(), self.lingering_until.is_some());
        match (Frame::from_bytes(frame), self.session_of(connection)) {
            (Some(Frame::Greeting { rank, earlier_dials, peer_info }), None)
                if member.greet(rank) =>
            {
                let session = self.session(rank, now);
                let replaces = earlier_dials > 0 || session.open.is_empty();
                session.peer_info = peer_info;
                self.attach(rank, connection, replaces, sockets);
            }
            (Some(Frame::Lifeline { rank }), None) => {
                let Some(Session { lifeline, .. }) = self.sessions.get_mut(&rank) else {
                    return self.discard([connection].into(), sockets);
                };
                let replaced = lifeline.theirs.replace(connection);
                lifeline.note_opened(now);
                self.peers.insert(connection, rank);
                self.discard(replaced.into_iter().collect(), sockets);
            }
            (_, None) => sockets.close(connection),
            (Some(Frame::Unused), Some(_)) => {
                self.closed(connection, false, sockets);
                sockets.close(connection);
            }
            (Some(Frame::Message { number, received, bytes }), Some((peer, session))) => {
                session.acknowledge(received);
                if number == session.received {
                    (session.received, session.heard) = (number + 1, now);
                    session.pause = Duration::ZERO;
                    let dials = take(&mut session.dials);
                    self.close(dials, sockets);
                    if !has_left {
                        member.receive(peer, &bytes);
                    }
                }
            }
            (_, Some((peer, _))) if has_left => self.remove(peer, sockets),
            (Some(Frame::Last { bytes }), Some((peer, _))) => {
                self.report_confirmation(member);
                member.receive(peer, &bytes);
            }
            // No message is empty, so the member reports this as garbled.
            (_, Some((peer, _))) => member.receive(peer, &[]),
        }
    }

    /// Handles the end of an open connection. It `is_orderly` unless it was a reset or an error.
    pub fn closed(&mut self, connection: u64, is_orderly: bool, sockets: &mut dyn Sockets) {
        let Some((_, session)) = self.session_of(connection) else { return };
        let was_sending = session.open.first() == Some(&connection);
        let was_lifeline = session.lifeline.remove(connection);
        session.open.retain(|other| *other != connection);
        session.dials.retain(|other| *other != connection);
        if is_orderly && (was_lifeline || session.open.is_empty()) {
            session.lifeline.has_ended = true;
            session.pause = session.pause.min(FIRST_PAUSE);
        }
        if was_sending {
            session.transmit(0, sockets);
        }
        self.peers.remove(&connection);
    }

    /// Handles a dial that has failed.
    pub fn unreached(
        &mut self,
        connection: u64,
        refusal: Option<Refusal<'_>>,
        member: &mut Member,
        sockets: &mut dyn Sockets,
    ) {
        let (now, has_left) = (member.now(), self.lingering_until.is_some());
        let is_any_blocked = self.sessions.values().any(|session| session.is_blocked);
        let Some(peer) = self.peer(connection) else { return };
        self.closed(connection, false, sockets);
        let session = self.session(peer, now);
        if session.open.is_empty() && !refusal.as_ref().is_some_and(|it| it.is_local) {
            session.cut_off_at.get_or_insert(now);
        }
        // An open connection may still bring the peer's last message.
        let Some(refusal) = refusal.filter(|_| session.open.is_empty()) else { return };
        let has_ended = refusal.is_local || session.lifeline.has_ended;
        session.is_blocked = !has_ended && session.lifeline.is_reliable(now);
        // Without a lifeline there is no telling. The peer is then given up, but not as dead.
        let is_early = now < session.heard + EVIDENCE_WAIT;
        if has_left || has_ended || !(session.is_blocked || is_any_blocked || is_early) {
            if !has_left && !has_ended {
                if !session.has_opened && member.forget(peer) {
                    return self.remove(peer, sockets);
                }
                // The peer may live, and must not take the end of its lifeline for a death.
                let lifelines = session.lifeline.open_connections();
                lifelines.iter().for_each(|it| sockets.send(*it, &Frame::Unused.to_bytes()));
            }
            // A member that has left has no link to give up.
            self.report_confirmation(member);
            member.unreached(peer, has_ended, refusal.reason, refusal.remedy);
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
        let connection = sockets.dial(peer, session.peer_info(peer, member));
        let replaced = session.dials.split_off(session.dials.len().min(1));
        session.dials.push(connection);
        (session.earlier_dials, session.last_dial) = (session.earlier_dials + 1, member.now());
        session.pause = (2 * session.pause).max(FIRST_PAUSE).min(member.limits().dial_interval());
        self.peers.insert(connection, peer);
        self.close(replaced, sockets);
    }

    fn attach(&mut self, peer: usize, connection: u64, sends: bool, sockets: &mut dyn Sockets) {
        let Some(session) = self.sessions.get_mut(&peer) else { return };
        (session.lifeline.has_ended, session.is_blocked) = (false, false);
        (session.cut_off_at, session.has_opened) = (None, true);
        session.open.insert(usize::from(!sends), connection);
        if sends {
            session.transmit(0, sockets);
        }
        let dials = take(&mut session.dials);
        let spare = session.open.split_off(session.open.len().min(MAX_OPEN));
        self.peers.insert(connection, peer);
        self.close(dials, sockets);
        self.discard(spare, sockets);
    }

    fn remove(&mut self, peer: usize, sockets: &mut dyn Sockets) {
        if let Some(Session { open, dials, lifeline, .. }) = self.sessions.remove(&peer) {
            self.close([open, dials, lifeline.connections()].concat(), sockets);
        }
    }

    fn close(&mut self, connections: Vec<u64>, sockets: &mut dyn Sockets) {
        for connection in connections {
            self.peers.remove(&connection);
            sockets.close(connection);
        }
    }

    /// Closes open connections, so that the peer does not take that for this rank's end.
    fn discard(&mut self, connections: Vec<u64>, sockets: &mut dyn Sockets) {
        connections.iter().for_each(|it| sockets.send(*it, &Frame::Unused.to_bytes()));
        self.close(connections, sockets);
    }

    fn report_confirmation(&self, member: &mut Member) {
        // A peer that has no lifeline gives this rank up long before the peer timeout.
        let is_cut_off = self.sessions.values().any(|session| {
            session.cut_off_at.is_some_and(|time| member.now() >= time + EVIDENCE_WAIT / 2)
        });
        member.set_confirmed(self.sessions.values().map(|it| it.confirmed).min(), is_cut_off);
    }
}
