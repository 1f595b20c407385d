//! Tries a peer's addresses until one proves the key.
//!
//! Attempts are staggered and then overlap, as in Happy Eyeballs, so an address that drops packets
//! costs a short delay and not a timeout.

use std::collections::{HashSet, VecDeque};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::Epoll;

use super::diagnosis::{ConnectError, describe, is_rejection};
use super::handshake::{Handshake, Stage};
use super::key::Key;
use super::limits::{CONNECT_STAGGER, HANDSHAKE_STAGGER, MAX_TRIES};
use super::socket::{self, Stream, edge_triggered};

/// What all connectors of a manager share.
pub(super) struct Context {
    /// The stage at which a connection is open.
    pub goal: Stage,
    pub peer_timeout: Duration,
    /// Addresses that had not connected when a later one won. They are tried last.
    pub slow: HashSet<IpAddr>,
}

pub(super) enum Progress {
    Waiting,
    Connected(Stream),
    Failed(ConnectError),
    /// The peer is not at fault, so the address will be tried again.
    OutOfFiles(Errno),
}

struct Attempt {
    address: SocketAddr,
    tries: u8,
    handshake: Handshake,
}

/// One outgoing connection, until it is open.
pub struct Connector {
    key: Key,
    /// Sent in the hello: the number of earlier attempts, then the owner's bytes.
    label: Vec<u8>,
    /// With the number of tries that each has had.
    untried: VecDeque<(SocketAddr, u8)>,
    attempts: Vec<Attempt>,
    not_before: Instant,
    error: ConnectError,
}

impl Connector {
    /// Connects to a listener that has `key`, at `addresses` in order of preference.
    pub fn new(key: Key, addresses: &[SocketAddr]) -> Self {
        let untried = addresses.iter().map(|&address| (address, 0)).collect();
        let (attempts, error) = Default::default();
        Self { key, label: vec![0], untried, attempts, not_before: Instant::now(), error }
    }

    pub(super) fn with_label(mut self, label: &[u8]) -> Self {
        self.label.extend(label);
        self
    }

    pub(super) fn put_last(&mut self, slow: &HashSet<IpAddr>) {
        self.untried.make_contiguous().sort_by_key(|(address, _)| slow.contains(&address.ip()));
    }

    /// Whether the peer can accept one of these connections without hearing more from this end.
    pub(super) fn has_sent_hello(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.handshake.stage >= Stage::Hello)
    }

    /// What would be reported if it gave up now.
    pub(super) fn report(&self) -> ConnectError {
        let pending = self.attempts.iter().map(|attempt| match attempt.handshake.stage {
            Stage::Start => (attempt.address, Errno::ETIMEDOUT),
            _ => (attempt.address, Errno::EINPROGRESS),
        });
        ConnectError(pending.chain(self.error.0.iter().copied()).collect())
    }

    /// When the next address is due.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.untried.front()?;
        let stagger = if self.has_sent_hello() { HANDSHAKE_STAGGER } else { CONNECT_STAGGER };
        self.attempts.last().map(|last| last.handshake.started + stagger).max(Some(self.not_before))
    }

    pub(super) fn advance(&mut self, context: &mut Context, epoll: &Epoll, token: u64) -> Progress {
        let mut index = 0;
        loop {
            while let Some(attempt) = self.attempts.get_mut(index) {
                match attempt.handshake.run(context.goal) {
                    Ok(()) => {
                        let earlier = self.attempts[..index].iter();
                        let slow = earlier.filter(|it| it.handshake.stage == Stage::Start);
                        context.slow.extend(slow.map(|attempt| attempt.address.ip()));
                        let stream = self.attempts.remove(index).handshake.stream;
                        _ = epoll.delete(&stream);
                        return Progress::Connected(stream);
                    }
                    Err(Errno::EAGAIN) => index += 1,
                    Err(cause) => {
                        let Attempt { address, tries, .. } = self.attempts.remove(index);
                        self.note_failure(address, tries, cause);
                    }
                }
            }
            let is_due = self.deadline().is_some_and(|deadline| deadline <= Instant::now());
            let Some(&(address, tries)) = self.untried.front().filter(|_| is_due) else { break };
            match self.start(address, context, epoll, token) {
                Ok(handshake) => self.attempts.push(Attempt { address, tries, handshake }),
                Err(cause @ (Errno::EMFILE | Errno::ENFILE)) => {
                    self.not_before = Instant::now() + CONNECT_STAGGER;
                    match self.attempts.is_empty() {
                        true => return Progress::OutOfFiles(cause),
                        false => return Progress::Waiting,
                    }
                }
                Err(cause) => self.note_failure(address, tries, cause),
            }
            self.untried.pop_front();
        }
        match self.attempts.is_empty() && self.untried.is_empty() {
            true => Progress::Failed(mem::take(&mut self.error)),
            false => Progress::Waiting,
        }
    }

    fn start(
        &mut self,
        address: SocketAddr,
        context: &Context,
        epoll: &Epoll,
        token: u64,
    ) -> nix::Result<Handshake> {
        let stream = socket::connect(address, context.peer_timeout)?;
        epoll.add(&stream, edge_triggered(token))?;
        let handshake = Handshake::connector(stream, self.key, &self.label);
        self.label[0] = self.label[0].saturating_add(1);
        handshake
    }

    fn note_failure(&mut self, address: SocketAddr, earlier_tries: u8, cause: Errno) {
        if is_rejection(cause) && earlier_tries + 1 < MAX_TRIES {
            self.untried.push_back((address, earlier_tries + 1));
        } else {
            log::debug!("tcp: cannot connect to {address}: {}", describe(cause));
            self.error.0.push((address, cause));
        }
    }
}
