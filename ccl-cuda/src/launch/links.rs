//! The queues between this rank and its peers.

use bytemuck::Zeroable;
use ccl_core::Result;

use crate::kernel::abi::{self, CREDIT_BYTES, link_flag};
use crate::kernel::{BufferLayout, Purpose, QueueSet, Status};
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

    /// The name of the path to `peer`, if that is another rank of the P2P domain.
    pub fn local_path(&self, peer: usize) -> Option<&'static str> {
        let local_rank =
            self.domain.binary_search(&peer).ok().filter(|it| *it != self.local_rank)?;
        Some(if self.symmetric.is_through_host(local_rank) { "shm" } else { "p2p" })
    }

    /// What the kernels start from: where the status is, and how to reach each local peer.
    pub fn initial_state(&self, status: &Status) -> (abi::State, Vec<abi::LocalPeer>) {
        let Self { symmetric, layout, domain, local_rank: own, .. } = self;
        let local_peer = |peer: usize| abi::LocalPeer {
            outgoing: symmetric.for_pair(peer, peer, layout.handshakes(*own)),
            incoming: symmetric.for_pair(peer, *own, layout.handshakes(peer)),
            failed_peer: symmetric.at(peer, BufferLayout::FAILED_PEER),
            rank: domain[peer] as u64,
        };
        let state = abi::State {
            status: status.address(),
            doorbells: self.network.as_ref().map_or(0, NetworkQueues::doorbells),
            failed_peer: symmetric.at(*own, BufferLayout::FAILED_PEER),
            ll: symmetric.at(*own, layout.ll()),
            ll_bytes: layout.ll_bytes() as u32,
            rank: domain[*own] as u32,
            local_peers: domain.len() as u64 - 1,
            ..Zeroable::zeroed()
        };
        (state, (0..domain.len()).filter(|peer| peer != own).map(local_peer).collect())
    }

    /// Wakes the proxies that a launch may need.
    #[inline]
    pub fn wake_proxies(&self) {
        self.network.iter().for_each(NetworkQueues::wake);
    }

    /// This rank's end of the queues to or from `peer`, which is another rank. Within the P2P
    /// domain, one link has all queues for sends and receives.
    pub fn link(&mut self, peer: usize, purpose: Purpose, sends: bool) -> Result<abi::Link> {
        match (self.domain.binary_search(&peer), &mut self.network) {
            (Ok(local_rank), _) => Ok(self.local(peer, local_rank, purpose, sends)),
            (Err(_), network) => {
                network.as_mut().expect("there are other P2P domains").link(peer, purpose, sends)
            }
        }
    }

    fn local(&self, peer: usize, local_rank: usize, purpose: Purpose, sends: bool) -> abi::Link {
        let BufferLayout { messages, schedules, .. } = self.layout;
        let (QueueSet { depth, slot_bytes, .. }, first_queue, ring) = match purpose {
            Purpose::Messages(_) => (messages.headers, 0, 0),
            Purpose::Schedules(before) => {
                let ring = messages.ring_bytes() + before * schedules.ring_bytes();
                (schedules, messages.headers.queues + before * schedules.queues, ring)
            }
        };
        let (sender, receiver) =
            if sends { (self.local_rank, local_rank) } else { (local_rank, self.local_rank) };
        let credits = self.layout.credits(receiver) + first_queue * CREDIT_BYTES;
        let set = 2 * local_rank + usize::from(!sends);
        let at = |owner, offset| self.symmetric.for_pair(local_rank, owner, offset);
        abi::Link {
            ring: at(receiver, self.layout.rings(other(sender, receiver)) + ring),
            credits: at(sender, credits),
            counters: (set * self.layout.queues_per_peer() + first_queue) as u32,
            peer: peer as u32,
            slot_units: (slot_bytes / abi::HEADER_BYTES) as u16,
            depth: depth as u8,
            flags: if sends { link_flag::SENDER } else { 0 },
            ..Zeroable::zeroed()
        }
    }
}

/// The index of `local_rank` among all but `owner`.
fn other(local_rank: usize, owner: usize) -> usize {
    local_rank - usize::from(local_rank > owner)
}
