//! Closes all links so that the pool in device memory can be freed, and opens them again.
//!
//! A NIC holds on to memory that it has registered, and to the receives that are posted in it. The
//! queues keep their addresses and positions, which graphs and kernels know.

use ccl_core::{Error, Exchange, Result};

use super::{Network, NetworkQueues, QUEUES, Queue, SENDER};
use crate::driver::Stream;
use crate::kernel::abi::DOORBELL_GROUP;

impl NetworkQueues {
    pub fn device_bytes(&self) -> usize {
        self.pools[1].as_ref().map_or(0, |pool| pool.device_bytes())
    }

    /// All queues have numbers below this.
    pub fn queue_numbers(&self) -> usize {
        self.next_group * DOORBELL_GROUP
    }

    /// Says whether it has closed the links. It does so if some rank gains by it, and if every
    /// message has been received. `positions` are by queue number. All ranks call this together.
    pub fn close(&mut self, positions: &[u32], exchange: &mut dyn Exchange) -> Result<bool> {
        let unreceived = self.open.values().fold(0_u32, |sum, link| {
            let position = positions[link.counters as usize];
            if link.flags & SENDER != 0 {
                sum.wrapping_add(position)
            } else {
                sum.wrapping_sub(position)
            }
        });
        let own = [unreceived, (self.device_bytes() > 0).into()];
        let (mut unreceived, mut has_pool) = (0_u32, false);
        for (rank, bytes) in exchange.all_gather(bytemuck::bytes_of(&own))?.iter().enumerate() {
            let theirs: [u32; 2] = bytemuck::try_pod_read_unaligned(bytes)
                .map_err(|_| Error::garbled(rank, "a count of its messages"))?;
            (unreceived, has_pool) =
                (unreceived.wrapping_add(theirs[0]), has_pool || theirs[1] != 0);
        }
        if has_pool && unreceived != 0 && self.rank == 0 {
            log::warn!(
                "the suspension keeps the network's buffers on the GPU, since {unreceived} messages \
                 between hosts have not been received; receive them first"
            );
        }
        if !has_pool || unreceived != 0 {
            return Ok(false);
        }
        // A proxy that still runs would take a closed link for a lost peer.
        self.threads.iter().for_each(|thread| thread.proxy.await_sends());
        exchange.all_gather(&[])?;
        let routers: Vec<_> = self.threads.drain(..).map(|thread| thread.proxy.stop()).collect();
        exchange.all_gather(&[])?;
        drop(routers);
        self.pools.iter_mut().flatten().for_each(|pool| pool.deregister());
        self.release();
        Ok(true)
    }

    pub fn release(&mut self) {
        self.pools.iter_mut().flatten().for_each(|pool| pool.release());
    }

    pub fn allocate(&mut self, stream: &Stream) -> Result<()> {
        self.pools.iter_mut().flatten().try_for_each(|pool| pool.allocate(stream))
    }

    /// Undoes [`close`](Self::close), after [`allocate`](Self::allocate).
    pub fn reopen(&mut self, network: Network, positions: &[u32]) -> Result<()> {
        let Network { mut routers, threads, .. } = network;
        self.pools.iter_mut().flatten().try_for_each(|pool| pool.register_again(&mut routers))?;
        self.start_threads(routers, &threads)?;
        let mut open: Vec<_> = self.open.iter().map(|(key, link)| (key.1, *link)).collect();
        open.sort_by_key(|(_, link)| link.counters);
        for (channel, link) in open {
            let peer = link.peer as usize;
            let (index, path) = (self.thread_of(channel % QUEUES, peer), self.paths[peer]);
            let pool =
                self.pools[usize::from(path.on_device)].as_ref().expect("each peer has a pool");
            let position = positions[link.counters as usize];
            // SAFETY: no kernel runs, and the control block and the pool outlive the proxy.
            let queue = unsafe { Queue::resumed(&link, pool.address, path.on_device, position) };
            self.threads[index].add(queue, channel);
            self.is_opening |= path.is_direct;
        }
        self.await_links();
        Ok(())
    }
}
