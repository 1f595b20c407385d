//! Modelled hosts: cores and ports that do one thing at a time. Times are in nanoseconds.

use ccl::planning::Topology;
use ccl::transports::{LinkClass, LinkCost};
use ccl_core::plan::{FOLD_SPEEDUP, SWITCH_NS};

use super::cluster::socket;
use super::hardware::{Hardware, Message, Work};

#[derive(Clone, Copy, Default)]
struct Resource {
    free: f64,
    busy: f64,
}

impl Resource {
    /// Returns when the use ends.
    fn take(&mut self, now: f64, duration: f64) -> f64 {
        self.free = now.max(self.free) + duration;
        self.busy += duration;
        self.free
    }
}

#[derive(Clone, Copy)]
struct Link {
    wait: f64,
    overhead: f64,
    per_byte: f64,
}

impl Link {
    fn new(cost: LinkCost) -> Self {
        let overhead = f64::from(cost.overhead_ns);
        let wait = (f64::from(cost.latency_ns) - 2.0 * overhead).max(0.0);
        Self { wait, overhead, per_byte: 1e3 / f64::from(cost.bytes_per_us) }
    }
}

/// The hardware that a rank uses. The indices count over the whole cluster.
#[derive(Clone, Copy)]
struct Placement {
    host: u32,
    local_rank: u32,
    core: u32,
    port: u32,
    nic: u32,
    socket: u32,
}

/// The two directions of a port.
type Duplex = [Resource; 2];

pub struct Network {
    within: Link,
    across: Link,
    placements: Vec<Placement>,
    /// Each core, and the rank that it ran last.
    cores: Vec<(Resource, Option<u32>)>,
    /// Within a host, a core or its GPU moves the bytes.
    ports: Vec<Duplex>,
    /// Each NIC has so many ports, which divide its bandwidth.
    nic_ports: usize,
    nics: Vec<Duplex>,
    /// The inter-socket link out of each CPU socket of a PCIe server.
    sockets: Vec<Resource>,
}

impl Network {
    /// For calls on host buffers, whose stripes are replayed as one.
    pub fn new(topology: &Topology) -> Self {
        Self::with_ports(topology, topology.ranks().div_ceil(topology.ranks_per_core()), 1)
    }

    /// Each GPU has a port of its own, and one stripe gets only its share of a NIC.
    pub fn for_gpus(topology: &Topology) -> Self {
        Self::with_ports(topology, topology.ranks(), topology.across().stripes.max(1).into())
    }

    fn with_ports(topology: &Topology, ports: usize, nic_ports: usize) -> Self {
        let (ranks, hosts) = (topology.ranks(), topology.hosts());
        let mut sizes = vec![0; hosts];
        (0..ranks).for_each(|rank| sizes[topology.host_of(rank)] += 1);
        let nics = topology.nics_per_host().min(sizes.iter().copied().max().unwrap_or(1));
        let cores = ranks.div_ceil(topology.ranks_per_core());
        let is_pcie = topology.within().class == LinkClass::Pcie;
        let first_nic = |next: &mut usize, &size: &usize| {
            *next += size.min(nics);
            Some(*next - size.min(nics))
        };
        let first_nics: Vec<_> = sizes.iter().scan(0, first_nic).collect();
        let mut taken = vec![0; hosts];
        let placement = |rank| {
            let host = topology.host_of(rank);
            let (local_rank, size) = (taken[host], sizes[host]);
            taken[host] += 1;
            Placement {
                host: host as u32,
                local_rank: local_rank as u32,
                core: (rank % cores) as u32,
                port: (rank % ports) as u32,
                nic: (first_nics[host] + local_rank * size.min(nics) / size) as u32,
                socket: (2 * host + if is_pcie { socket(local_rank, size) } else { 0 }) as u32,
            }
        };
        Self {
            within: Link::new(topology.within()),
            across: Link::new(topology.across()),
            placements: (0..ranks).map(placement).collect(),
            cores: vec![Default::default(); cores],
            ports: vec![Duplex::default(); ports],
            nic_ports,
            nics: vec![Duplex::default(); ranks * nic_ports],
            sockets: vec![Resource::default(); 2 * hosts],
        }
    }

    pub fn is_local(&self, a: usize, b: usize) -> bool {
        self.placements[a].host == self.placements[b].host
    }

    /// Returns when `rank` has had its core for `duration`.
    pub fn use_core(&mut self, rank: usize, mut duration: f64, now: f64) -> f64 {
        let (core, last) = &mut self.cores[self.placements[rank].core as usize];
        if last.replace(rank as u32).is_some_and(|last| last as usize != rank) {
            duration += f64::from(SWITCH_NS);
        }
        core.take(now, duration)
    }

    /// A message streams through all its ports at once. Returns when the last is done.
    pub fn stream(&mut self, message: Message, now: f64) -> f64 {
        let (from, to) = (self.placements[message.from], self.placements[message.to]);
        let count = self.nic_ports;
        let nic_port = |it: Placement| {
            it.nic as usize * count + (it.local_rank as usize + message.queue) % count
        };
        let (per_byte, ports, out, into) = match from.host == to.host {
            true => (self.within.per_byte, &mut self.ports, from.port as usize, to.port as usize),
            false => {
                (self.across.per_byte * count as f64, &mut self.nics, nic_port(from), nic_port(to))
            }
        };
        let duration = message.bytes * per_byte;
        let mut end = ports[out][0].take(now, duration);
        end = end.max(ports[into][1].take(now, duration));
        if from.host == to.host && from.socket != to.socket {
            end = end.max(self.sockets[from.socket as usize].take(now, duration));
        }
        end
    }

    fn link(&self, message: Message) -> Link {
        if self.is_local(message.from, message.to) { self.within } else { self.across }
    }
}

impl Hardware for Network {
    fn work(&mut self, work: Work, messages: impl Iterator<Item = Message>, now: f64) -> f64 {
        let mut duration = messages.map(|message| self.link(message).overhead).sum::<f64>();
        duration += work.reduced * self.within.per_byte / f64::from(FOLD_SPEEDUP);
        self.use_core(work.rank, duration, now)
    }

    fn transfer(&mut self, message: Message, now: f64) -> f64 {
        self.stream(message, now) + self.link(message).wait
    }

    fn busiest(&self) -> f64 {
        let ports = self.ports.iter().chain(&self.nics).flatten().chain(&self.sockets);
        ports.chain(self.cores.iter().map(|(core, _)| core)).map(|it| it.busy).fold(0.0, f64::max)
    }
}
