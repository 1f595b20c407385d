//! The queues to ranks in other P2P domains, which are made on first use.

mod suspension;

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::plan::gpu::{QUEUES, network_slot_bytes};
use ccl_core::transport::LinkCost;
use ccl_core::{Error, Result, Router};

use super::budget::{Budget, depth};
use super::pool::Pool;
use super::proxy::{Doorbells, PendingSends, Proxy, Queue, Threads, UNANNOUNCED_QUEUES};
use crate::driver::{Device, PinnedMemory, Stream};
use crate::kernel::abi::link_flag::{EXACT, ON_DEMAND, POLLED, PROXIED, RINGS, SENDER};
use crate::kernel::abi::{self, DOORBELL_GROUP, QUEUE_ENDS, QueueControl};
use crate::kernel::{BufferLayout, Purpose, Status};

/// The transports of one rank.
pub struct Network {
    /// Each gets a thread. All ranks have equally many, and at least one.
    pub routers: Vec<Router>,
    /// The slowest link of any rank, as all agree on it.
    pub cost: LinkCost,
    /// Whether to offer device memory to transports that have direct links, and to others.
    pub tries_gpudirect: [bool; 2],
    /// How the proxy's threads run.
    pub threads: Threads,
}

impl Network {
    pub(crate) fn transport_names(&self, ranks: usize) -> Vec<Option<Box<str>>> {
        (0..ranks).map(|peer| self.routers[0].transport_name(peer).map(Box::from)).collect()
    }
}

/// How this rank's end of the links to one peer works.
#[derive(Clone, Copy, Default)]
struct Path {
    on_device: bool,
    is_direct: bool,
    /// Whether kernels may poll what the NIC writes.
    is_polled: bool,
}

struct ProxyThread {
    proxy: Proxy,
    queues: usize,
    /// The number of its next queue. A thread takes a group of doorbells at a time.
    next_number: usize,
}

impl ProxyThread {
    fn add(&mut self, queue: Queue, channel: usize) {
        (self.queues, self.next_number) = (self.queues + 1, queue.number() + 1);
        self.proxy.open(queue, channel as u8);
    }
}

pub struct NetworkQueues {
    /// They are dropped, and so have stopped, before the memory is.
    threads: Vec<ProxyThread>,
    /// In pinned memory and on the device, where a peer needs that.
    pools: [Option<Pool>; 2],
    /// The doorbells, and then each queue's control block.
    control: PinnedMemory,
    paths: Vec<Path>,
    open: HashMap<(usize, usize, bool), abi::Link>,
    /// Whether a direct link may still be opening.
    is_opening: bool,
    /// Whether the user knows that the first queue of a direct link borrows its slots.
    has_warned: bool,
    slot_bytes: usize,
    cost: LinkCost,
    next_group: usize,
    rank: usize,
    status: Arc<Status>,
}

