//! A TCP channel for transports whose fabric can neither introduce two ranks nor tell that one has
//! gone, such as verbs.
//!
//! A rank calls each peer that it opens a link to, once, and only ever writes to that connection.
//! It calls all the peer's addresses at once and keeps the one that answers its ticket.

mod listeners;
mod sockets;

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use bytemuck::Pod;
use ccl_core::Error;
use ccl_core::plugin::Setup;
use ccl_core::transport::{Identity, Ticket};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use nix::sys::socket::{self, MsgFlags};

pub use crate::listeners::Listeners;
use crate::listeners::MAX_LISTENERS;
use crate::sockets::{interest, is_out_of_files, read_some, start_connecting};

/// Connections that have shown no ticket yet. One more pushes out the oldest.
const MAX_STRANGERS: usize = 64;
/// A genuine call can be pushed out too, so one that is cut off unanswered is made again.
const REDIALS: u8 = 8;
/// The range of seconds that Linux takes for a keepalive.
const PATIENCE: (f64, f64) = (1.0, 32_767.0);

/// What a side channel has to report of a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<Frame> {
    /// It sent this frame.
    Said(usize, Frame),
    /// It has left or cannot be reached. This may be reported more than once.
    Gone(usize, Error),
}

enum Role {
    /// `unit` takes the ticket, and then each frame.
    Incoming {
        peer: Option<usize>,
        unit: Vec<u8>,
        filled: usize,
    },
    Outgoing {
        peer: usize,
        to: SocketAddr,
        written: usize,
        redials: u8,
    },
}

struct Connection {
    stream: TcpStream,
    role: Role,
}

impl Connection {
    /// Closing is not enough, as a forked child may hold a copy.
    fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

#[derive(Default)]
struct Call {
    /// The ticket and all frames, kept because each new connection starts from the top.
    script: Vec<u8>,
    connections: Vec<RawFd>,
    answered: bool,
    failures: Vec<String>,
}

/// One rank's connections, which carry frames of one size. No method blocks.
pub struct SideChannel<Frame> {
    process: u32,
    /// `CCL_PEER_TIMEOUT`, in whole seconds.
    patience: u32,
    identity: Identity,
    epoll: Epoll,
    listeners: Vec<TcpListener>,
    connections: HashMap<RawFd, Connection>,
    strangers: VecDeque<RawFd>,
    admitted: HashSet<usize>,
    calls: HashMap<usize, Call>,
    events: Vec<Event<Frame>>,
}

impl<Frame: Pod> SideChannel<Frame> {
    /// Listens on those of the setup's addresses that work.
    pub fn new(setup: &Setup) -> io::Result<Self> {
        let timeout = setup.setting("CCL_PEER_TIMEOUT").and_then(|text| text.parse::<f64>().ok());
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let listen = |&ip: &IpAddr| {
            let listener = TcpListener::bind((ip, 0))?;
            listener.set_nonblocking(true)?;
            epoll.add(&listener, interest(&listener, false))?;
            Ok(listener)
        };
        let (working, failed): (Vec<io::Result<_>>, _) =
            setup.listen().iter().take(MAX_LISTENERS).map(listen).partition(Result::is_ok);
        if working.is_empty() {
            let cause = failed.into_iter().find_map(Result::err);
            return Err(cause.unwrap_or(ErrorKind::AddrNotAvailable.into()));
        }
        Ok(Self {
            process: std::process::id(),
            patience: timeout.unwrap_or(PATIENCE.1).ceil().clamp(PATIENCE.0, PATIENCE.1) as u32,
            identity: setup.identity().clone(),
            epoll,
            listeners: working.into_iter().flatten().collect(),
            connections: HashMap::new(),
            strangers: VecDeque::new(),
            admitted: HashSet::new(),
            calls: HashMap::new(),
            events: Vec::new(),
        })
    }

    /// Where peers can call this rank.
    pub fn listeners(&self) -> io::Result<Listeners> {
        self.listeners.iter().map(TcpListener::local_addr).collect::<Result<_, _>>().map(Listeners)
    }

