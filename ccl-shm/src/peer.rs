//! What a rank keeps for one peer, whatever the number of links to it.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::unix::Socket;
use nix::errno::Errno;

use crate::buffer_map::BufferMap;
use crate::control::Note;
use crate::error::shm_error;
use crate::heap::Region;
use crate::ring::Consumer;

/// The most shared buffers of one peer that stay mapped. Others are read as ordinary memory.
const MAX_REGIONS: usize = 1024;

/// The socket on which this rank writes to a peer. Each rank dials the other, so that it can send
/// before the peer has done anything, and what it sent outlives it.
pub struct Outbox {
    pub socket: Socket,
    /// The peer's socket name, until the connection has been made.
    undialled: Option<Vec<u8>>,
    waiting: VecDeque<(Note, Option<Arc<OwnedFd>>)>,
}

impl Outbox {
    pub fn new(name: &[u8], hello: Note) -> Result<Self> {
        let socket = Socket::new().map_err(|errno| shm_error("open a socket", errno))?;
        Ok(Self { socket, undialled: Some(name.into()), waiting: [(hello, None)].into() })
    }

    pub fn is_dialled(&self) -> bool {
        self.undialled.is_none()
    }

    fn send_waiting(&mut self) -> nix::Result<()> {
        if let Some(name) = &self.undialled {
            self.socket.connect(name)?;
            self.undialled = None;
        }
        while let Some((note, attached)) = self.waiting.front() {
            self.socket.send(note, attached.as_deref())?;
            self.waiting.pop_front();
        }
        Ok(())
    }
}

/// How much is known about a peer's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    #[default]
    Alive,
    /// It has closed, but notes from it may be unread.
    Leaving,
    /// It has closed, and all that it sent is in our rings.
    Gone,
}

#[derive(Default)]
pub struct Peer {
    pub rank: usize,
    pub presence: Presence,
    pub outbox: Option<Outbox>,
    /// The socket on which the peer writes.
    pub inbox: Option<Socket>,
    pub pid: i32,
    /// Rings that have come, by channel, until their link takes them.
    pub rings: BTreeMap<u8, Consumer>,
    /// The peer's shared buffers, or `None` for one that could not be mapped.
    pub regions: BTreeMap<u64, Option<Arc<BufferMap>>>,
    /// Our shared buffers that the peer has been sent.
    shared: BTreeMap<u64, Weak<Region>>,
}

impl Peer {
    pub fn new(rank: usize) -> Self {
        Self { rank, ..Self::default() }
    }

    /// Sends a note now, or keeps it for [`send_waiting`](Self::send_waiting).
    pub fn post(&mut self, note: Note, attached: Option<Arc<OwnedFd>>) -> Result<()> {
        if let Some(outbox) = &mut self.outbox {
            outbox.waiting.push_back((note, attached));
        }
        self.send_waiting()
    }

    /// Wakes the peer. Any note does, so one that waits or is still unread is enough.
    pub fn ring_doorbell(&mut self) -> Result<()> {
        let Some(outbox) = self.outbox.as_ref().filter(|outbox| outbox.waiting.is_empty()) else {
            return Ok(());
        };
        match outbox.socket.send(&Note::new(Note::DOORBELL, 0), None) {
            // A closed socket is dealt with when it reports its hang-up.
            Ok(()) | Err(Errno::EAGAIN | Errno::ECONNRESET | Errno::EPIPE) => Ok(()),
            Err(errno) => Err(shm_error("wake a peer", errno)),
        }
    }

    pub fn send_waiting(&mut self) -> Result<()> {
        let Some(outbox) = &mut self.outbox else { return Ok(()) };
        match outbox.send_waiting() {
            // The peer's queue is full, or this user has too many descriptors in transit.
            Ok(()) | Err(Errno::EAGAIN | Errno::ETOOMANYREFS | Errno::EINTR) => Ok(()),
            Err(Errno::ECONNREFUSED | Errno::ECONNRESET | Errno::EPIPE | Errno::ENOTCONN) => {
                self.mark_leaving();
                Ok(())
            }
            Err(errno) => Err(shm_error("write to a peer's socket", errno)),
        }
    }

    #[inline]
    pub fn has_waiting_notes(&self) -> bool {
        self.outbox.as_ref().is_some_and(|outbox| !outbox.waiting.is_empty())
    }

    pub fn mark_leaving(&mut self) {
        self.outbox = None;
        self.presence = self.presence.max(Presence::Leaving);
    }

    /// Makes sure that the peer is sent `region`. Returns `false` if it has too many already.
    pub fn share(&mut self, region: &Arc<Region>) -> Result<bool> {
        if self.shared.contains_key(&region.id) {
            return Ok(true);
        }
        let freed = self.shared.iter().filter(|(_, region)| region.strong_count() == 0);
        for id in freed.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.shared.remove(&id);
            self.post(Note::new(Note::FORGET, id), None)?;
        }
        if self.shared.len() == MAX_REGIONS {
            return Ok(false);
        }
        self.shared.insert(region.id, Arc::downgrade(region));
        self.post(Note::new(Note::REGION, region.id), region.descriptor.clone())?;
        Ok(true)
    }

    /// Acts on a note from the peer.
    pub fn read(&mut self, note: Note, attached: Option<OwnedFd>) -> Result<()> {
        let garbled = || Error::garbled(self.rank, "a note about shared memory");
        match (note.kind, attached) {
            (Note::RING, Some(memory)) => {
                let ring = Consumer::adopt(memory).map_err(|it| shm_error("map a ring", it))?;
                let channel = u8::try_from(note.number).map_err(|_| garbled())?;
                self.rings.insert(channel, ring.ok_or_else(garbled)?);
            }
            (Note::REGION, Some(memory)) if self.regions.len() < MAX_REGIONS => {
                self.regions.insert(note.number, BufferMap::adopt(memory).map(Arc::new));
            }
            (Note::FORGET, None) => drop(self.regions.remove(&note.number)),
            (Note::DOORBELL, None) => {}
            _ => return Err(garbled()),
        }
        Ok(())
    }

    /// Fails if there is no point in waiting for the peer.
    #[inline]
    pub fn check_present(&self) -> Result<()> {
        if self.presence == Presence::Gone { Err(self.lost("has exited or died")) } else { Ok(()) }
    }

    #[cold]
    pub fn lost(&self, what: &str) -> Error {
        let (rank, remedy) = (self.rank, "look at that rank's output for the cause");
        Error::new(ErrorKind::PeerLost, format_args!("rank {rank} {what}"), remedy).with_peer(rank)
    }
}