impl NetworkQueues {
    /// `peers` are the ranks outside this one's P2P domain, in order.
    pub fn new(
        (device, stream): (&Device, &Stream),
        network: Network,
        status: &Arc<Status>,
        layout: &BufferLayout,
        rank: usize,
        peers: &[usize],
    ) -> Result<Self> {
        let Network { mut routers, cost, tries_gpudirect, threads } = network;
        let slot_bytes = network_slot_bytes(cost.max_message as usize);
        let is_direct = |routers: &[Router], peer: &usize| routers[0].direct(*peer).is_some();
        let budget = |routers: &[Router], peers: &[usize], on_device: bool| {
            let direct = peers.iter().filter(|peer| is_direct(routers, peer)).count();
            Budget::new(slot_bytes, peers.len(), direct, on_device && direct < peers.len())
        };

        let mut paths = vec![Path::default(); layout.params.ranks];
        let mut offered = peers.to_vec();
        offered.retain(|peer| tries_gpudirect[usize::from(!is_direct(&routers, peer))]);
        let mut on_device = None;
        if !offered.is_empty() {
            let budget = budget(&routers, &offered, true);
            let pool = Pool::on_device(device, stream, budget, &mut routers, &offered)?;
            offered.retain(|&it| {
                pool.is_accepted[it] && routers[0].direct(it).is_none_or(|it| it.on_device)
            });
            offered.iter().for_each(|peer| paths[*peer].on_device = true);
            on_device = (!offered.is_empty()).then_some(pool);
        }
        let staged: Vec<_> = peers.iter().copied().filter(|peer| !paths[*peer].on_device).collect();
        let budget = budget(&routers, &staged, false);
        let pinned =
            (!staged.is_empty()).then(|| Pool::pinned(device, budget, &mut routers, &staged));
        for &peer in peers {
            let (direct, path) = (routers[0].direct(peer), &mut paths[peer]);
            path.is_direct = direct.is_some();
            // Reading host memory takes a trip over the bus, so polling it would gain little.
            path.is_polled = path.on_device && direct.is_some_and(|it| it.writes_whole_words);
        }
        log::info!(
            "GPUDirect serves {} of the {} ranks on other hosts",
            offered.len(),
            peers.len()
        );

        let pools = [pinned.transpose()?, on_device];
        let queues = (4 * QUEUES * peers.len()).min(QUEUE_ENDS);
        let control =
            PinnedMemory::new(device, Doorbells::BYTES + queues * size_of::<QueueControl>())?;
        let mut queues = Self {
            threads: Vec::new(),
            pools,
            control,
            paths,
            open: HashMap::new(),
            is_opening: false,
            has_warned: false,
            slot_bytes,
            cost,
            next_group: layout.queue_ends().div_ceil(DOORBELL_GROUP),
            rank,
            status: Arc::clone(status),
        };
        queues.start_threads(routers, &threads).map(|()| queues)
    }

    fn start_threads(&mut self, routers: Vec<Router>, threads: &Threads) -> Result<()> {
        let pending = PendingSends::new(self.paths.len(), self.status.timeout());
        for router in routers {
            // SAFETY: the memory is zeroed, and outlives the proxy.
            let doorbells = unsafe { Doorbells::new(self.control.as_ptr()) };
            let (status, pending) = (Arc::clone(&self.status), Arc::clone(&pending));
            let proxy = Proxy::start(router, status, doorbells, pending, threads.clone())?;
            self.threads.push(ProxyThread { proxy, queues: 0, next_number: 0 });
        }
        Ok(())
    }

    /// Both ends pick alike. Short messages to different peers get different threads.
    fn thread_of(&self, queue: usize, peer: usize) -> usize {
        (queue + self.rank + peer) % self.threads.len()
    }

    /// The slowest link of any rank.
    pub fn cost(&self) -> LinkCost {
        self.cost
    }

    /// The longest payload of a message.
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// Where kernels tell the proxy which queues have news.
    pub fn doorbells(&self) -> u64 {
        self.control.as_ptr() as u64
    }

    /// Wakes the threads that serve launches.
    #[inline]
    pub fn wake(&self) {
        self.threads.iter().filter(|it| it.queues > 0).for_each(|it| it.proxy.wake());
    }

