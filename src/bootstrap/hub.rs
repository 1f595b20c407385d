//! A listener and its connections, as numbered lines that carry frames between holders of a key.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use ccl_core::{Error, Result};
use ccl_socket::system_error;
use nix::libc::EMFILE;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{Backlog, listen};

use super::contact::MAX_ADDRESSES;
use super::fork::Private;
use super::key::Key;
use super::socket::{Socket, Stage};

/// The most connections at each stage of proving themselves.
const MAX_UNPROVEN: usize = 32;
const PROOF_TIMEOUT: Duration = Duration::from_secs(30);
/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);
/// How often to call an address that hangs up, which a crowded listener does to slow callers.
const CALLS: u8 = 4;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);
const LISTENERS: u64 = 0;
const SIDE_DOOR: u64 = u64::MAX;

pub(super) type Line = u64;

pub(super) enum Event {
    Frame(Line, Vec<u8>),
    Closed(Line),
    /// No address led to a holder of the key.
    Unreached(Line, Attempts),
    /// This process is out of descriptors.
    Starved(Error),
    /// The descriptor given to [`Hub::watch_side_door`] has stirred.
    Knock,
}

/// What became of each address that was tried.
#[derive(Default)]
pub(super) struct Attempts(Vec<(SocketAddr, io::Error)>);

impl Attempts {
    /// Whether a host answered that the listener is no more, as opposed to not answering.
    pub fn were_refused(&self) -> bool {
        self.0
            .iter()
            .any(|(_, cause)| is_hang_up(cause) || cause.kind() == ErrorKind::ConnectionRefused)
    }
}

impl fmt::Display for Attempts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (address, cause)) in self.0.iter().enumerate() {
            write!(f, "{}{address}: ", if index == 0 { "" } else { ", " })?;
            match is_hang_up(cause) {
                true => f.write_str("answered by another program, job or secret")?,
                false => write!(f, "{}", cause.kind())?,
            }
        }
        Ok(())
    }
}

fn is_hang_up(cause: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, UnexpectedEof};
    matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe | InvalidData)
}

/// A line that is being opened.
struct Dial {
    key: Key,
    /// With the number of calls made to each.
    untried: VecDeque<(SocketAddr, u8)>,
    next_try: Instant,
    frames: Vec<Vec<u8>>,
    attempts: Attempts,
}

struct Connection {
    socket: Socket,
    line: Line,
    since: Instant,
    dialled: Option<(SocketAddr, u8)>,
}

pub(super) struct Hub {
    epoll: Arc<Epoll>,
    key: Key,
    listeners: Vec<Private<TcpListener>>,
    accept_at: Option<Instant>,
    /// By their token in `epoll`, which grows with age.
    connections: BTreeMap<u64, Connection>,
    /// The token of each open line.
    lines: BTreeMap<Line, u64>,
    dials: BTreeMap<Line, Dial>,
    last_number: u64,
    events: Vec<Event>,
}