    /// Whether this process is a forked child of the one that made the channel. A child's copy of a
    /// transport must leave the parent's links alone.
    pub fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    /// Calls `peer`, unless that has been done.
    pub fn call(&mut self, peer: usize, listeners: &Listeners) -> io::Result<()> {
        if self.calls.contains_key(&peer) {
            return Ok(());
        }
        let script = bytemuck::bytes_of(&self.identity.ticket(peer, 0)).to_vec();
        self.calls.insert(peer, Call { script, ..Call::default() });
        listeners.0.iter().try_for_each(|&to| self.dial(peer, to, REDIALS))?;
        self.give_up_if_hopeless(peer);
        Ok(())
    }

    /// Queues `frame` for a peer that has been called.
    pub fn say(&mut self, peer: usize, frame: Frame) -> io::Result<()> {
        let Some(call) = self.calls.get_mut(&peer) else { return Ok(()) };
        call.script.extend(bytemuck::bytes_of(&frame));
        call.connections.clone().into_iter().try_for_each(|fd| self.serve(fd))
    }

    /// Whether [`poll`](Self::poll) has something that the descriptor does not show.
    pub fn has_news(&self) -> bool {
        !self.events.is_empty()
    }

    /// Serves the sockets that are ready, and says what has happened.
    pub fn poll(&mut self) -> io::Result<Vec<Event<Frame>>> {
        let mut ready = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut ready, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for fd in ready[..count].iter().map(|event| event.data() as RawFd) {
            match self.listeners.iter().position(|listener| listener.as_raw_fd() == fd) {
                Some(listener) => self.accept(listener)?,
                None => self.serve(fd)?,
            }
        }
        Ok(std::mem::take(&mut self.events))
    }

    fn accept(&mut self, listener: usize) -> io::Result<()> {
        let stream = match self.listeners[listener].accept() {
            Ok((stream, _)) => stream,
            Err(cause) if is_out_of_files(&cause) => return self.evict_stranger().ok_or(cause),
            // Whatever else goes wrong concerns that one connection.
            Err(_) => return Ok(()),
        };
        stream.set_nonblocking(true)?;
        if self.strangers.len() == MAX_STRANGERS {
            self.evict_stranger();
        }
        let unit = vec![0; size_of::<Ticket>()];
        let fd = self.add(stream, Role::Incoming { peer: None, unit, filled: 0 })?;
        self.strangers.push_back(fd);
        self.serve(fd)
    }

    fn evict_stranger(&mut self) -> Option<()> {
        self.remove(*self.strangers.front()?).map(drop)
    }

    fn dial(&mut self, peer: usize, to: SocketAddr, redials: u8) -> io::Result<()> {
        match start_connecting(to, self.patience) {
            Ok(stream) => {
                let fd = self.add(stream, Role::Outgoing { peer, to, written: 0, redials })?;
                self.call_mut(peer).connections.push(fd);
            }
            Err(cause) if is_out_of_files(&cause) => return Err(cause),
            Err(cause) => self.call_mut(peer).failures.push(format!("{to}: {cause}")),
        }
        Ok(())
    }

    fn call_mut(&mut self, peer: usize) -> &mut Call {
        self.calls.entry(peer).or_default()
    }

    fn give_up_if_hopeless(&mut self, peer: usize) {
        let call = self.call_mut(peer);
        if call.connections.is_empty() {
            let fate = format!("has left or cannot be reached ({})", call.failures.join("; "));
            self.note_gone(peer, &fate);
        }
    }

    fn note_gone(&mut self, peer: usize, fate: &str) {
        let remedy = "see that rank's own output; if it runs, set NCCL_SOCKET_IFNAME to an \
                      interface that all hosts can reach";
        let problem = format_args!("rank {peer} {fate}");
        let error = Error::new(ccl_core::ErrorKind::PeerLost, problem, remedy).with_peer(peer);
        self.events.push(Event::Gone(peer, error));
    }

    fn add(&mut self, stream: TcpStream, role: Role) -> io::Result<RawFd> {
        self.epoll.add(&stream, interest(&stream, matches!(role, Role::Outgoing { .. })))?;
        let fd = stream.as_raw_fd();
        self.connections.insert(fd, Connection { stream, role });
        Ok(fd)
    }

