//! A rank's Unix sockets: accepts peers, reads their control messages, and detects their exit.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use ccl_core::transport::Identity;
use ccl_core::{Error, Result};
use ccl_socket::unix::{Listener, Received, Socket};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::control::ControlMessage;
use crate::error::shm_error;
use crate::peer::{Outbox, Peer, PeerState};
use crate::ring::RingSize;

/// The limit on connections that have not sent a ticket yet. A real rank sends it within
/// microseconds.
const MAX_UNAUTHENTICATED: usize = 64;
/// The limit on reads from one socket in one poll, so that a peer cannot keep the caller there.
const MAX_READS_PER_POLL: usize = 4096;
/// The epoll token of the listener and of unauthenticated connections. A peer's sockets use twice
/// its index, plus [`OUTBOX_BIT`] for the outbox.
const ACCEPT_TOKEN: u64 = u64::MAX;
const WAKE_UP_TOKEN: u64 = u64::MAX - 1;
const OUTBOX_BIT: u64 = 1;
/// The least time for which a descriptor is offered again. Idle peers take theirs within a second.
const LEAST_TRANSIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ControlSockets {
    pub identity: Identity,
    pub name: String,
    pub peers: Vec<Peer>,
    indices: BTreeMap<usize, usize>,
    epoll: Epoll,
    listener: Listener,
    unauthenticated: VecDeque<Socket>,
    /// Peers whose outbox is not yet connected and added to `epoll`.
    unwatched: Vec<usize>,
    /// Whether a peer has queued control messages, or is closing.
    has_deferred_work: bool,
    /// Keeps `epoll` readable after [`drain`](Self::drain) has taken events that a sleeper waits for.
    wake_up: EventFd,
    /// What `drain` has met, for the next [`poll`](Self::poll).
    failure: Option<Error>,
    pub transit_timeout: Duration,
}

struct Handled {
    is_woken: bool,
    has_read: bool,
}

impl ControlSockets {
    pub fn new(identity: Identity) -> Result<Self> {
        let name = format!("ccl-shm-{:016x}", RandomState::new().hash_one(std::process::id()));
        let listener = Listener::bind(name.as_bytes()).map_err(|it| shm_error("listen", it))?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(watch_error)?;
        epoll.add(&listener, readable(ACCEPT_TOKEN)).map_err(watch_error)?;
        let wake_up = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let wake_up = wake_up.map_err(watch_error)?;
        epoll.add(&wake_up, readable(WAKE_UP_TOKEN)).map_err(watch_error)?;
        Ok(Self {
            identity,
            name,
            peers: Vec::new(),
            indices: BTreeMap::new(),
            epoll,
            listener,
            unauthenticated: VecDeque::new(),
            unwatched: Vec::new(),
            has_deferred_work: false,
            wake_up,
            failure: None,
            transit_timeout: Duration::from_secs(30),
        })
    }

    /// Readable when [`poll`](Self::poll) has something to do.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    /// Connects to `rank`'s listener `name`, unless that has been done. Returns its index in
    /// `peers`.
    pub fn open(&mut self, rank: usize, name: &[u8]) -> Result<usize> {
        let index = self.index(rank);
        let peer = &mut self.peers[index];
        if peer.outbox.is_none() && peer.state == PeerState::Alive {
            let hello = ControlMessage {
                ticket: self.identity.ticket(rank, 0),
                ..ControlMessage::new(ControlMessage::HELLO, 0)
            };
            peer.outbox = Some(Outbox::new(name, hello)?);
            self.unwatched.push(index);
            self.has_deferred_work = true;
        }
        Ok(index)
    }

    fn index(&mut self, rank: usize) -> usize {
        *self.indices.entry(rank).or_insert_with(|| {
            self.peers.push(Peer::new(rank));
            self.peers.len() - 1
        })
    }

    /// To be called after posting to peer `index`.
    #[inline]
    pub fn posted(&mut self, index: usize) {
        let peer = &self.peers[index];
        self.has_deferred_work |= peer.has_queued_messages() || peer.state == PeerState::Closing;
    }

    /// Whether there is work that no descriptor will announce.
    #[inline]
    pub fn has_deferred_work(&self) -> bool {
        self.has_deferred_work
    }

