//! The queues between this rank and its peers.

use bytemuck::Zeroable;
use ccl_core::Result;

use crate::kernel::abi::{self, CREDIT_BYTES};
use crate::kernel::{BufferLayout, Ends, Purpose, QueueSet, Status};
use crate::net::NetworkQueues;
use crate::p2p::SymmetricBuffers;

pub struct Links {
    pub symmetric: SymmetricBuffers,
    pub layout: BufferLayout,
    /// The ranks of this rank's P2P domain, in order.
    pub domain: Vec<usize>,
    pub local_rank: usize,
    /// The queues to other P2P domains, if there are any.
    pub network: Option<NetworkQueues>,
}

impl Links {
    /// The index of `peer` among the other ranks of the P2P domain.
    pub fn local_peer(&self, peer: usize) -> Option<usize> {
        let local_rank = self
            .domain
            .binary_search(&peer)
            .ok()
            .filter(|local_rank| *local_rank != self.local_rank)?;
        Some(other(local_rank, self.local_rank))
    }

    /// What the kernels start from: where the status is, and how to reach each local peer.
    pub fn initial_state(&self, status: &Status) -> (abi::State, Vec<abi::LocalPeer>) {
        let Self { symmetric, layout, domain, local_rank: own, .. } = self;
        let local_peer = |peer: usize| abi::LocalPeer {
            outgoing: symmetric.at(peer, layout.handshakes(*own)),
            incoming: symmetric.at(*own, layout.handshakes(peer)),
            failed_peer: symmetric.at(peer, BufferLayout::FAILED_PEER),
            rank: domain[peer] as u64,
        };
        let state = abi::State {
            status: status.address(),
            failed_peer: symmetric.at(*own, BufferLayout::FAILED_PEER),
            ll: symmetric.at(*own, layout.ll()),
            ll_bytes: layout.ll_bytes() as u32,
            rank: domain[*own] as u32,
            local_peers: domain.len() as u64 - 1,
            ..Zeroable::zeroed()
        };
        (state, (0..domain.len()).filter(|peer| peer != own).map(local_peer).collect())
    }

    /// Wakes the proxies that a launch of `blocks` may need.
    #[inline]
    pub fn wake_proxies(&self, blocks: u32) {
        self.network.iter().for_each(|network| network.wake(blocks));
    }

    /// The link to `peer`, which is another rank.
    pub fn to(&mut self, peer: usize, purpose: Purpose) -> Result<Ends> {
        match (self.domain.binary_search(&peer), &mut self.network) {
            (Ok(local_rank), _) => Ok(self.local(peer, local_rank, purpose)),
            (Err(_), network) => {
                network.as_mut().expect("there are other P2P domains").to(peer, purpose)
            }
        }
    }

    fn local(&self, peer: usize, local_rank: usize, purpose: Purpose) -> Ends {
        let BufferLayout { messages, stripes, .. } = self.layout;
        let (QueueSet { queues, depth, slot_bytes }, first_queue, ring) = match purpose {
            Purpose::Messages => (messages.headers, 0, 0),
            Purpose::Channel(channel) => {
                let before = usize::from(channel);
                let ring = messages.ring_bytes() + before * stripes.ring_bytes();
                (stripes, messages.headers.queues + before * stripes.queues, ring)
            }
        };
        let end = |sender: usize, receiver: usize| {
            let credits = self.layout.credits(receiver) + first_queue * CREDIT_BYTES;
            let set = 2 * local_rank + usize::from(sender == local_rank);
            abi::Link {
                ring: self
                    .symmetric
                    .at(receiver, self.layout.rings(other(sender, receiver)) + ring),
                credits: self.symmetric.at(sender, credits),
                device_offset: 0,
                counters: (set * self.layout.queues_per_peer() + first_queue) as u32,
                peer: peer as u32,
                slot_bytes: slot_bytes as u32,
                depth: depth as u16,
                proxied: 0,
            }
        };
        Ends {
            outgoing: end(self.local_rank, local_rank),
            incoming: end(local_rank, self.local_rank),
            queues,
        }
    }
}

/// The index of `local_rank` among all but `owner`.
fn other(local_rank: usize, owner: usize) -> usize {
    local_rank - usize::from(local_rank > owner)
}
