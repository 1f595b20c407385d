//! Finds the one socket of each link: accepts, dials, and keeps strangers out.
//!
//! Each end dials when it first needs a link, and the other end's answer opens it. If both have
//! greeted at once, the lower rank's connection wins.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::mem;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ccl_core::transport::Identity;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::dial::{self, Dial, Switchboard};
use crate::greeting::{Hearing, greet};
use crate::{LinkKey, socket};

/// Connections that have yet to prove the secret. One more pushes out the oldest.
const MAX_VISITORS: usize = 16;
/// Accepted from one listener in one turn, so that a flood cannot hold the rank.
const MAX_ACCEPTS: usize = 256;

/// Epoll tokens. All others name a dial.
const DOOR: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;

/// What became of a link.
pub(crate) enum Opening {
    Open(TcpStream),
    Unreachable(String),
    OutOfFiles,
}

struct Pending {
    dial: Dial,
    /// The peer's own connection, unanswered for as long as ours may win.
    offer: Option<TcpStream>,
}

pub(crate) struct Opener {
    board: Switchboard,
    timer: TimerFd,
    listeners: Vec<TcpListener>,
    visitors: VecDeque<(TcpStream, Hearing)>,
    pending: HashMap<LinkKey, Pending>,
    /// Each link opens once, so a recorded greeting is of no use.
    settled: HashSet<LinkKey>,
    openings: Vec<(LinkKey, Opening)>,
}

impl Opener {
    pub fn new(identity: &Identity, listeners: Vec<TcpListener>) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, socket::edges(TIMER))?;
        for listener in &listeners {
            epoll.add(listener, EpollEvent::new(EpollFlags::EPOLLIN, DOOR))?;
        }
        Ok(Self {
            board: Switchboard { identity: identity.clone(), epoll, slow: HashSet::new() },
            timer,
            listeners,
            visitors: VecDeque::new(),
            pending: HashMap::new(),
            settled: HashSet::new(),
            openings: Vec::new(),
        })
    }

    /// Readable while [`work`](Self::work) has something to do.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.board.epoll.0.as_fd()
    }

    #[inline]
    pub fn is_dialling(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The links that were settled since the last call.
    pub fn take_openings(&mut self) -> Vec<(LinkKey, Opening)> {
        mem::take(&mut self.openings)
    }

    pub fn dial(&mut self, link: LinkKey, candidates: Vec<SocketAddr>) -> io::Result<()> {
        if self.settled.contains(&link) {
            return Ok(());
        }
        let dial = Dial::new(link, candidates, &self.board);
        self.pending.insert(link, Pending { dial, offer: None });
        self.advance(link);
        self.set_timer()
    }

    pub fn work(&mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.board.epoll.wait(&mut events, 0u8)?;
        let mut has_visitors = false;
        for event in &events[..count] {
            match event.data() {
                DOOR => has_visitors = true,
                TIMER => {
                    let links: Vec<_> = self.pending.keys().copied().collect();
                    links.into_iter().for_each(|link| self.advance(link));
                }
                token => self.advance(dial::link_of(token)),
            }
        }
        if has_visitors {
            self.receive_visitors()?;
        }
        if count > 0 { self.set_timer() } else { Ok(()) }
    }

    fn set_timer(&self) -> io::Result<()> {
        let deadlines = self.pending.values().filter_map(|pending| pending.dial.deadline());
        let Some(deadline) = deadlines.min() else { return Ok(self.timer.unset()?) };
        // A time of zero would stop the timer.
        let delay = deadline.saturating_duration_since(Instant::now()) + Duration::from_micros(1);
        Ok(self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())?)
    }

    fn advance(&mut self, link: LinkKey) {
        let Some(Pending { dial, offer }) = self.pending.get_mut(&link) else { return };
        if let Some(stream) = dial.advance(&mut self.board) {
            self.open(link, stream);
        } else if let Some(stream) = offer.take_if(|_| !dial.has_greeted()) {
            self.answer(link, stream);
        } else if let Some(failures) = dial.failures() {
            let opening = if failures.iter().any(|(_, error)| socket::is_out_of_files(error)) {
                Opening::OutOfFiles
            } else {
                let each = failures.iter().map(|(address, error)| format!("{address}: {error}"));
                Opening::Unreachable(each.collect::<Vec<_>>().join(", "))
            };
            self.settle(link, opening);
        }
    }

    fn receive_visitors(&mut self) -> io::Result<()> {
        let mut genuine = Vec::new();
        for (stream, hearing) in mem::take(&mut self.visitors) {
            self.hear(stream, hearing, &mut genuine);
        }
        for listener in 0..self.listeners.len() {
            for _ in 0..MAX_ACCEPTS {
                match socket::accept(&self.listeners[listener]) {
                    Ok(stream) => {
                        self.board.epoll.add(&stream, socket::edges(DOOR))?;
                        self.hear(stream, Hearing::default(), &mut genuine);
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) if socket::is_the_connections(&error) => {}
                    // Dropping a visitor, or settling a link that both ends dialled, frees a file.
                    Err(_) if self.visitors.pop_front().is_some() => {}
                    Err(_) if !genuine.is_empty() => break,
                    Err(error) => return Err(error),
                }
            }
        }
        // A peer that waited for us has tried several addresses by now, and its first is its best.
        genuine.sort_by_key(|&(attempt, ..)| attempt);
        genuine.into_iter().for_each(|(_, link, stream)| self.consider(link, stream));
        Ok(())
    }

    fn hear(
        &mut self,
        stream: TcpStream,
        mut hearing: Hearing,
        genuine: &mut Vec<(u8, LinkKey, TcpStream)>,
    ) {
        match hearing.listen(&stream, &self.board.identity) {
            Ok(Some((link, _))) if self.settled.contains(&link) => {}
            Ok(Some((link, attempt))) => genuine.push((attempt, link, stream)),
            Ok(None) => {
                if self.visitors.len() == MAX_VISITORS {
                    self.visitors.pop_front();
                }
                self.visitors.push_back((stream, hearing));
            }
            Err(_) => log::debug!("tcp: dropped a stranger at {:?}", stream.peer_addr().ok()),
        }
    }

    /// Answers a peer's connection, unless one of ours takes precedence.
    fn consider(&mut self, link: LinkKey, stream: TcpStream) {
        let is_lower = self.board.identity.rank < link.0;
        match self.pending.get_mut(&link) {
            Some(Pending { dial, offer }) if is_lower && dial.has_greeted() => {
                offer.get_or_insert(stream);
            }
            None if self.settled.contains(&link) => {}
            _ => self.answer(link, stream),
        }
    }

    fn answer(&mut self, link: LinkKey, stream: TcpStream) {
        // If this fails the peer is gone, which the first use of the link will find.
        let _ = greet(&stream, &self.board.identity, link, 0);
        self.open(link, stream);
    }

    fn open(&mut self, link: LinkKey, stream: TcpStream) {
        if let (Ok(ours), Ok(theirs)) = (stream.local_addr(), stream.peer_addr()) {
            log::debug!("tcp: channel {} to rank {} is {ours} to {theirs}", link.1, link.0);
        }
        // At worst, a socket that stays in the set causes idle turns.
        let _ = self.board.epoll.delete(&stream);
        self.settle(link, Opening::Open(stream));
    }

    fn settle(&mut self, link: LinkKey, opening: Opening) {
        self.pending.remove(&link);
        self.settled.insert(link);
        self.openings.push((link, opening));
    }
}