    /// Handles all socket events, and the deferred work. It does not block.
    pub fn poll(&mut self) -> Result<()> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        if self.handle_events()?.is_woken {
            _ = self.wake_up.read();
        }
        if self.has_deferred_work { self.run_deferred_work() } else { Ok(()) }
    }

    /// Takes the descriptors that peers have sent, while no call does. Linux lets a user have only
    /// as many in transit as a process may open, so unread ones hold up all other ranks.
    ///
    /// Returns whether there may be more.
    pub fn drain(&mut self) -> bool {
        if self.failure.is_some() {
            return false;
        }
        let handled = self.handle_events().map_err(|error| self.failure = Some(error));
        let has_read = handled.is_ok_and(|events| events.has_read);
        if has_read || self.failure.is_some() {
            _ = self.wake_up.write(1);
        }
        self.has_deferred_work |= self.failure.is_some();
        has_read
    }

    fn handle_events(&mut self) -> Result<Handled> {
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut events, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => 0,
            count => count.map_err(watch_error)?,
        };
        let mut is_woken = false;
        for event in &events[..count] {
            let index = (event.data() >> 1) as usize;
            match event.data() {
                ACCEPT_TOKEN => self.accept_connections()?,
                WAKE_UP_TOKEN => is_woken = true,
                data if data & OUTBOX_BIT != 0 => self.close_outbox(index),
                _ => self.read_inbox(index)?,
            }
        }
        Ok(Handled { is_woken, has_read: count > usize::from(is_woken) })
    }

    fn run_deferred_work(&mut self) -> Result<()> {
        for index in 0..self.peers.len() {
            self.peers[index].send_queued()?;
            let refused = self.peers[index].outbox.as_ref().and_then(|outbox| outbox.refused_since);
            if refused
                .is_some_and(|it| it.elapsed() >= self.transit_timeout.max(LEAST_TRANSIT_TIMEOUT))
            {
                let action = format!("pass memory to rank {}", self.peers[index].rank);
                return Err(shm_error(&action, Errno::ETOOMANYREFS));
            }
            if self.peers[index].state == PeerState::Closing {
                // It can send no more, so one last read finds all that it did send.
                self.accept_connections()?;
                self.read_inbox(index)?;
                self.peers[index].state = PeerState::Closed;
            }
        }
        // A socket that is not connected counts as hung up, so it can be watched only now.
        for index in std::mem::take(&mut self.unwatched) {
            match &self.peers[index].outbox {
                Some(outbox) if outbox.is_connected() => {
                    let data = (index as u64) << 1 | OUTBOX_BIT;
                    let hang_up = EpollEvent::new(EpollFlags::EPOLLONESHOT, data);
                    self.epoll.add(&outbox.socket, hang_up).map_err(watch_error)?;
                }
                Some(_) => self.unwatched.push(index),
                None => {}
            }
        }
        self.has_deferred_work = self.peers.iter().any(Peer::has_queued_messages);
        Ok(())
    }

    fn close_outbox(&mut self, index: usize) {
        self.peers[index].mark_closing();
        self.has_deferred_work = true;
    }

    /// Accepts connections, and keeps those that present a valid ticket.
    fn accept_connections(&mut self) -> Result<()> {
        for socket in std::mem::take(&mut self.unauthenticated) {
            self.epoll.delete(&socket).map_err(watch_error)?;
            self.authenticate(socket)?;
        }
        let accept_error = |errno| shm_error("accept a peer", errno);
        for _ in 0..MAX_READS_PER_POLL {
            let Some(socket) = self.listener.accept().map_err(accept_error)? else {
                break;
            };
            self.authenticate(socket)?;
        }
        Ok(())
    }

    fn authenticate(&mut self, socket: Socket) -> Result<()> {
        match socket.receive::<ControlMessage>() {
            Ok(Received::Nothing) => {
                self.epoll.add(&socket, readable(ACCEPT_TOKEN)).map_err(watch_error)?;
                self.unauthenticated.push_back(socket);
                if self.unauthenticated.len()
                    > MAX_UNAUTHENTICATED + self.identity.size.min(MAX_UNAUTHENTICATED)
                    && let Some(oldest) = self.unauthenticated.pop_front()
                {
                    self.epoll.delete(&oldest).map_err(watch_error)?;
                }
            }
            Ok(Received::Message(message, Ok(None))) if message.kind == ControlMessage::HELLO => {
                let Some((rank, _)) = self.identity.admit(&message.ticket) else { return Ok(()) };
                let index = self.index(rank);
                if self.peers[index].inbox.is_none() && self.peers[index].state != PeerState::Closed
                {
                    self.epoll.add(&socket, readable((index as u64) << 1)).map_err(watch_error)?;
                    self.peers[index].pid = socket.peer_pid();
                    self.peers[index].inbox = Some(socket);
                    self.read_inbox(index)?;
                }
            }
            _ => log::debug!("dropped an unauthenticated connection on socket {}", self.name),
        }
        Ok(())
    }

    fn read_inbox(&mut self, index: usize) -> Result<()> {
        let (peer, size) = (&mut self.peers[index], RingSize::for_ranks(self.identity.size));
        let read_error = |errno| shm_error("read a peer's socket", errno);
        for _ in 0..MAX_READS_PER_POLL {
            let Some(inbox) = &peer.inbox else { break };
            match inbox.receive().map_err(read_error)? {
                Received::Message(message, attached) => {
                    peer.handle(message, attached.map_err(read_error)?, size)?
                }
                Received::Nothing => break,
                Received::Closed => {
                    // Closing is not enough, as a forked child may hold the descriptor too.
                    self.epoll.delete(inbox).map_err(watch_error)?;
                    (peer.inbox, peer.outbox, peer.state) = (None, None, PeerState::Closed);
                }
            }
        }
        Ok(())
    }
}

fn readable(token: u64) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, token)
}

fn watch_error(errno: Errno) -> ccl_core::Error {
    shm_error("watch a socket", errno)
}
