//! Runs one rank's [`Member`] over sockets.
//!
//! The control thread turns it when something arrives. Callers turn it too, so what they ask for
//! is on the wire when they return, even if the process exits next.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ccl_core::control::{Limits, Member, Output};
use ccl_core::{Error, Health, Result};
use nix::sys::epoll::Epoll;

use super::contact::Contact;
use super::hub::{Attempts, Event, Hub, Line};
use super::interfaces::LocalAddress;
use super::key::{Key, random};
use super::service::{self, Task, lock};
use super::system::system_error;

/// Starts a caller's first frame, which gives its rank.
const INTRODUCTION: u8 = 0xff;

/// A rank's listener before it knows its place in the job. Callers wait in the kernel meanwhile.
pub(super) struct Door {
    hub: Hub,
    pub key: Key,
    pub card: Vec<u8>,
}

impl Door {
    pub fn open(key: Key, addresses: &[LocalAddress]) -> Result<Self> {
        let mut card = Contact { token: random()?, addresses: any_port(addresses) };
        let mut hub = Hub::new(card.card_key(&key))?;
        card.addresses = hub.listen(&card.addresses).map_err(|e| system_error("listen", e))?;
        Ok(Self { hub, key, card: card.encode() })
    }
}

pub(super) fn any_port(addresses: &[LocalAddress]) -> Vec<SocketAddr> {
    addresses.iter().map(|address| SocketAddr::new(address.ip, 0)).collect()
}

/// How a question put to a listener outside the overlay ended.
pub(super) enum Reply {
    Answered(Vec<u8>),
    HungUp,
    Unreached(Attempts),
}

pub(super) struct Node {
    epoll: Arc<Epoll>,
    health: Arc<Health>,
    state: Mutex<State>,
    changed: Condvar,
}

pub(super) struct State {
    pub member: Member,
    pub hub: Hub,
    /// The line on which set-up has asked a question, and the reply once it has come.
    pub question: Option<(Line, Option<Reply>)>,
    /// Until set-up is over, running out of descriptors is a failure and not a delay.
    pub setting_up: bool,
    rank: usize,
    key: Key,
    addresses: Vec<LocalAddress>,
    /// The first is used for sending. There are two when both ends called at once.
    lines: BTreeMap<usize, Vec<Line>>,
    peers: BTreeMap<Line, usize>,
    started: Instant,
    next_turn: Instant,
    has_left: bool,
}

impl Node {
    pub fn start(
        door: Door,
        (rank, size): (usize, usize),
        limits: Limits,
        addresses: &[LocalAddress],
        health: Arc<Health>,
    ) -> Result<Arc<Self>> {
        let (epoll, started) = (door.hub.epoll(), Instant::now());
        let state = Mutex::new(State {
            member: Member::new(rank, size, limits, Duration::ZERO),
            hub: door.hub,
            question: None,
            setting_up: true,
            rank,
            key: door.key,
            addresses: addresses.to_vec(),
            lines: BTreeMap::new(),
            peers: BTreeMap::new(),
            started,
            next_turn: started,
            has_left: false,
        });
        let node = Arc::new(Self { epoll, health, state, changed: Condvar::new() });
        service::start(node.clone())?;
        node.health.on_failure(|_| service::wake());
        Ok(node)
    }

