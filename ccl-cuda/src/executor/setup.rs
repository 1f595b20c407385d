//! Finds out which ranks share memory, and agrees on what follows from that.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ccl_core::plan::Planner;
use ccl_core::transport::{Identity, LinkClass, LinkCost};
use ccl_core::{Error, ErrorKind, Exchange, Result, Topology};

use crate::driver::{Device, Stream};
use crate::executor::{Executor, Launcher};
use crate::kernel::{BufferLayout, Kernels, LayoutParams, Status, Workspace, abi};

use crate::launch::interpreted::ProgramCache;
use crate::launch::{Links, Order};
use crate::net::{Network, NetworkQueues};
use crate::p2p::{IpcMapper, Listener, Sharing, SymmetricBuffers, SymmetricSetup};

/// The settings that concern GPUs.
#[derive(Clone, Debug)]
pub struct Config {
    /// Raises the blocks in a large launch, as far as the GPU has room.
    pub min_blocks: Option<u32>,
    /// Limits the blocks in a launch.
    pub max_blocks: Option<u32>,
    /// Whether ranks may map each other's device memory.
    pub allows_peer_memory: bool,
    /// Whether ranks may share pinned host memory.
    pub allows_host_memory: bool,
    /// Whether peers map buffers from `cudaMalloc` that were not registered.
    pub shares_cuda_malloc: bool,
    /// How long a kernel waits for a peer.
    pub timeout: Option<Duration>,
}

/// What set-up needs from the job around it. Methods are called on all ranks together.
pub trait Bootstrap {
    /// This rank.
    fn identity(&self) -> &Identity;

    /// The bootstrap all-gather.
    fn exchange(&self) -> impl Exchange;

    /// The slowest link between this rank's GPU and the others, given by their PCI bus ids.
    fn slowest_link(&self, own: &str, others: &[&str]) -> LinkClass;

    /// The transports to other P2P domains. This rank's is named `domain`.
    fn network(&self, domain: [u8; 16], device: &Device) -> Result<Network>;

    /// The planner for ranks whose P2P domains are the hosts of `topology`.
    fn planner(&self, topology: Topology, bus_id: &str, blocks: usize) -> Result<Planner>;
}

/// What a rank tells all others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PeerInfo {
    host: [u8; 16],
    uuid: [u8; 16],
    bus_id: [u8; 16],
    /// Abstract sockets reach only as far as this network namespace.
    namespace: u64,
    /// The process's PID namespace, its id, and the context.
    context: [u64; 3],
    multiprocessors: u32,
    min_blocks: u32,
    max_blocks: u32,
    allows_peer_memory: u16,
    allows_host_memory: u16,
}

impl PeerInfo {
    fn new(device: &Device, config: &Config, identity: &Identity) -> Result<Self> {
        let namespace =
            |kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |it| it.ino());
        let mut bus_id = [0; 16];
        bus_id.iter_mut().zip(device.bus_id().bytes()).for_each(|(to, from)| *to = from);
        Ok(Self {
            host: identity.host,
            uuid: device.uuid()?,
            bus_id,
            namespace: namespace("net"),
            context: [namespace("pid"), std::process::id().into(), device.context() as u64],
            multiprocessors: device.multiprocessors(),
            min_blocks: config.min_blocks.unwrap_or(1),
            max_blocks: config.max_blocks.unwrap_or(u32::MAX),
            allows_peer_memory: config.allows_peer_memory.into(),
            allows_host_memory: config.allows_host_memory.into(),
        })
    }

    fn bus_id(&self) -> &str {
        std::str::from_utf8(&self.bus_id).unwrap_or_default().trim_end_matches('\0')
    }

    /// The blocks that this rank wants, if `ranks_on_gpu` ranks are on its GPU.
    ///
    /// Blocks wait for their peers' blocks, so all must be resident at once, and each may fill a
    /// multiprocessor. By default, room is left for the application and for a second communicator.
    fn blocks(&self, ranks_on_gpu: u32) -> usize {
        const ENOUGH: u32 = 32;
        let room = self.multiprocessors / ranks_on_gpu;
        let usual = if ranks_on_gpu == 1 { (room / 4).min(ENOUGH) } else { room / 2 };
        let blocks = usual.max(self.min_blocks).min(self.max_blocks).min(room);
        (blocks as usize).clamp(1, abi::MAX_BLOCKS)
    }
}