impl Hub {
    /// A hub that admits callers who know `key`.
    pub fn new(key: Key) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|cause| system_error("watch sockets", cause))?;
        Ok(Self {
            epoll: Arc::new(epoll),
            key,
            listeners: Vec::new(),
            accept_at: None,
            connections: BTreeMap::new(),
            lines: BTreeMap::new(),
            dials: BTreeMap::new(),
            last_number: LISTENERS,
            events: Vec::new(),
        })
    }

    /// Readable when [`poll`](Self::poll) has work.
    pub fn epoll(&self) -> Arc<Epoll> {
        self.epoll.clone()
    }

    /// Listens on those of `addresses` that this host has, and returns them with their ports.
    pub fn listen(&mut self, addresses: &[SocketAddr]) -> io::Result<Vec<SocketAddr>> {
        let mut bound = Vec::new();
        for address in addresses {
            let listener = match TcpListener::bind(address) {
                Err(cause) if cause.kind() == ErrorKind::AddrNotAvailable => continue,
                listener => Private::new(listener?),
            };
            listener.set_nonblocking(true)?;
            listen(&*listener, Backlog::MAXALLOWABLE)?;
            self.watch(&*listener, LISTENERS)?;
            bound.push(listener.local_addr()?);
            self.listeners.push(listener);
            if bound.len() == MAX_ADDRESSES {
                break;
            }
        }
        if bound.is_empty() { Err(ErrorKind::AddrNotAvailable.into()) } else { Ok(bound) }
    }

    /// Changes the key that callers must know. No call has been accepted before the first poll.
    pub fn set_key(&mut self, key: Key) {
        self.key = key;
    }

    pub fn watch_side_door(&self, descriptor: impl AsFd) -> io::Result<()> {
        self.watch(descriptor, SIDE_DOOR)
    }

    pub fn close_all(&mut self) {
        self.listeners.clear();
        self.connections.clear();
        self.lines.clear();
        self.dials.clear();
    }

    /// Opens a line to whichever of `addresses` first proves `key`.
    pub fn dial(&mut self, key: Key, addresses: &[SocketAddr]) -> Line {
        let line = self.number();
        let untried = addresses.iter().map(|&address| (address, 0)).collect();
        let (frames, attempts) = Default::default();
        self.dials.insert(line, Dial { key, untried, next_try: Instant::now(), frames, attempts });
        self.try_next(line);
        line
    }

    pub fn send(&mut self, line: Line, frame: &[u8]) {
        if let Some(dial) = self.dials.get_mut(&line) {
            dial.frames.push(frame.to_vec());
        } else if let Some(open) = self.lines.get(&line).and_then(|t| self.connections.get_mut(t)) {
            open.socket.queue(frame);
            // Reading reports the end, after the peer's last words.
            _ = open.socket.flush();
        }
    }

    pub fn close(&mut self, line: Line) {
        if let Some(token) = self.lines.remove(&line) {
            self.connections.remove(&token);
        } else if self.dials.remove(&line).is_some() {
            self.connections.retain(|_, connection| connection.line != line);
        }
    }

    /// Whether all that was sent has reached the kernel, and so would outlive this process.
    pub fn is_flushed(&self) -> bool {
        self.dials.is_empty() && self.connections.values().all(|open| open.socket.is_flushed())
    }

    /// When [`poll`](Self::poll) has work even if no socket stirs.
    pub fn deadline(&self) -> Option<Instant> {
        let dials = self.dials.values().filter(|dial| !dial.untried.is_empty());
        let unproven = self.connections.values().filter(|c| c.awaits_proof());
        let expiries = unproven.map(|connection| connection.since + PROOF_TIMEOUT);
        let unreported = (!self.events.is_empty()).then(Instant::now);
        dials
            .map(|dial| dial.next_try)
            .chain(expiries)
            .chain(self.accept_at)
            .chain(unreported)
            .min()
    }

    pub fn poll(&mut self) -> Vec<Event> {
        let mut ready = [EpollEvent::empty(); 256];
        let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        let now = Instant::now();
        for event in &ready[..count] {
            match event.data() {
                LISTENERS => self.accept_at = Some(now),
                SIDE_DOOR => self.events.push(Event::Knock),
                token => self.serve(token),
            }
        }
        self.connections.retain(|_, c| !c.awaits_proof() || now < c.since + PROOF_TIMEOUT);
        if self.accept_at.take().is_some() {
            (0..self.listeners.len()).for_each(|index| self.accept(index));
        }
        let due = self.dials.iter().filter(|(_, dial)| dial.next_try <= now);
        for line in due.map(|(line, _)| *line).collect::<Vec<_>>() {
            self.try_next(line);
        }
        mem::take(&mut self.events)
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    /// Silent callers make way for new ones, so strangers delay nobody. Callers who have shown the
    /// key are waited for.
    fn accept(&mut self, listener: usize) {
        for _ in 0..MAX_UNPROVEN {
            let at = |stage| self.connections.iter().filter(move |(_, c)| c.socket.stage == stage);
            if at(Stage::Confirmation).count() >= MAX_UNPROVEN {
                break;
            }
            let oldest = at(Stage::Hello).rev().nth(MAX_UNPROVEN - 1).map(|(token, _)| *token);
            match self.listeners[listener].accept() {
                Ok((stream, _)) => {
                    oldest.and_then(|token| self.connections.remove(&token));
                    let line = self.number();
                    let socket = Socket::accepted(stream, self.key);
                    if let Ok(token) = socket.and_then(|socket| self.add(socket, line, None)) {
                        self.serve(token);
                    }
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(cause) if cause.raw_os_error() == Some(EMFILE) => {
                    self.events.push(Event::Starved(system_error("accept a connection", cause)));
                    break;
                }
                Err(_) => {}
            }
        }
        self.accept_at = Some(Instant::now() + ACCEPT_RETRY);
    }

    fn try_next(&mut self, line: Line) {
        while let Some(dial) = self.dials.get_mut(&line) {
            let Some((address, calls)) = dial.untried.pop_front() else {
                if !self.connections.values().any(|connection| connection.line == line) {
                    self.events.push(Event::Unreached(line, mem::take(&mut dial.attempts)));
                    self.dials.remove(&line);
                }
                return;
            };
            dial.next_try = Instant::now() + STAGGER;
            let socket = Socket::connect(address, dial.key);
            match socket.and_then(|socket| self.add(socket, line, Some((address, calls + 1)))) {
                Ok(token) => return self.serve(token),
                Err(cause) if cause.raw_os_error() == Some(EMFILE) => {
                    // The peer is not at fault, so the line waits for a descriptor.
                    self.events.push(Event::Starved(system_error("open a connection", cause)));
                    return self.dials.get_mut(&line).map_or((), |dial| {
                        dial.untried.push_front((address, calls));
                    });
                }
                Err(cause) => self.note_failure(line, (address, CALLS), cause),
            }
        }
    }

    fn note_failure(&mut self, line: Line, (address, calls): (SocketAddr, u8), cause: io::Error) {
        match self.dials.get_mut(&line) {
            Some(dial) if is_hang_up(&cause) && calls < CALLS => {
                dial.untried.push_back((address, calls));
            }
            Some(dial) => dial.attempts.0.push((address, cause)),
            None => {}
        }
    }

    fn serve(&mut self, token: u64) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        let Connection { ref mut socket, line, dialled, .. } = *connection;
        let was_open = socket.stage == Stage::Frames;
        let mut frames = Vec::new();
        let mut outcome = socket.receive(&mut frames);
        let is_open = socket.stage == Stage::Frames;
        let dial = if is_open { self.dials.remove(&line) } else { None };
        dial.iter().flat_map(|dial| &dial.frames).for_each(|frame| socket.queue(frame));
        let flushed = socket.flush();
        if !is_open {
            outcome = outcome.and(flushed);
        } else if !was_open {
            self.lines.insert(line, token);
            self.connections.retain(|other, connection| connection.line != line || *other == token);
        }
        self.events.extend(frames.into_iter().map(|frame| Event::Frame(line, frame)));
        let Err(cause) = outcome else { return };
        self.connections.remove(&token);
        if self.lines.remove(&line).is_some() {
            self.events.push(Event::Closed(line));
        } else if let Some(dialled) = dialled {
            self.note_failure(line, dialled, cause);
            self.try_next(line);
        }
    }

    fn add(
        &mut self,
        socket: Socket,
        line: Line,
        dialled: Option<(SocketAddr, u8)>,
    ) -> io::Result<u64> {
        let token = self.number();
        self.watch(&*socket.stream, token)?;
        self.connections.insert(token, Connection { socket, line, since: Instant::now(), dialled });
        Ok(token)
    }

    fn watch(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        Ok(self.epoll.add(descriptor, EpollEvent::new(flags, token))?)
    }

    fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

impl Connection {
    fn awaits_proof(&self) -> bool {
        matches!(self.socket.stage, Stage::Hello | Stage::Confirmation)
    }
}
