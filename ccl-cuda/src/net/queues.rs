//! The queues to ranks in other P2P domains. They lie in pinned memory, and are made on first use.

use std::collections::HashMap;
use std::sync::Arc;

use ccl_core::transport::{LinkClass, LinkCost, MIN_MESSAGE_LIMIT};
use ccl_core::{Error, Result, Router};

use super::gpudirect::Pool;
use super::proxy::{Proxy, Queue};
use crate::driver::{Device, PinnedMemory};
use crate::kernel::abi::{self, CREDIT_BYTES};
use crate::kernel::{BufferLayout, Ends, Purpose, QueueSet, Status, Workspace};

/// The pinned memory for the links that a job of up to 8 ranks can open.
const BUDGET_BYTES: usize = 24 << 20;
/// The kernel works on one slot of each queue while the proxy works on the other.
const DEPTH: usize = 2;

/// The transports of one rank.
pub struct Network {
    /// Each gets a thread. All ranks have equally many, and at least one.
    pub routers: Vec<Router>,
    /// The slowest link of any rank, as all agree on it.
    pub cost: LinkCost,
    /// Whether to offer device memory to the transports.
    pub tries_gpudirect: bool,
}

impl Network {
    pub(crate) fn transport_names(&self, ranks: usize) -> Vec<Option<Box<str>>> {
        (0..ranks).map(|peer| self.routers[0].transport_name(peer).map(Box::from)).collect()
    }
}

pub struct NetworkQueues {
    /// They are dropped, and so have stopped, before the memory is.
    proxies: Vec<Proxy>,
    memory: Vec<PinnedMemory>,
    on_device: Option<Pool>,
    /// For each proxy, the lowest number of a queue that it serves.
    first_queues: Vec<usize>,
    open: HashMap<(usize, Purpose), Ends>,
    messages: QueueSet,
    stripes: QueueSet,
    cost: LinkCost,
    next_counter: usize,
    rank: usize,
    device: Device,
}

impl NetworkQueues {
    /// `remote_peers` is the most ranks that any one has outside its P2P domain.
    pub fn new(
        device: &Device,
        network: Network,
        status: &Arc<Status>,
        layout: &BufferLayout,
        rank: usize,
        remote_peers: usize,
    ) -> Result<Self> {
        let peers = network.transport_names(layout.params.ranks);
        let Network { mut routers, cost, tries_gpudirect } = network;
        let on_device =
            tries_gpudirect.then(|| Pool::offer(device, &mut routers, &peers, BUDGET_BYTES));
        let largest =
            (cost.best_message.min(cost.max_message) as usize).clamp(MIN_MESSAGE_LIMIT, 256 << 10);
        // A peer takes a link for messages and two for schedules, in two directions. Only sends and
        // all-to-all reach every peer of a large job, so the schedules' links shrink no further.
        let fitting = |peers: usize, queues| {
            QueueSet::fitting(BUDGET_BYTES, 2 * (3 * peers + 2), queues, DEPTH, largest)
        };
        let messages = fitting(remote_peers, layout.stripes.queues);
        let start = |router| Proxy::start(router, Arc::clone(status));
        Ok(Self {
            on_device: on_device.transpose()?.flatten(),
            first_queues: vec![usize::MAX; routers.len()],
            proxies: routers.into_iter().map(start).collect::<Result<_>>()?,
            memory: Vec::new(),
            open: HashMap::new(),
            messages: QueueSet { queues: 1 << messages.queues.ilog2(), ..messages },
            stripes: fitting(remote_peers.min(7), layout.stripes.queues),
            cost,
            next_counter: 2 * layout.params.local_ranks * layout.queues_per_peer(),
            rank,
            device: device.clone(),
        })
    }

    /// The links as the planner should see them, with the bus at both ends.
    pub fn cost(&self) -> LinkCost {
        let mut cost = self.cost;
        cost.latency_ns =
            cost.latency_ns.saturating_add(LinkCost::typical(LinkClass::Pcie).latency_ns);
        cost.bytes_per_us = cost.bytes_per_us.saturating_mul(self.proxies.len() as u32);
        cost.max_message = self.stripes.slot_bytes as u32;
        cost.best_message = cost.max_message;
        cost.stripes = self.stripes.queues as u8;
        cost
    }

    /// Wakes the threads that serve a launch of `blocks`.
    pub fn wake(&self, blocks: u32) {
        let needed = self
            .proxies
            .iter()
            .zip(&self.first_queues)
            .filter(|(_, first)| **first < blocks as usize);
        needed.for_each(|(proxy, _)| proxy.wake());
    }

    pub fn to(&mut self, peer: usize, purpose: Purpose) -> Result<Ends> {
        if let Some(ends) = self.open.get(&(peer, purpose)) {
            return Ok(*ends);
        }
        let (set, number) = match purpose {
            Purpose::Messages => (self.messages, 0),
            Purpose::Channel(channel) => (self.stripes, usize::from(channel) + 1),
        };
        if self.next_counter + 2 * set.queues > Workspace::QUEUE_ENDS {
            let problem =
                format_args!("this rank already has {} links to other hosts", self.open.len());
            return Err(Error::invalid(problem, "talk to fewer peers in one communicator"));
        }
        let credit_bytes = (set.queues * CREDIT_BYTES).next_multiple_of(abi::HEADER_BYTES);
        let direction_bytes = credit_bytes + set.ring_bytes();
        let memory = PinnedMemory::new(&self.device, 2 * direction_bytes)?;
        let on_device =
            self.on_device.as_mut().and_then(|pool| pool.take(peer, 2 * direction_bytes));
        let device_offset = on_device.map_or(0, |start| start.wrapping_sub(memory.as_ptr() as u64));
        let [outgoing, incoming] = [0, 1].map(|direction| {
            let credits = (memory.as_ptr() as usize + direction * direction_bytes) as u64;
            abi::Link {
                ring: credits + credit_bytes as u64,
                credits,
                device_offset,
                counters: (self.next_counter + direction * set.queues) as u32,
                peer: peer as u32,
                slot_bytes: set.slot_bytes as u32,
                depth: set.depth as u16,
                proxied: 1,
            }
        });
        self.memory.push(memory);
        self.next_counter += 2 * set.queues;
        for index in 0..set.queues {
            let channel = (number * self.stripes.queues + index) as u8;
            // SAFETY: the memory is zeroed, outlives the proxy, and is given to no other thread.
            let queues = [outgoing, incoming].map(|link| unsafe { Queue::new(&link, index) });
            // Both ends pick alike. Short messages to different peers get different threads.
            let proxy = (index + self.rank + peer) % self.proxies.len();
            self.first_queues[proxy] = self.first_queues[proxy].min(index);
            self.proxies[proxy].open(peer, channel, queues);
        }
        let ends = Ends { outgoing, incoming, queues: set.queues };
        self.open.insert((peer, purpose), ends);
        Ok(ends)
    }
}
