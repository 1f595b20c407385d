//! The modelled hardware: cores and ports that do one thing at a time. Times are in nanoseconds.

use ccl::planning::Topology;
use ccl::transports::{LinkClass, LinkCost};
use ccl_core::plan::{FOLD_SPEEDUP, SWITCH_NS};

use super::cluster::socket;

/// What a replay needs from the hardware. Calls come in order of time.
pub trait Hardware {
    /// `rank` handles a message from or to each of `peers`, and reduces `reduced` bytes, as soon
    /// after `now` as it can. Returns when it has done so.
    fn work(
        &mut self,
        rank: usize,
        peers: impl Iterator<Item = usize>,
        reduced: f64,
        now: f64,
    ) -> f64;

    /// Returns when a message that leaves `now` has arrived.
    fn transfer(&mut self, from: usize, to: usize, bytes: f64, now: f64) -> f64;
}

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
    core: u32,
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
    nics: Vec<Duplex>,
    /// The inter-socket link out of each CPU socket of a PCIe server.
    sockets: Vec<Resource>,
}

impl Network {
    pub fn new(topology: &Topology) -> Self {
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
                core: (rank % cores) as u32,
                nic: (first_nics[host] + local_rank * size.min(nics) / size) as u32,
                socket: (2 * host + if is_pcie { socket(local_rank, size) } else { 0 }) as u32,
            }
        };
        Self {
            within: Link::new(topology.within()),
            across: Link::new(topology.across()),
            placements: (0..ranks).map(placement).collect(),
            cores: vec![Default::default(); cores],
            ports: vec![Duplex::default(); cores],
            nics: vec![Duplex::default(); ranks],
            sockets: vec![Resource::default(); 2 * hosts],
        }
    }

    /// For how long the busiest core or port has been in use.
    pub fn busiest(&self) -> f64 {
        let ports = self.ports.iter().chain(&self.nics).flatten().chain(&self.sockets);
        ports.chain(self.cores.iter().map(|(core, _)| core)).map(|it| it.busy).fold(0.0, f64::max)
    }
}

impl Hardware for Network {
    fn work(
        &mut self,
        rank: usize,
        peers: impl Iterator<Item = usize>,
        reduced: f64,
        now: f64,
    ) -> f64 {
        let placement = self.placements[rank];
        let link = |peer: usize| {
            if self.placements[peer].host == placement.host { self.within } else { self.across }
        };
        let mut duration = peers.map(|peer| link(peer).overhead).sum::<f64>();
        duration += reduced * self.within.per_byte / f64::from(FOLD_SPEEDUP);
        let (core, last) = &mut self.cores[placement.core as usize];
        if last.replace(rank as u32).is_some_and(|last| last as usize != rank) {
            duration += f64::from(SWITCH_NS);
        }
        core.take(now, duration)
    }

    /// A message streams through all its ports at once, and has arrived when the last is done.
    fn transfer(&mut self, from: usize, to: usize, bytes: f64, now: f64) -> f64 {
        let (from, to) = (self.placements[from], self.placements[to]);
        let (link, ports, out, into) = match from.host == to.host {
            true => (self.within, &mut self.ports, from.core, to.core),
            false => (self.across, &mut self.nics, from.nic, to.nic),
        };
        let duration = bytes * link.per_byte;
        let mut end = ports[out as usize][0].take(now, duration);
        end = end.max(ports[into as usize][1].take(now, duration));
        if from.host == to.host && from.socket != to.socket {
            end = end.max(self.sockets[from.socket as usize].take(now, duration));
        }
        end + link.wait
    }
}
