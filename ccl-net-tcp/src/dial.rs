//! Tries a peer's addresses until one leads to it.
//!
//! Attempts start one after another and then overlap, so an address that swallows packets costs
//! a short delay and not a timeout.

use std::collections::{HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use ccl_core::transport::Identity;
use nix::sys::epoll::Epoll;

use crate::greeting::{Hearing, greet};
use crate::{LinkKey, socket};

/// How long an address may take to connect before the next is tried too.
const UNANSWERED_DELAY: Duration = Duration::from_millis(100);
/// The same for one that connected. Most likely the peer is there, and is busy.
const UNCONFIRMED_DELAY: Duration = Duration::from_secs(2);
/// A peer that is besieged by strangers may drop our connection among theirs.
const REDIALS: u8 = 3;

/// What all dials of a rank share.
pub(crate) struct Switchboard {
    pub identity: Identity,
    pub epoll: Epoll,
    /// Addresses that lost to a later one without connecting. They are tried last.
    pub slow: HashSet<IpAddr>,
}

struct Attempt {
    number: u8,
    address: SocketAddr,
    stream: TcpStream,
    started: Instant,
    has_greeted: bool,
    answer: Hearing,
}

pub(crate) struct Dial {
    link: LinkKey,
    untried: VecDeque<SocketAddr>,
    attempts: Vec<Attempt>,
    started: u8,
    redials: u8,
    failures: Vec<(SocketAddr, io::Error)>,
}

pub(crate) fn token((peer, channel): LinkKey) -> u64 {
    (peer as u64) << 8 | u64::from(channel)
}

pub(crate) fn link_of(token: u64) -> LinkKey {
    ((token >> 8) as usize, token as u8)
}

impl Dial {
    pub fn new(link: LinkKey, mut candidates: Vec<SocketAddr>, board: &Switchboard) -> Self {
        candidates.sort_by_key(|address| board.slow.contains(&address.ip()));
        let (untried, attempts, failures) = (candidates.into(), Vec::new(), Vec::new());
        Self { link, untried, attempts, started: 0, redials: REDIALS, failures }
    }

    /// Whether the peer may yet admit one of our connections without hearing more from us.
    pub fn has_greeted(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.has_greeted)
    }

    /// When the next address is due.
    pub fn deadline(&self) -> Option<Instant> {
        let last = self.attempts.last().filter(|_| !self.untried.is_empty())?;
        Some(last.started + if self.has_greeted() { UNCONFIRMED_DELAY } else { UNANSWERED_DELAY })
    }

    /// Why each address failed, once all have.
    pub fn failures(&self) -> Option<&[(SocketAddr, io::Error)]> {
        self.attempts.is_empty().then_some(&self.failures)
    }

    /// Returns the connection on which the peer has answered.
    pub fn advance(&mut self, board: &mut Switchboard) -> Option<TcpStream> {
        let mut index = 0;
        loop {
            while let Some(attempt) = self.attempts.get_mut(index) {
                match attempt.advance(self.link, &board.identity) {
                    Ok(false) => index += 1,
                    Ok(true) => {
                        let beaten = self.attempts[..index].iter().filter(|it| !it.has_greeted);
                        board.slow.extend(beaten.map(|attempt| attempt.address.ip()));
                        return Some(self.attempts.remove(index).stream);
                    }
                    Err(error) => {
                        let address = self.attempts.remove(index).address;
                        self.fail(address, error);
                    }
                }
            }
            if self.deadline().is_some_and(|deadline| Instant::now() < deadline) {
                return None;
            }
            let address = self.untried.pop_front()?;
            if let Err(error) = self.start(address, &board.epoll) {
                self.fail(address, error);
            }
        }
    }

    fn start(&mut self, address: SocketAddr, epoll: &Epoll) -> io::Result<()> {
        let stream = socket::dial(address)?;
        epoll.add(&stream, socket::edges(token(self.link)))?;
        let (number, started, answer) = (self.started, Instant::now(), Hearing::default());
        self.attempts.push(Attempt {
            number,
            address,
            stream,
            started,
            has_greeted: false,
            answer,
        });
        self.started += 1;
        Ok(())
    }

    fn fail(&mut self, address: SocketAddr, error: io::Error) {
        log::debug!("tcp: no link to rank {} at {address}: {error}", self.link.0);
        let dropped = matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
        if dropped && self.redials > 0 {
            self.redials -= 1;
            self.untried.push_back(address);
        } else {
            self.failures.push((address, error));
        }
    }
}

impl Attempt {
    fn advance(&mut self, link: LinkKey, identity: &Identity) -> io::Result<bool> {
        if !self.has_greeted {
            self.has_greeted = greet(&self.stream, identity, link, self.number)?;
            return Ok(false);
        }
        match self.answer.listen(&self.stream, identity)? {
            Some((named, _)) if named != link => Err(ErrorKind::InvalidData.into()),
            answer => Ok(answer.is_some()),
        }
    }
}