/// All ranks' peer info, and what follows from it.
struct PeerTable {
    peers: Vec<PeerInfo>,
    /// Each rank's P2P domain, named by its lowest rank.
    domains: Vec<usize>,
    local_ranks: usize,

    blocks: usize,
    allows_peer_memory: bool,
    allows_host_memory: bool,
}

impl PeerTable {
    fn gather(own: PeerInfo, exchange: &mut dyn Exchange) -> Result<Self> {
        let decode = |(rank, bytes): (usize, &Vec<u8>)| {
            bytemuck::try_pod_read_unaligned(bytes)
                .map_err(|_| Error::garbled(rank, "a description of its GPU"))
        };
        let peers = exchange.all_gather(bytemuck::bytes_of(&own))?;
        let peers: Vec<PeerInfo> = peers.iter().enumerate().map(decode).collect::<Result<_>>()?;
        let allows_peer_memory = peers.iter().all(|peer| peer.allows_peer_memory != 0);
        let allows_host_memory = peers.iter().all(|peer| peer.allows_host_memory != 0);

        let (mut first_ranks, mut ranks_on_gpu) = (HashMap::new(), HashMap::new());
        let (mut domains, mut sizes) = (Vec::new(), vec![0; peers.len()]);
        for (rank, peer) in peers.iter().enumerate() {
            let first = *first_ranks.entry((peer.host, peer.namespace)).or_insert(rank);
            let domain = if allows_peer_memory || allows_host_memory { first } else { rank };
            domains.push(domain);
            sizes[domain] += 1;
            *ranks_on_gpu.entry(peer.uuid).or_insert(0) += 1;
        }
        let blocks =
            peers.iter().map(|peer| peer.blocks(ranks_on_gpu[&peer.uuid])).min().unwrap_or(1);

        let local_ranks = sizes.into_iter().max().unwrap_or(1);
        Ok(Self { peers, domains, local_ranks, blocks, allows_peer_memory, allows_host_memory })
    }

    /// The slowest link within any P2P domain, if peer memory works.
    fn class(&self, bootstrap: &impl Bootstrap, local_peers: &[usize]) -> Result<LinkClass> {
        let own = &self.peers[bootstrap.identity().rank];
        let others = local_peers.iter().map(|peer| &self.peers[*peer]);
        let others: Vec<_> =
            others.filter(|it| it.uuid != own.uuid).map(PeerInfo::bus_id).collect();
        let class = match others[..] {
            [] => LinkClass::SameCard,
            _ => bootstrap.slowest_link(own.bus_id(), &others),
        };
        let slowest = bootstrap.exchange().all_gather(&[class as u8])?.concat().into_iter().max();
        let fast = [LinkClass::SameCard, LinkClass::NvLink];
        Ok(fast.into_iter().find(|it| Some(*it as u8) == slowest).unwrap_or(LinkClass::Pcie))
    }

    /// Symmetric buffers on the GPUs if that works in every P2P domain, and else on the hosts.
    fn share(
        &self,
        mut setup: SymmetricSetup<'_>,
        class: LinkClass,
    ) -> Result<(SymmetricBuffers, BufferLayout)> {
        let (ranks, local_ranks, blocks) = (self.peers.len(), self.local_ranks, self.blocks);
        if self.allows_peer_memory || local_ranks == 1 {
            let layout = BufferLayout::new(LayoutParams { ranks, local_ranks, blocks, class });
            match setup.share(&layout, false)? {
                Ok(symmetric) => return Ok((symmetric, layout)),
                Err(error) if !self.allows_host_memory && local_ranks > 1 => {
                    let remedy = "let GPUs without peer access share host memory: see \
                                  NCCL_SHM_DISABLE and CCL_TRANSPORT";
                    return Err(Error::new(ErrorKind::Unavailable, error.problem(), remedy));
                }
                Err(error) => {
                    log::info!("no peer access, so using host memory: {}", error.problem())
                }
            }
        }
        let layout = BufferLayout::new(LayoutParams {
            ranks,
            local_ranks,
            blocks,
            class: LinkClass::HostMemory,
        });
        Ok((setup.share(&layout, true)??, layout))
    }

