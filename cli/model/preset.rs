//! Kinds of clusters, with the links that set-up would find on them.

use ccl::transports::{LinkClass, LinkCost};
use clap::ValueEnum;

/// The proxy threads of a GPU that uses TCP and has cores to spare, each with a stripe.
const TCP_THREADS: u8 = 4;
/// The most NICs that one pair of ranks uses through an NCCL network plugin.
const PLUGIN_STRIPES: usize = 4;
/// The proxy's time for a message on a direct link.
const DIRECT_OVERHEAD_NS: u32 = 1_000;
/// Direct links carry more than a slot at a time, so the exact limit changes no plan.
const DIRECT_MESSAGE: u32 = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Preset {
    /// Two-socket servers with GPUs on PCIe switches, joined by 25 Gb/s Ethernet
    Pcie,
    /// NVSwitch nodes, joined by one 100 Gb/s Ethernet NIC each
    Nvlink,
    /// NVSwitch nodes, with a 400 Gb/s InfiniBand NIC for each GPU
    Infiniband,
    /// Ranks on one GPU, joined by a stand-in network with a 400 Gb/s port for each rank
    Wire,
    /// Host buffers: shared memory within hosts, and TCP between them
    Cpu,
}

impl Preset {
    /// The links within hosts and between them, if hosts have so many ranks each. Bandwidths are
    /// what programs commonly get.
    pub fn links(self, sizes: &[usize]) -> [LinkCost; 2] {
        use LinkClass::*;
        let ranks: usize = sizes.iter().sum();
        let tcp = |latency_ns, bytes_per_us| {
            let message = if ranks <= 4 { 1 << 20 } else { 512 << 10 };
            network(latency_ns, 2_000, bytes_per_us, message, TCP_THREADS)
        };
        let direct = |latency_ns, per_port: u32, ports: u8| {
            let bytes_per_us = per_port * u32::from(ports);
            network(latency_ns, DIRECT_OVERHEAD_NS, bytes_per_us, DIRECT_MESSAGE, ports)
        };
        let (class, across) = match self {
            Self::Pcie => (Pcie, tcp(25_000, 2_900)),
            Self::Nvlink => (NvLink, tcp(20_000, 11_000)),
            Self::Infiniband => (NvLink, direct(5_000, 48_000, 1)),
            // All of a host's ports are equally near, so they count as stripes of one NIC.
            Self::Wire => {
                (SameCard, direct(3_000, 50_000, fewest(sizes).min(PLUGIN_STRIPES) as u8))
            }
            Self::Cpu => return [HostMemory, Network].map(host_link),
        };
        // A GPU without local peers finds no link that is slower than its own memory.
        [LinkCost::typical(if ranks == sizes.len() { SameCard } else { class }), across]
    }

    /// The NICs in each host.
    pub fn nics(self, sizes: &[usize]) -> usize {
        if self == Self::Infiniband { fewest(sizes) } else { 1 }
    }
}

fn fewest(sizes: &[usize]) -> usize {
    sizes.iter().copied().min().unwrap_or(1)
}

fn network(latency: u32, overhead: u32, bytes_per_us: u32, message: u32, stripes: u8) -> LinkCost {
    let mut cost = LinkCost::typical(LinkClass::Network);
    (cost.latency_ns, cost.overhead_ns, cost.bytes_per_us) = (latency, overhead, bytes_per_us);
    (cost.max_message, cost.best_message, cost.stripes) = (message, message, stripes);
    cost
}

fn host_link(class: LinkClass) -> LinkCost {
    let mut cost = LinkCost::typical(class);
    cost.max_message = 256 << 10;
    cost.best_message = if class == LinkClass::Network { cost.max_message } else { 128 << 10 };
    cost
}
