//! The queues to ranks on other islands. They lie in pinned memory, and are made on first use.

use std::collections::HashMap;
use std::sync::Arc;

use ccl_core::transport::{LinkClass, LinkCost, MIN_MESSAGE_LIMIT};
use ccl_core::{Error, Result, Router};

use crate::abi::{self, CREDIT_BYTES};
use crate::geometry::{Geometry, Row};
use crate::gpudirect::Pool;
use crate::links::{Ends, Purpose};
use crate::memory::Pinned;
use crate::proxy::{Proxy, Queue};
use crate::workspace::Workspace;
use crate::{Device, Status};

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

pub struct Remote {
    /// They are dropped, and so have stopped, before the memory is.
    proxies: Vec<Proxy>,
    memory: Vec<Pinned>,
    on_card: Option<Pool>,
    /// For each proxy, the lowest number of a queue that it serves.
    first_queues: Vec<usize>,
    open: HashMap<(usize, Purpose), Ends>,
    messages: Row,
    stripes: Row,
    cost: LinkCost,
    next_counter: usize,
    rank: usize,
    device: Device,
}

impl Remote {
    /// `strangers` is the most ranks that any one has outside its island.
    pub fn new(
        device: &Device,
        network: Network,
        status: &Arc<Status>,
        geometry: &Geometry,
        rank: usize,
        strangers: usize,
    ) -> Result<Self> {
        let peers = network.transport_names(geometry.demand.ranks);
        let Network { mut routers, cost, tries_gpudirect } = network;
        let on_card =
            tries_gpudirect.then(|| Pool::offer(device, &mut routers, &peers, BUDGET_BYTES));
        let largest =
            (cost.best_message.min(cost.max_message) as usize).clamp(MIN_MESSAGE_LIMIT, 256 << 10);
        // A peer takes a link for messages and two for schedules, in two directions. Only sends and
        // all-to-all reach every peer of a large job, so the schedules' links shrink no further.
        let row = |peers: usize, queues| {
            Row::fitting(BUDGET_BYTES, 2 * (3 * peers + 2), queues, DEPTH, largest)
        };
        let messages = row(strangers, geometry.stripes.queues);
        let start = |router| Proxy::start(router, Arc::clone(status));
        Ok(Self {
            on_card: on_card.transpose()?.flatten(),
            first_queues: vec![usize::MAX; routers.len()],
            proxies: routers.into_iter().map(start).collect::<Result<_>>()?,
            memory: Vec::new(),
            open: HashMap::new(),
            messages: Row { queues: 1 << messages.queues.ilog2(), ..messages },
            stripes: row(strangers.min(7), geometry.stripes.queues),
            cost,
            next_counter: 2 * geometry.demand.seats * geometry.queues_per_peer(),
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
        let (row, number) = match purpose {
            Purpose::Messages => (self.messages, 0),
            Purpose::Channel(channel) => (self.stripes, usize::from(channel) + 1),
        };
        if self.next_counter + 2 * row.queues > Workspace::QUEUE_ENDS {
            let problem =
                format_args!("this rank already has {} links to other hosts", self.open.len());
            return Err(Error::invalid(problem, "talk to fewer peers in one communicator"));
        }
        let credit_bytes = (row.queues * CREDIT_BYTES).next_multiple_of(abi::HEADER_BYTES);
        let way_bytes = credit_bytes + row.ring_bytes();
        let memory = Pinned::new(&self.device, 2 * way_bytes)?;
        let on_card = self.on_card.as_mut().and_then(|pool| pool.take(peer, 2 * way_bytes));
        let twin = on_card.map_or(0, |start| start.wrapping_sub(memory.as_ptr() as u64));
        let [outgoing, incoming] = [0, 1].map(|way| {
            let credits = (memory.as_ptr() as usize + way * way_bytes) as u64;
            abi::Link {
                ring: credits + credit_bytes as u64,
                credits,
                twin,
                counters: (self.next_counter + way * row.queues) as u32,
                peer: peer as u32,
                slot_bytes: row.slot_bytes as u32,
                depth: row.depth as u16,
                proxied: 1,
            }
        });
        self.memory.push(memory);
        self.next_counter += 2 * row.queues;
        for index in 0..row.queues {
            let channel = (number * self.stripes.queues + index) as u8;
            // SAFETY: the memory is zeroed, outlives the proxy, and is given to no other thread.
            let queues = [outgoing, incoming].map(|link| unsafe { Queue::new(&link, index) });
            // Both ends pick alike. Short messages to different peers get different threads.
            let proxy = (index + self.rank + peer) % self.proxies.len();
            self.first_queues[proxy] = self.first_queues[proxy].min(index);
            self.proxies[proxy].open(peer, channel, queues);
        }
        let ends = Ends { outgoing, incoming, queues: row.queues };
        self.open.insert((peer, purpose), ends);
        Ok(ends)
    }
}