    /// Runs `action`, and carries out what follows from it.
    pub fn act<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let (result, sooner) = self.step(action);
        if sooner {
            service::wake();
        }
        result
    }

    /// Waits until `ready` gives a value, or gives `None` at `deadline`.
    pub fn wait<T>(
        &self,
        deadline: Instant,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut state = lock(&self.state);
        loop {
            if let Some(value) = ready(&mut state) {
                return Some(value);
            }
            let left = deadline.checked_duration_since(Instant::now())?;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Like [`wait`](Self::wait), but a failure of the communicator ends it too.
    pub fn wait_healthy<T>(
        &self,
        deadline: Instant,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let outcome = self.wait(deadline, |state| {
            ready(state).map(Ok).or_else(|| state.member.failure().cloned().map(Err))
        });
        outcome.transpose().map_err(|error| self.health.fail(error))
    }

    /// Records `error`, or its true cause, and returns the failure that stands.
    pub fn fail(&self, error: Error) -> Error {
        const LONGEST_INQUIRY: Duration = Duration::from_secs(1);
        self.act(|state| state.member.suspect(error.clone()));
        let deadline = Instant::now() + LONGEST_INQUIRY;
        let verdict = self.wait(deadline, |state| state.member.failure().cloned());
        self.health.fail(verdict.unwrap_or(error))
    }

    /// Says goodbye and closes every socket, without waiting.
    pub fn leave(&self) {
        self.step(|state| {
            state.member.leave();
            state.carry_out();
            state.hub.close_all();
            state.has_left = true;
        });
        service::wake();
    }

    /// Also returns whether the control thread must come back sooner than it planned to.
    fn step<T>(&self, action: impl FnOnce(&mut State) -> T) -> (T, bool) {
        let mut state = lock(&self.state);
        let now = state.started.elapsed();
        state.member.set_time(now);
        if let (None, Err(error)) = (state.member.failure(), self.health.check()) {
            state.member.fail(error);
        }
        let planned = state.next_turn;
        let result = action(&mut state);
        state.advance();
        let (sooner, failure) = (state.next_turn < planned, state.member.failure().cloned());
        drop(state);
        // Outside the lock, since this runs other modules' watchers.
        if let (Some(error), Ok(())) = (failure, self.health.check()) {
            self.health.fail(error);
        }
        self.changed.notify_all();
        (result, sooner)
    }
}

impl Task for Node {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn turn(&self) -> Option<Instant> {
        self.step(|_| ());
        let state = lock(&self.state);
        (!state.has_left).then_some(state.next_turn)
    }

    fn exit(&self) {
        self.leave();
    }
}

impl State {
    /// Calls the listener on `card`.
    pub fn dial(&mut self, card: &[u8]) -> Line {
        let Some(mut card) = Contact::decode(card) else { return self.hub.dial(self.key, &[]) };
        let is_near = |ip| self.addresses.iter().any(|own| own.is_near(ip) && !own.is_bridge());
        card.addresses.sort_by_key(|address| !is_near(address.ip()));
        self.hub.dial(card.card_key(&self.key), &card.addresses)
    }

    fn advance(&mut self) {
        if self.has_left {
            return;
        }
        self.carry_out();
        for event in self.hub.poll() {
            self.handle(event);
            self.carry_out();
        }
        let tick = self.started + self.member.tick();
        self.carry_out();
        self.next_turn = self.hub.deadline().map_or(tick, |deadline| deadline.min(tick));
    }

    fn handle(&mut self, event: Event) {
        let (line, reply) = match event {
            Event::Frame(line, frame) => (line, Reply::Answered(frame)),
            Event::Closed(line) => (line, Reply::HungUp),
            Event::Unreached(line, attempts) => (line, Reply::Unreached(attempts)),
            Event::Starved(error) if self.setting_up => return self.member.fail(error),
            Event::Starved(_) => return,
        };
        if let Some((_, slot)) = self.question.as_mut().filter(|(asked, _)| *asked == line) {
            slot.get_or_insert(reply);
            return self.hub.close(line);
        }
        match (self.peers.get(&line), reply) {
            (Some(&peer), Reply::Answered(frame)) => self.member.receive(peer, &frame),
            (Some(&peer), ending) => {
                self.peers.remove(&line);
                let lines = self.lines.entry(peer).or_default();
                lines.retain(|other| *other != line);
                match ending {
                    _ if !lines.is_empty() => {}
                    Reply::Unreached(attempts) => {
                        self.member.unreached(peer, attempts.were_refused(), &attempts);
                    }
                    _ => self.member.closed(peer),
                }
            }
            (None, Reply::Answered(frame)) => match frame[..] {
                [INTRODUCTION, a, b, c, d] => {
                    self.attach(line, u32::from_le_bytes([a, b, c, d]) as usize);
                }
                _ => self.hub.close(line),
            },
            (None, _) => {}
        }
    }

    fn attach(&mut self, line: Line, peer: usize) {
        self.peers.insert(line, peer);
        self.lines.entry(peer).or_default().push(line);
    }

    fn carry_out(&mut self) {
        while let Some(output) = self.member.output() {
            match output {
                Output::Send { peer, bytes } => {
                    let line = self.line_to(peer);
                    self.hub.send(line, &bytes);
                }
                Output::Close { peer, bytes } => {
                    for line in self.lines.remove(&peer).unwrap_or_default() {
                        self.hub.send(line, &bytes);
                        self.hub.close(line);
                        self.peers.remove(&line);
                    }
                }
            }
        }
    }

    fn line_to(&mut self, peer: usize) -> Line {
        if let Some(line) = self.lines.get(&peer).and_then(|lines| lines.first()) {
            return *line;
        }
        let card = self.member.directory().and_then(|cards| cards.get(peer)).cloned();
        let line = self.dial(&card.unwrap_or_default());
        self.hub.send(line, &[&[INTRODUCTION][..], &(self.rank as u32).to_le_bytes()].concat());
        self.attach(line, peer);
        line
    }
}