    /// One end of a queue to or from `peer`. With the flag [`ON_DEMAND`], each launch must
    /// [lend](Self::lend) it slots.
    pub fn link(&mut self, peer: usize, purpose: Purpose, sends: bool) -> Result<abi::Link> {
        let (queue, channel) = match purpose {
            Purpose::Schedules(queue) => (queue, queue),
            Purpose::Messages(queue) => (queue, QUEUES + queue),
        };
        if let Some(link) = self.open.get(&(peer, channel, sends)) {
            return Ok(*link);
        }
        let index = self.thread_of(queue, peer);
        let (thread, path) = (&mut self.threads[index], self.paths[peer]);
        if thread.next_number % DOORBELL_GROUP == 0 {
            if (self.next_group + 1) * DOORBELL_GROUP > QUEUE_ENDS {
                let problem =
                    format_args!("this rank already has {} queues to other hosts", self.open.len());
                return Err(Error::invalid(problem, "talk to fewer peers in one communicator"));
            }
            thread.next_number = self.next_group * DOORBELL_GROUP;
            self.next_group += 1;
        }
        let pool = self.pools[usize::from(path.on_device)].as_mut().expect("each peer has a pool");
        // Without a direct link, a transport fills device memory only if it is told the length.
        let may_own = path.is_direct || !path.on_device;
        let start = may_own.then(|| pool.budget.take(purpose)).flatten();
        if start.is_none()
            && queue == 0
            && path.is_direct
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!(
                "this rank talks to more ranks on other hosts than it can keep receives posted \
                 for, from rank {peer} on; with those ranks, small sends wait for their receives \
                 and small calls take a network latency longer; put sends in one group with their \
                 receives"
            );
        }
        let flags = [
            (PROXIED, true),
            (SENDER, sends),
            (POLLED, path.is_polled && start.is_some()),
            (ON_DEMAND, start.is_none()),
            (EXACT, !path.is_direct),
            (RINGS, thread.queues >= UNANNOUNCED_QUEUES),
        ];
        let control = Doorbells::BYTES + self.open.len() * size_of::<QueueControl>();
        let link = abi::Link {
            ring: start.map_or(0, |start| pool.address + start as u64),
            credits: self.control.as_ptr() as u64 + control as u64,
            counters: thread.next_number as u32,
            peer: peer as u32,
            slot_units: (self.slot_bytes / abi::HEADER_BYTES) as u16,
            messages: 1,
            span: 1,
            depth: depth(queue) as u8,
            flags: flags.iter().filter(|it| it.1).map(|it| it.0).sum(),
        };
        log::debug!(
            "queue {channel} {} rank {peer} {}{}",
            if sends { "to" } else { "from" },
            if start.is_some() { "has slots of its own" } else { "borrows shared slots" },
            if link.flags & RINGS != 0 { ", and rings a doorbell" } else { "" },
        );
        // SAFETY: the control block is zeroed and new, and it and the pool outlive the proxy.
        let queue = unsafe { Queue::new(&link, pool.address, path.on_device) };
        thread.add(queue, channel);
        self.is_opening |= path.is_direct;
        self.open.insert((peer, channel, sends), link);
        Ok(link)
    }

    /// Gives `link` `depth` slots for `slot_bytes` of payload, at `offset` in the shared ones.
    pub fn lend(&self, link: &mut abi::Link, offset: usize, depth: usize, slot_bytes: usize) {
        let pool = self.pools[usize::from(self.paths[link.peer as usize].on_device)].as_ref();
        let pool = pool.expect("each peer has a pool");
        let start = pool.budget.shared_start() + offset;
        assert!(start + depth * (abi::HEADER_BYTES + slot_bytes) <= pool.budget.bytes());
        link.ring = pool.address + start as u64;
        (link.depth, link.slot_units) = (depth as u8, (slot_bytes / abi::HEADER_BYTES) as u16);
    }

    /// Waits until transports have made the CUDA calls that their new links take. That needs the
    /// peers' own threads, but no call of their programs'. After a failure or the timeout it
    /// returns, and leaves the report to the kernel.
    #[inline]
    pub fn await_links(&mut self) {
        if !std::mem::take(&mut self.is_opening) {
            return;
        }
        let (start, timeout) = (Instant::now(), self.status.timeout().unwrap_or(Duration::MAX));
        while self.threads.iter().any(|it| it.proxy.is_opening())
            && !self.status.has_ended()
            && start.elapsed() < timeout
        {
            // A thread that sleeps may wake on the core on which the proxy spins, and stay there.
            match start.elapsed() < Duration::from_millis(100) {
                true => thread::yield_now(),
                false => thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}
