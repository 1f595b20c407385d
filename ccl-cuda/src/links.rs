//! The queues between this rank and its peers.

use ccl_core::Result;

use crate::abi::{self, CREDIT_BYTES};
use crate::arena::Arenas;
use crate::geometry::{Geometry, Row};
use crate::remote::Remote;

/// What a link carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Sends and receives.
    Messages,
    /// A channel of schedules.
    Channel(u8),
}

/// This rank's two ends of a link.
#[derive(Clone, Copy)]
pub struct Ends {
    pub outgoing: abi::Link,
    pub incoming: abi::Link,
    pub queues: usize,
}

pub struct Links {
    pub arenas: Arenas,
    pub geometry: Geometry,
    /// The ranks of this rank's island, in order.
    pub island: Vec<usize>,
    pub seat: usize,
    /// The way to other islands, if there are any.
    pub remote: Option<Remote>,
}

impl Links {
    /// The place of `peer` among the other ranks of the island.
    pub fn neighbour(&self, peer: usize) -> Option<usize> {
        let seat = self.island.binary_search(&peer).ok().filter(|seat| *seat != self.seat)?;
        Some(other(seat, self.seat))
    }

    /// Says that a launch of `blocks` is on its way, which may need the proxy.
    #[inline]
    pub fn announce(&self, blocks: u32) {
        self.remote.iter().for_each(|remote| remote.wake(blocks));
    }

    /// The link to `peer`, which is another rank.
    pub fn to(&mut self, peer: usize, purpose: Purpose) -> Result<Ends> {
        match (self.island.binary_search(&peer), &mut self.remote) {
            (Ok(seat), _) => Ok(self.local(peer, seat, purpose)),
            (Err(_), remote) => remote.as_mut().expect("there are other islands").to(peer, purpose),
        }
    }

    fn local(&self, peer: usize, seat: usize, purpose: Purpose) -> Ends {
        let Geometry { messages, stripes, .. } = self.geometry;
        let (Row { queues, depth, slot_bytes }, first_queue, ring) = match purpose {
            Purpose::Messages => (messages.headers, 0, 0),
            Purpose::Channel(channel) => {
                let before = usize::from(channel);
                let ring = messages.ring_bytes() + before * stripes.ring_bytes();
                (stripes, messages.headers.queues + before * stripes.queues, ring)
            }
        };
        let end = |sender: usize, receiver: usize| {
            let credits = self.geometry.credits(receiver) + first_queue * CREDIT_BYTES;
            let row = 2 * seat + usize::from(sender == seat);
            abi::Link {
                ring: self.arenas.at(receiver, self.geometry.rings(other(sender, receiver)) + ring),
                credits: self.arenas.at(sender, credits),
                twin: 0,
                counters: (row * self.geometry.queues_per_peer() + first_queue) as u32,
                peer: peer as u32,
                slot_bytes: slot_bytes as u32,
                depth: depth as u16,
                proxied: 0,
            }
        };
        Ends { outgoing: end(self.seat, seat), incoming: end(seat, self.seat), queues }
    }
}

/// The place of `seat` among all but `owner`.
fn other(seat: usize, owner: usize) -> usize {
    seat - usize::from(seat > owner)
}
