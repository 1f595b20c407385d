//! Tries a peer's addresses until one proves the key.
//!
//! Attempts are staggered and then overlap, as in Happy Eyeballs, so an address that drops packets
//! costs a short delay and not a timeout.

use std::collections::{HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::Epoll;

use super::diagnosis::{ConnectError, describe, is_own, is_rejection};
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
    addresses: Vec<SocketAddr>,
    /// The address at which the peer has been reached before.
    known: Option<SocketAddr>,
    /// Set once the peer has gone from there, so that addresses that drop packets cost little time.
    give_up_at: Option<Instant>,
    is_probed: bool,
    error: ConnectError,
}

impl Connector {
    /// Connects to a listener that has `key`, at `addresses` in order of preference.
    pub fn new(key: Key, addresses: &[SocketAddr]) -> Self {
        let untried = addresses.iter().map(|&address| (address, 0)).collect();
        let (attempts, known, give_up_at, is_probed, error) = Default::default();
        let (label, not_before, addresses) = (vec![0], Instant::now(), addresses.to_vec());
        Self {
            key,
            label,
            untried,
            attempts,
            not_before,
            addresses,
            known,
            give_up_at,
            is_probed,
            error,
        }
    }

    /// Says that the peer has been reached at `ip` before, so that a refusal there is its host's.
    #[must_use]
    pub fn known_at(mut self, ip: Option<IpAddr>) -> Self {
        self.known = self.addresses.iter().copied().find(|address| Some(address.ip()) == ip);
        self.error.surest = self.known;
        self
    }

    pub(super) fn with_label(mut self, label: &[u8]) -> Self {
        self.label.extend(label);
        self
    }

    /// Makes an attempt fail soon if the peer's host goes silent on it.
    pub(super) fn probed(mut self, is_probed: bool) -> Self {
        self.is_probed = is_probed;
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
        let causes = pending.chain(self.error.causes.iter().copied()).collect();
        let foreign = || self.addresses.iter().copied().find(|address| !is_own(*address));
        let surest = self.known.or_else(foreign).or(self.addresses.first().copied());
        ConnectError { causes, surest }
    }

    /// When there is work even if no socket is ready.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_attempt().into_iter().chain(self.give_up_at).min()
    }

    fn next_attempt(&self) -> Option<Instant> {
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
                        let Attempt { address, tries, handshake } = self.attempts.remove(index);
                        let is_firewall = cause == Errno::ECONNREFUSED
                            && socket::was_rejected_by_icmp(&handshake.stream);
                        let cause = if is_firewall { Errno::EREMOTE } else { cause };
                        self.note_failure(address, tries, cause);
                    }
                }
            }
            let is_due = self.next_attempt().is_some_and(|deadline| deadline <= Instant::now());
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
        // A peer that has answered at another address is alive.
        let is_over = self.give_up_at.take_if(|time| *time <= Instant::now()).is_some()
            && !self.has_sent_hello();
        match is_over || self.attempts.is_empty() && self.untried.is_empty() {
            true => Progress::Failed(self.report()),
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
        if self.is_probed {
            socket::probe_handshake(&stream);
        }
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
            self.error.causes.push((address, cause));
            if self.error.is_gone() {
                self.give_up_at.get_or_insert_with(|| Instant::now() + CONNECT_STAGGER);
            }
        }
    }
}
