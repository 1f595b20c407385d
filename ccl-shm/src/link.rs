//! One link's two rings, and the receiving side of the rendezvous protocol.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::transport::Arrival;
use ccl_core::{Error, Result};

use crate::buffer_map::BufferMap;
use crate::peer::Peer;
use crate::ring::{Consumer, Corrupt, Message, Payload, Producer, Rendezvous};
use crate::sender::Sender;
use crate::{memory, protocol_tuner};

/// In a stream, the producer is at least this many messages ahead most of the time.
const READ_AHEAD: u32 = 3;

/// About what the sender of a rendezvous loses by waiting for its completion.
const RENDEZVOUS_WAIT: Duration = Duration::from_micros(1);

/// A rendezvous payload that has been read or mapped, and not yet released.
struct HeldPayload {
    arrival: Arrival,
    /// Keeps the memory mapped, even if the peer frees the buffer meanwhile.
    _map: Option<Arc<BufferMap>>,
}

// SAFETY: the arrival points into the link's own memory, or to a target that its owner has handed
// over. Neither is tied to a thread.
unsafe impl Send for HeldPayload {}

/// The result of polling the incoming ring.
pub enum Polled {
    Arrived(Arrival),
    Empty,
    /// The descriptor of the ring, or of the buffer that its message refers to, has not been read
    /// from the socket yet.
    NeedsDescriptor,
    /// A rendezvous payload was unreadable, and the sender has been asked to send it eagerly.
    Rejected,
}

pub struct Link {
    /// The peer's index in `ControlSockets::peers`.
    pub peer: usize,
    channel: u8,
    pub outgoing: Sender,
    pub incoming: Option<Consumer>,
    /// Whether the link has changed since the peer's sleep flags were last checked.
    pub is_dirty: bool,
    /// How many bytes this rank had sent on all links, after its last send on this one.
    pub last_used: u64,
    held: Option<HeldPayload>,
    /// The destination of CMA reads for which the caller gives no target.
    bounce: Vec<u8>,
}

impl Link {
    pub fn new(peer: usize, channel: u8, outgoing: Producer) -> Self {
        Self {
            peer,
            channel,
            outgoing: Sender::new(outgoing),
            incoming: None,
            is_dirty: false,
            last_used: 0,
            held: None,
            bounce: Vec::new(),
        }
    }

    /// The fast path of [`poll`](Self::poll): an empty ring or an eager message. `None` in all
    /// other cases.
    #[inline(always)]
    pub fn poll_eager(&mut self) -> Option<Polled> {
        match self.incoming.as_mut().filter(|_| self.held.is_none())?.peek().ok()? {
            None => Some(Polled::Empty),
            Some(Message { signature, len, payload: Payload::Eager(data) }) => {
                Some(Polled::Arrived(Arrival { signature, data, len }))
            }
            Some(_) => None,
        }
    }

    /// # Safety
    ///
    /// `target` is valid for writes.
    pub unsafe fn poll(
        &mut self,
        peer: &mut Peer,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Polled> {
        if let Some(held) = &self.held {
            return Ok(Polled::Arrived(held.arrival));
        }
        if self.incoming.is_none() {
            self.incoming = peer.rings.remove(&self.channel);
        }
        let Some(incoming) = &mut self.incoming else { return Ok(Polled::NeedsDescriptor) };
        let garbled = || Error::garbled(peer.rank, "a message in shared memory");
        let Some(message) = incoming.peek().map_err(|Corrupt| garbled())? else {
            return Ok(Polled::Empty);
        };
        let (signature, len) = (message.signature, message.len);
        let rendezvous = match message.payload {
            Payload::Eager(data) => return Ok(Polled::Arrived(Arrival { signature, data, len })),
            Payload::Rendezvous(rendezvous) => rendezvous,
        };
        let found = match rendezvous {
            Rendezvous::Cma { address } => {
                let data = match target.filter(|target| target.len() == len) {
                    Some(target) => target.cast().as_ptr(),
                    None => {
                        self.bounce.resize(self.bounce.len().max(len), 0);
                        self.bounce.as_mut_ptr()
                    }
                };
                let start = Instant::now();
                // SAFETY: `data` is the caller's target or the bounce buffer, `len` bytes each.
                let is_read = unsafe { memory::read_process(peer.pid, address, data, len) };
                // A read into the bounce buffer costs half as much again, as the caller still has
                // to copy it.
                let weight = if data == self.bounce.as_mut_ptr() { 6 } else { 4 };
                let time = start.elapsed() * weight / 4 + RENDEZVOUS_WAIT;
                incoming.report_cma_cost(protocol_tuner::ns_per_mib(time, len));
                is_read.then_some((data.cast_const(), None))
            }
            Rendezvous::Mapped { region, offset } => match peer.regions.get(&region) {
                None => return Ok(Polled::NeedsDescriptor),
                Some(None) => None,
                Some(Some(map)) => {
                    if offset.saturating_add(len as u64) > map.len() as u64 {
                        return Err(garbled());
                    }
                    Some((
                        map.start().cast_const().wrapping_add(offset as usize),
                        Some(map.clone()),
                    ))
                }
            },
        };
        let Some((data, map)) = found else {
            log::debug!("cannot read rank {}'s memory directly, so it will be copied", peer.rank);
            incoming.reject(rendezvous);
            return Ok(Polled::Rejected);
        };
        let arrival = Arrival { signature, data, len };
        self.held = Some(HeldPayload { arrival, _map: map });
        Ok(Polled::Arrived(arrival))
    }

    /// Releases the oldest message. Returns whether that was published to the peer.
    #[inline(always)]
    pub fn release(&mut self, peers: &[Peer], is_one_way: bool) -> Result<bool> {
        let Some(incoming) = &mut self.incoming else { return Ok(false) };
        let was_rendezvous = self.held.is_some();
        if was_rendezvous {
            self.held = None;
            if incoming.is_revoked() {
                return Err(
                    peers[self.peer].lost("gave up the call while its buffer was being read")
                );
            }
        }
        if is_one_way {
            incoming.read_ahead(READ_AHEAD);
        }
        Ok(incoming.release(was_rendezvous))
    }

    /// Whether the peer sleeps on either ring. Clears its flags, as
    /// [`SleepFlag::take`](crate::ring::SleepFlag::take) does.
    #[inline]
    pub fn take_sleep_flags(&self) -> bool {
        self.outgoing.ring.peer_sleep_flag().take()
            | self.incoming.as_ref().is_some_and(|incoming| incoming.peer_sleep_flag().take())
    }
}