    fn remove(&mut self, fd: RawFd) -> Option<Connection> {
        let connection = self.connections.remove(&fd)?;
        let _ = self.epoll.delete(&connection.stream);
        connection.hang_up();
        match connection.role {
            Role::Incoming { .. } => self.strangers.retain(|other| *other != fd),
            Role::Outgoing { peer, .. } => {
                self.call_mut(peer).connections.retain(|other| *other != fd)
            }
        }
        Some(connection)
    }

    /// Reads and writes what a connection allows, and deals with its end.
    fn serve(&mut self, fd: RawFd) -> io::Result<()> {
        let Err(cause) = self.listen_to(fd).and_then(|()| self.speak_on(fd)) else { return Ok(()) };
        if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) {
            return Ok(());
        }
        let Some(connection) = self.remove(fd) else { return Ok(()) };
        match connection.role {
            Role::Incoming { peer: None, .. } => {}
            Role::Outgoing { peer, to, written, redials } if !self.call_mut(peer).answered => {
                if written > 0 && redials > 0 {
                    self.dial(peer, to, redials - 1)?;
                } else {
                    self.call_mut(peer).failures.push(format!("{to}: {cause}"));
                }
                self.give_up_if_hopeless(peer);
            }
            Role::Incoming { peer: Some(peer), .. } | Role::Outgoing { peer, .. } => {
                self.note_gone(peer, "has left or died");
            }
        }
        Ok(())
    }

    /// Takes what has come on an incoming connection, a bounded amount at a time.
    fn listen_to(&mut self, fd: RawFd) -> io::Result<()> {
        let Some(Connection { stream, role: Role::Incoming { peer, unit, filled } }) =
            self.connections.get_mut(&fd)
        else {
            return Ok(());
        };
        for _ in 0..64 {
            *filled += read_some(stream, &mut unit[*filled..])?;
            if *filled < unit.len() {
                continue;
            }
            *filled = 0;
            if let Some(peer) = *peer {
                self.events.push(Event::Said(peer, bytemuck::pod_read_unaligned(unit)));
                continue;
            }
            let link = self.identity.admit(&bytemuck::pod_read_unaligned::<Ticket>(unit));
            let link = link.filter(|&(peer, _)| self.admitted.insert(peer));
            *peer = Some(link.ok_or(ErrorKind::PermissionDenied)?.0);
            unit.resize(size_of::<Frame>(), 0);
            self.strangers.retain(|other| *other != fd);
            socket::send(fd, &[1], MsgFlags::MSG_NOSIGNAL)?;
        }
        Ok(())
    }

    /// Writes the rest of the script to an outgoing connection, and looks for the answer.
    fn speak_on(&mut self, fd: RawFd) -> io::Result<()> {
        let Some(Connection { stream, role: Role::Outgoing { peer, written, .. } }) =
            self.connections.get_mut(&fd)
        else {
            return Ok(());
        };
        let call = self.calls.entry(*peer).or_default();
        if *written < call.script.len() {
            match socket::send(fd, &call.script[*written..], MsgFlags::MSG_NOSIGNAL) {
                Err(Errno::EAGAIN) => {}
                count => *written += count?,
            }
            self.epoll.modify(&*stream, &mut interest(stream, *written < call.script.len()))?;
        }
        let mut answer = [0];
        read_some(stream, &mut answer)?;
        if answer != [1] || call.answered {
            return Err(io::Error::new(ErrorKind::InvalidData, "something else listens there"));
        }
        call.answered = true;
        for other in call.connections.clone().into_iter().filter(|other| *other != fd) {
            self.remove(other);
        }
        Ok(())
    }
}

impl<Frame> Drop for SideChannel<Frame> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.connections.values().for_each(Connection::hang_up);
        }
    }
}

/// The descriptor is readable when [`SideChannel::poll`] has work.
impl<Frame> AsFd for SideChannel<Frame> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

#[cfg(test)]
mod tests;
