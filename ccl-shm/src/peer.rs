//! What a rank keeps for one peer, whatever the number of links to it.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::unix::Socket;
use nix::errno::Errno;

use crate::buffer_map::BufferMap;
use crate::control::ControlMessage;
use crate::error::shm_error;
use crate::heap::Region;
use crate::ring::{Consumer, RingSize};

/// The most shared buffers of one peer that stay mapped. Further ones are sent like ordinary
/// memory.
const MAX_REGIONS: usize = 1024;

/// The socket on which this rank writes to a peer. Each rank connects to the other, so that it can
/// send before the peer has done anything, and what it sent is still readable after it exits.
pub struct Outbox {
    pub socket: Socket,
    /// The peer's socket name, until the connection has been made.
    unconnected: Option<Vec<u8>>,
    queued: VecDeque<(ControlMessage, Option<Arc<OwnedFd>>)>,
    /// Since when the kernel has refused the first descriptor in the queue, as this user has too
    /// many in transit.
    pub refused_since: Option<Instant>,
}

impl Outbox {
    pub fn new(name: &[u8], hello: ControlMessage) -> Result<Self> {
        let socket = Socket::new().map_err(|errno| shm_error("open a socket", errno))?;
        let queued = [(hello, None)].into();
        Ok(Self { socket, unconnected: Some(name.into()), queued, refused_since: None })
    }

    pub fn is_connected(&self) -> bool {
        self.unconnected.is_none()
    }

    fn send_queued(&mut self) -> nix::Result<()> {
        if let Some(name) = &self.unconnected {
            self.socket.connect(name)?;
            self.unconnected = None;
        }
        while let Some((message, attached)) = self.queued.front() {
            let sent = self.socket.send(message, attached.as_deref());
            let is_refused = sent == Err(Errno::ETOOMANYREFS);
            self.refused_since =
                is_refused.then(|| self.refused_since.unwrap_or_else(Instant::now));
            sent?;
            self.queued.pop_front();
        }
        Ok(())
    }
}

/// The state of the connection to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerState {
    #[default]
    Alive,
    /// It has closed its sockets, but control messages from it may be unread.
    Closing,
    /// It has closed its sockets, and all its control messages have been read.
    Closed,
}

#[derive(Default)]
pub struct Peer {
    pub rank: usize,
    pub state: PeerState,
    pub outbox: Option<Outbox>,
    /// The socket on which the peer writes.
    pub inbox: Option<Socket>,
    pub pid: i32,
    /// Received rings by channel, until their link takes them.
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

    /// Sends a control message now, or queues it for [`send_queued`](Self::send_queued).
    pub fn post(&mut self, message: ControlMessage, attached: Option<Arc<OwnedFd>>) -> Result<()> {
        if let Some(outbox) = &mut self.outbox {
            outbox.queued.push_back((message, attached));
        }
        self.send_queued()
    }

    /// Wakes the peer. Any control message does that, so one that is queued or still unread is
    /// enough.
    pub fn ring_doorbell(&mut self) -> Result<()> {
        let Some(outbox) = self.outbox.as_ref().filter(|outbox| outbox.queued.is_empty()) else {
            return Ok(());
        };
        match outbox.socket.send(&ControlMessage::new(ControlMessage::DOORBELL, 0), None) {
            // A closed socket is dealt with when it reports its hang-up.
            Ok(()) | Err(Errno::EAGAIN | Errno::ECONNRESET | Errno::EPIPE) => Ok(()),
            Err(errno) => Err(shm_error("wake a peer", errno)),
        }
    }

    pub fn send_queued(&mut self) -> Result<()> {
        let Some(outbox) = &mut self.outbox else { return Ok(()) };
        match outbox.send_queued() {
            // A full queue lasts only while the peer is frozen. The caller bounds a refusal.
            Ok(()) | Err(Errno::EAGAIN | Errno::ETOOMANYREFS | Errno::EINTR) => Ok(()),
            Err(Errno::ECONNREFUSED | Errno::ECONNRESET | Errno::EPIPE | Errno::ENOTCONN) => {
                self.mark_closing();
                Ok(())
            }
            Err(errno) => Err(shm_error("write to a peer's socket", errno)),
        }
    }

    #[inline]
    pub fn has_queued_messages(&self) -> bool {
        self.outbox.as_ref().is_some_and(|outbox| !outbox.queued.is_empty())
    }

    pub fn mark_closing(&mut self) {
        self.outbox = None;
        self.state = self.state.max(PeerState::Closing);
    }

    /// Makes sure that the peer is sent `region`. Returns `false` if it has too many already.
    pub fn share(&mut self, region: &Arc<Region>) -> Result<bool> {
        if self.shared.contains_key(&region.id) {
            return Ok(true);
        }
        let freed = self.shared.iter().filter(|(_, region)| region.strong_count() == 0);
        for id in freed.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.shared.remove(&id);
            self.post(ControlMessage::new(ControlMessage::REGION_FREED, id), None)?;
        }
        if self.shared.len() == MAX_REGIONS {
            return Ok(false);
        }
        self.shared.insert(region.id, Arc::downgrade(region));
        self.post(
            ControlMessage::new(ControlMessage::REGION, region.id),
            region.descriptor.clone(),
        )?;
        Ok(true)
    }

    /// Handles a control message from the peer, whose rings have that `size`.
    pub fn handle(
        &mut self,
        message: ControlMessage,
        attached: Option<OwnedFd>,
        size: RingSize,
    ) -> Result<()> {
        let garbled = || Error::garbled(self.rank, "a shared-memory control message");
        match (message.kind, attached) {
            (ControlMessage::RING, Some(memory)) => {
                let ring =
                    Consumer::import(memory, size).map_err(|it| shm_error("map a ring", it))?;
                let channel = u8::try_from(message.number).map_err(|_| garbled())?;
                self.rings.insert(channel, ring.ok_or_else(garbled)?);
            }
            (ControlMessage::REGION, Some(memory)) if self.regions.len() < MAX_REGIONS => {
                self.regions.insert(message.number, BufferMap::import(memory).map(Arc::new));
            }
            (ControlMessage::REGION_FREED, None) => drop(self.regions.remove(&message.number)),
            (ControlMessage::DOORBELL, None) => {}
            _ => return Err(garbled()),
        }
        Ok(())
    }

    /// Fails if the peer has exited and nothing more can arrive from it.
    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        if self.state == PeerState::Closed { Err(self.lost("has exited or died")) } else { Ok(()) }
    }

    #[cold]
    pub fn lost(&self, what: &str) -> Error {
        let (rank, remedy) = (self.rank, "look at that rank's output for the cause");
        Error::new(ErrorKind::PeerLost, format_args!("rank {rank} {what}"), remedy).with_peer(rank)
    }
}
