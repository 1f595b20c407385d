//! One link's two rings, and the receiving of loans.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::transport::Arrival;
use ccl_core::{Error, Result};

use crate::buffer_map::BufferMap;
use crate::peer::Peer;
use crate::ring::{Consumer, Corrupt, Loan, Message, Payload, Producer};
use crate::sender::Sender;
use crate::{memory, race};

/// In a stream, the producer is at least this many messages ahead most of the time.
const READ_AHEAD: u32 = 3;

/// About what a lender loses by having to wait for its loan to come back.
const LOAN_WAIT: Duration = Duration::from_micros(1);

/// A loan that has been read or mapped, and not yet released.
struct Held {
    arrival: Arrival,
    /// Keeps the memory mapped, whatever the peer says meanwhile.
    _map: Option<Arc<BufferMap>>,
}

// SAFETY: the arrival points into the link's own memory, or to a target that its owner has handed
// over. Neither is tied to a thread.
unsafe impl Send for Held {}

/// What a look at the incoming ring found.
pub enum Look {
    Arrived(Arrival),
    Empty,
    /// The ring, or a buffer that its message points to, is still in the socket.
    NeedsNotes,
    /// A loan could not be used, and the sender has been asked for a copy.
    Refused,
}

pub struct Link {
    /// The peer's index in the mailbox.
    pub peer: usize,
    channel: u8,
    pub outgoing: Sender,
    pub incoming: Option<Consumer>,
    /// Whether the link has changed since the peer's sleep flags were last checked.
    pub is_dirty: bool,
    held: Option<Held>,
    /// For loans from another process that come with no target.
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
            held: None,
            bounce: Vec::new(),
        }
    }

    /// What [`look`](Self::look) would find, if that is nothing or a message in the ring.
    #[inline(always)]
    pub fn glance(&mut self) -> Option<Look> {
        match self.incoming.as_mut().filter(|_| self.held.is_none())?.peek().ok()? {
            None => Some(Look::Empty),
            Some(Message { signature, len, payload: Payload::Copied(data) }) => {
                Some(Look::Arrived(Arrival { signature, data, len }))
            }
            Some(_) => None,
        }
    }

    /// # Safety
    ///
    /// `target` is valid for writes.
    pub unsafe fn look(&mut self, peer: &mut Peer, target: Option<NonNull<[u8]>>) -> Result<Look> {
        if let Some(held) = &self.held {
            return Ok(Look::Arrived(held.arrival));
        }
        if self.incoming.is_none() {
            self.incoming = peer.rings.remove(&self.channel);
        }
        let Some(incoming) = &mut self.incoming else { return Ok(Look::NeedsNotes) };
        let garbled = || Error::garbled(peer.rank, "a message in shared memory");
        let Some(message) = incoming.peek().map_err(|Corrupt| garbled())? else {
            return Ok(Look::Empty);
        };
        let (signature, len) = (message.signature, message.len);
        let loan = match message.payload {
            Payload::Copied(data) => return Ok(Look::Arrived(Arrival { signature, data, len })),
            Payload::Lent(loan) => loan,
        };
        let found = match loan {
            Loan::Remote { address } => {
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
                // From the bounce buffer, the caller has to read it all again.
                let weight = if data == self.bounce.as_mut_ptr() { 6 } else { 4 };
                incoming.report_pace(race::pace(start.elapsed() * weight / 4 + LOAN_WAIT, len));
                is_read.then_some((data.cast_const(), None))
            }
            Loan::Mapped { region, offset } => match peer.regions.get(&region) {
                None => return Ok(Look::NeedsNotes),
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
            incoming.refuse(loan);
            return Ok(Look::Refused);
        };
        let arrival = Arrival { signature, data, len };
        self.held = Some(Held { arrival, _map: map });
        Ok(Look::Arrived(arrival))
    }

    /// Returns whether the peer has something new to see.
    #[inline(always)]
    pub fn release(&mut self, peers: &[Peer], is_one_way: bool) -> Result<bool> {
        let Some(incoming) = &mut self.incoming else { return Ok(false) };
        let was_lent = self.held.is_some();
        if was_lent {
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
        Ok(incoming.release(was_lent))
    }

    /// Whether the peer sleeps on either ring; see [`Sleeper::take`](crate::ring::Sleeper::take).
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        self.outgoing.ring.peer_sleeper().take()
            | self.incoming.as_ref().is_some_and(|incoming| incoming.peer_sleeper().take())
    }
}
