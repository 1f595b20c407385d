//! GPUs that run one plan in the interpreter, at the planner's costs. Times are in nanoseconds.

use ccl::planning::{Plan, Protocol, Topology};
use ccl::transports::{LinkClass, LinkCost};
use ccl_core::plan::gpu::{HEADER_BYTES, StageCosts};
use ccl_core::transport::MIN_LINK_DEPTH;

use super::hardware::{Hardware, Message, Work};
use super::network::Network;

pub struct Gpus {
    plan: Plan,
    costs: StageCosts,
    network: Network,
    local_hop: f64,
    network_hop: f64,
    /// The proxy's time for each message that it sends.
    posting: f64,
    /// For how long each team has moved data.
    busy: Vec<f64>,
}

impl Gpus {
    pub fn new(topology: &Topology, plan: Plan, teams: usize) -> Self {
        let (costs, across) = (StageCosts::of(plan.protocol), topology.across());
        // The cost of a local hop is that within one GPU.
        let same_card = LinkCost::typical(LinkClass::SameCard).latency_ns;
        let farther = topology.within().latency_ns.saturating_sub(same_card);
        Self {
            plan,
            costs,
            network: Network::for_gpus(topology),
            local_hop: f64::from(costs.local_hop_ns) + f64::from(farther),
            network_hop: f64::from(costs.network_hop_ns) + f64::from(across.latency_ns),
            posting: across.overhead_ns.into(),
            busy: vec![0.0; teams],
        }
    }

    /// What `message` puts on its link, if it goes through so many `queues`.
    fn bytes_on_link(&self, message: Message, queues: u8) -> f64 {
        let payload = match self.plan.protocol {
            // LL sends whole chunks, however little is in them.
            Protocol::Ll => f64::from(message.span) * self.plan.chunk_bytes as f64,
            _ => message.bytes,
        };
        f64::from(self.costs.expansion) * payload + f64::from(queues) * HEADER_BYTES as f64
    }
}

impl Hardware for Gpus {
    const HAS_LONG_STAGES: bool = true;

    /// A link between hosts has slots at both ends.
    fn depth(&self, from: usize, to: usize) -> usize {
        if self.network.is_local(from, to) { MIN_LINK_DEPTH } else { 2 * MIN_LINK_DEPTH }
    }

    /// A team has an equal share of every block, and itself stores what it sends to local peers.
    fn work(&mut self, work: Work, messages: impl Iterator<Item = Message>, now: f64) -> f64 {
        let bytes_per_us = f64::from(self.plan.blocks) * f64::from(self.costs.block_bytes_per_us);
        let moving = work.moved * f64::from(work.teams) * 1e3 / bytes_per_us;
        self.busy[work.team] += moving;
        let mut done = now + moving;
        for message in messages {
            if message.from == work.rank && self.network.is_local(message.from, message.to) {
                // Each block has a queue of its own.
                let bytes = self.bytes_on_link(message, self.plan.blocks);
                done = done.max(self.network.stream(Message { bytes, ..message }, now));
            }
        }
        done
    }

    fn transfer(&mut self, message: Message, now: f64) -> f64 {
        if self.network.is_local(message.from, message.to) {
            return now + self.local_hop;
        }
        let posted = self.network.use_core(message.from, self.posting, now);
        let bytes = self.bytes_on_link(message, 1);
        self.network.stream(Message { bytes, ..message }, posted) + self.network_hop
    }

    fn busiest(&self) -> f64 {
        self.busy.iter().copied().fold(self.network.busiest(), f64::max)
    }
}
