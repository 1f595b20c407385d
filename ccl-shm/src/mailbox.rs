//! A rank's sockets: accepts peers, reads their notes, and notices when they close.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, RawFd};

use ccl_core::Result;
use ccl_core::transport::Identity;
use ccl_socket::unix::{Listener, Received, Socket};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::control::Note;
use crate::error::shm_error;
use crate::peer::{Outbox, Peer, Presence};

/// Connections that have not shown a ticket yet. A rank's follows within microseconds.
const MAX_STRANGERS: usize = 64;
/// Notes read from one socket in one go, so that a chatty peer cannot hold the caller.
const MAX_NOTES: usize = 4096;
/// Event data for the listener and for strangers. A peer's sockets have its index, times two.
const LOBBY: u64 = u64::MAX;
const OUTBOX_BIT: u64 = 1;

pub struct Mailbox {
    pub identity: Identity,
    pub name: String,
    pub peers: Vec<Peer>,
    indices: BTreeMap<usize, usize>,
    epoll: Epoll,
    listener: Listener,
    strangers: VecDeque<Socket>,
    /// Peers whose outbox is not yet dialled and watched.
    unwatched: Vec<usize>,
    /// Whether a peer has notes waiting, or is leaving.
    has_chores: bool,
}

impl Mailbox {
    pub fn new(identity: Identity) -> Result<Self> {
        let name = format!("ccl-shm-{:016x}", RandomState::new().hash_one(std::process::id()));
        let listener = Listener::bind(name.as_bytes()).map_err(|it| shm_error("listen", it))?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(watch_error)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LOBBY)).map_err(watch_error)?;
        Ok(Self {
            identity,
            name,
            peers: Vec::new(),
            indices: BTreeMap::new(),
            epoll,
            listener,
            strangers: VecDeque::new(),
            unwatched: Vec::new(),
            has_chores: false,
        })
    }

    /// Readable when [`collect`](Self::collect) has something to do.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    /// The index in `peers` of `rank`, which gets an outbox to the socket called `name`.
    pub fn open(&mut self, rank: usize, name: &[u8]) -> Result<usize> {
        let index = self.index(rank);
        let peer = &mut self.peers[index];
        if peer.outbox.is_none() && peer.presence == Presence::Alive {
            let hello = Note { ticket: self.identity.ticket(rank, 0), ..Note::new(Note::HELLO, 0) };
            peer.outbox = Some(Outbox::new(name, hello)?);
            self.unwatched.push(index);
            self.has_chores = true;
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
        self.has_chores |= peer.has_waiting_notes() || peer.presence == Presence::Leaving;
    }

    /// Whether there is work that no descriptor will announce.
    #[inline]
    pub fn has_chores(&self) -> bool {
        self.has_chores
    }

    /// Deals with everything that has happened on the sockets.
    pub fn collect(&mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut events, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => 0,
            count => count.map_err(watch_error)?,
        };
        for event in &events[..count] {
            let index = (event.data() >> 1) as usize;
            match event.data() {
                LOBBY => self.admit()?,
                data if data & OUTBOX_BIT != 0 => self.close_outbox(index),
                _ => self.read_inbox(index)?,
            }
        }
        if self.has_chores { self.do_chores() } else { Ok(()) }
    }

    fn do_chores(&mut self) -> Result<()> {
        for index in 0..self.peers.len() {
            self.peers[index].send_waiting()?;
            if self.peers[index].presence == Presence::Leaving {
                // It can send no more, so one last look finds all that it did send.
                self.admit()?;
                self.read_inbox(index)?;
                self.peers[index].presence = Presence::Gone;
            }
        }
        // A socket that is not connected counts as hung up, so it can be watched only now.
        for index in std::mem::take(&mut self.unwatched) {
            match &self.peers[index].outbox {
                Some(outbox) if outbox.is_dialled() => {
                    let data = (index as u64) << 1 | OUTBOX_BIT;
                    let hang_up = EpollEvent::new(EpollFlags::EPOLLONESHOT, data);
                    self.epoll.add(&outbox.socket, hang_up).map_err(watch_error)?;
                }
                Some(_) => self.unwatched.push(index),
                None => {}
            }
        }
        self.has_chores = self.peers.iter().any(Peer::has_waiting_notes);
        Ok(())
    }

    fn close_outbox(&mut self, index: usize) {
        self.peers[index].mark_leaving();
        self.has_chores = true;
    }

    /// Accepts connections, and keeps those that show a ticket.
    fn admit(&mut self) -> Result<()> {
        for stranger in std::mem::take(&mut self.strangers) {
            self.epoll.delete(&stranger).map_err(watch_error)?;
            self.greet(stranger)?;
        }
        let accept_error = |errno| shm_error("accept a peer", errno);
        for _ in 0..MAX_NOTES {
            let Some(stranger) = self.listener.accept().map_err(accept_error)? else {
                break;
            };
            self.greet(stranger)?;
        }
        Ok(())
    }

    fn greet(&mut self, stranger: Socket) -> Result<()> {
        let readable = |data| EpollEvent::new(EpollFlags::EPOLLIN, data);
        match stranger.receive::<Note>() {
            Ok(Received::Nothing) => {
                self.epoll.add(&stranger, readable(LOBBY)).map_err(watch_error)?;
                self.strangers.push_back(stranger);
                if self.strangers.len() > MAX_STRANGERS + self.identity.size.min(MAX_STRANGERS)
                    && let Some(oldest) = self.strangers.pop_front()
                {
                    self.epoll.delete(&oldest).map_err(watch_error)?;
                }
            }
            Ok(Received::Message(note, Ok(None))) if note.kind == Note::HELLO => {
                let Some((rank, _)) = self.identity.admit(&note.ticket) else { return Ok(()) };
                let index = self.index(rank);
                if self.peers[index].inbox.is_none() && self.peers[index].presence != Presence::Gone
                {
                    self.epoll
                        .add(&stranger, readable((index as u64) << 1))
                        .map_err(watch_error)?;
                    self.peers[index].pid = stranger.peer_pid();
                    self.peers[index].inbox = Some(stranger);
                    self.read_inbox(index)?;
                }
            }
            _ => log::debug!("dropped a stranger on socket {}", self.name),
        }
        Ok(())
    }

    fn read_inbox(&mut self, index: usize) -> Result<()> {
        let peer = &mut self.peers[index];
        let read_error = |errno| shm_error("read a peer's socket", errno);
        for _ in 0..MAX_NOTES {
            let Some(inbox) = &peer.inbox else { break };
            match inbox.receive().map_err(read_error)? {
                Received::Message(note, attached) => {
                    peer.read(note, attached.map_err(read_error)?)?
                }
                Received::Nothing => break,
                Received::Closed => {
                    // Closing is not enough, as a forked child may hold the descriptor too.
                    self.epoll.delete(inbox).map_err(watch_error)?;
                    (peer.inbox, peer.outbox, peer.presence) = (None, None, Presence::Gone);
                }
            }
        }
        Ok(())
    }
}

fn watch_error(errno: Errno) -> ccl_core::Error {
    shm_error("watch a socket", errno)
}