    fn host(&self, rank: usize) -> [u8; 16] {
        (self.domains[rank] as u128).to_le_bytes()
    }

    fn topology(&self, within: LinkCost, across: LinkCost) -> Topology {
        let hosts: Vec<_> = (0..self.peers.len()).map(|rank| self.host(rank)).collect();
        Topology::new(&hosts, within, across)
    }
}

impl Executor {
    /// Sets up one rank on `device`. All ranks call this together.
    pub fn connect(device: &Device, config: &Config, bootstrap: &impl Bootstrap) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (identity, exchange) = (bootstrap.identity(), &mut bootstrap.exchange());
        let (rank, ranks) = (identity.rank, identity.size);
        let (kernels, stream) = (Kernels::of(device)?, Stream::new(device)?);
        let status = Arc::new(Status::new(device, ranks, config.timeout)?);

        let listener = Listener::new(identity)?;
        let table = PeerTable::gather(PeerInfo::new(device, config, identity)?, exchange)?;
        let (mut domain, own) = (Vec::from_iter(0..ranks), &table.peers[rank]);
        domain.retain(|peer| table.domains[*peer] == table.domains[rank]);
        let local_rank = domain.partition_point(|peer| *peer < rank);
        let local_peers = [&domain[..local_rank], &domain[local_rank + 1..]].concat();
        let sockets = listener.connect(identity, &local_peers, exchange)?;

        let class = table.class(bootstrap, &local_peers)?;
        let setup = SymmetricSetup {
            device,
            kernels: &kernels,
            stream: &stream,
            local_rank,
            sockets: &sockets,
            exchange,
        };
        let (symmetric, layout) = table.share(setup, class)?;
        let network = (domain.len() < ranks).then(|| bootstrap.network(table.host(rank), device));
        let names = network.iter().flatten().map(|it| it.transport_names(ranks)).next();
        let open = |network| {
            let peers: Vec<_> = (0..ranks).filter(|it| domain.binary_search(it).is_err()).collect();
            NetworkQueues::new((device, &stream), network, &status, &layout, rank, &peers)
        };
        let network = network.transpose()?.map(open).transpose()?;
        let within = LinkCost::typical(layout.params.class);
        let topology = table.topology(within, network.as_ref().map_or(within, NetworkQueues::cost));
        let links = Links { symmetric, layout, domain, local_rank, network };
        let planner = bootstrap.planner(topology, own.bus_id(), table.blocks)?;
        let (state, peer_addresses) = links.initial_state(&status);
        let workspace = Workspace::new(device, &stream, state, &peer_addresses)?;

        let start_mapper = || {
            let shares_context = |peer: &usize| table.peers[*peer].context == own.context;
            let shares_context = local_peers.iter().map(shares_context).collect();
            let sharing =
                Sharing::new(device, shares_context, config.shares_cuda_malloc, status.clone())?;
            IpcMapper::start(sharing, local_peers.iter().copied().zip(sockets))
        };
        let mapper = (!local_peers.is_empty()).then(start_mapper).transpose()?;
        // No rank launches while another in its process still allocates, which could wait for that.
        bootstrap.exchange().all_gather(&[])?;

        let order = Order::new(device, status.clone(), workspace.blocks_ended());
        Ok(Self {
            rank,
            ranks,

            planner,
            class: layout.params.class,
            transport_names: names.unwrap_or_default(),
            mapper,
            launcher: Mutex::new(Launcher { links, programs: ProgramCache::new(rank), order }),
            workspace,
            status,
            kernels,
            stream,
            device: device.clone(),
        })
    }
}
