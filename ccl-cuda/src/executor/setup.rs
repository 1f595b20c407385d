//! Sets one rank up: its paths to its peers, its memory and its threads.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use ccl_core::transport::{LinkClass, LinkCost};
use ccl_core::{Exchange, Result, Topology};

use crate::driver::{Device, HostMemory, Stream, VisibleGpu};
use crate::executor::peers::{PeerInfo, PeerTable, flag};
use crate::executor::{
    Bootstrap, Config, Executor, Inquiry, Launcher, Phase, Wiring, fallback, neighbours, readout,
};
use crate::kernel::{Kernels, Residency, Share, Status, Workspace};
use crate::launch::interpreted::ProgramCache;
use crate::launch::{Links, Order, Tallies};
use crate::net::NetworkQueues;
use crate::p2p::{Hardware, IpcMapper, Listener, Paths, Sharing, SymmetricSetup};
use crate::window::Windows;

impl Executor {
    /// Sets up one rank on `device`. All ranks call this together.
    pub fn connect(device: &Device, config: &Config, bootstrap: &impl Bootstrap) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (identity, exchange) = (bootstrap.identity(), &mut bootstrap.exchange());
        let (rank, ranks) = (identity.rank, identity.size);
        let (kernels, stream) = (Kernels::of(device, config.sync_domain)?, Stream::new(device)?);
        let status = Arc::new(Status::new(device, ranks, config.timeout)?);

        let listener = Listener::new(identity)?;
        let table = PeerTable::gather(PeerInfo::new(device, config, identity)?, exchange)?;
        let blocks = table.blocks()?;
        let is_on_host = |peer: &usize| *peer != rank && table.hosts[*peer] == table.hosts[rank];
        let on_host: Vec<_> = (0..ranks).filter(is_on_host).collect();
        let sockets = listener.connect(identity, &on_host, exchange)?;
        let mut sockets: Vec<_> = on_host.iter().copied().zip(sockets).collect();

        let visible = visible_gpus(device, &table, &on_host);
        let wiring = bootstrap.wiring(&Inquiry {
            device,
            hosts: &table.hosts,
            needs_nvlinks: table.all_have(flag::ALLOWS_PEER_MEMORY) && table.has_gpus_on_one_host(),
            needs_clique: table.may_use_fabric() && table.peers[rank].has(flag::HAS_FABRIC_HANDLES),
            visible: &|| visible.iter().map(|(peer, gpu)| (*peer, gpu.has_nvlink())).collect(),
        })?;
        let allows_peer_memory = table.all_have(flag::ALLOWS_PEER_MEMORY);
        let peer_link = |a: usize, b: usize| match table.peers[a].uuid == table.peers[b].uuid {
            _ if !allows_peer_memory => None,
            true => Some(LinkClass::SameCard),
            false => wiring.peer_link(a, b),
        };
        let mut paths = Paths::new(Hardware {
            hosts: &table.hosts,
            cliques: (0..ranks).map(|peer| wiring.clique(peer)).collect(),
            peer_link: &peer_link,
            allows_host_memory: table.all_have(flag::ALLOWS_HOST_MEMORY),
        });
        let inaccessible = visible.iter().filter(|(_, gpu)| !gpu.is_accessible());
        let setup = SymmetricSetup {
            device,
            kernels: &kernels,
            stream: &stream,
            rank,
            sockets: &sockets,
            inaccessible: &inaccessible.map(|(peer, _)| *peer).collect::<Vec<_>>(),
            exchange,
        };
        let (symmetric, layout) = fallback::share(setup, &mut paths, &table, blocks, bootstrap)?;

        let neighbours = neighbours::find(rank, &paths, &table);
        let flags = neighbours::copy_flags(device, (&neighbours, &table), &sockets, exchange)?;
        flags.into_iter().for_each(|flags| status.set_copy_flags(flags));

        let domain = paths.domain(rank).to_vec();
        let local_rank = domain.partition_point(|peer| *peer < rank);
        let local_peers = [&domain[..local_rank], &domain[local_rank + 1..]].concat();
        let name = |rank| domain_name(paths.domain(rank)[0]);
        let network = (domain.len() < ranks).then(|| bootstrap.network(name(rank), device));
        let names = network.iter().flatten().map(|it| it.transport_names(ranks)).next();
        let open = |network| {
            let peers: Vec<_> = (0..ranks).filter(|it| domain.binary_search(it).is_err()).collect();
            NetworkQueues::new((device, &stream), network, &status, &layout, rank, &peers)
        };
        let network = network.transpose()?.map(open).transpose()?;
        let within = LinkCost::typical(layout.params.class);
        let across = network.as_ref().map_or(within, NetworkQueues::cost);
        let topology = Topology::new(&(0..ranks).map(name).collect::<Vec<_>>(), within, across);
        let links = Links { symmetric, layout, domain, local_rank, network };
        let planner = bootstrap.planner(topology, &wiring, &|a, b| paths.link(a, b), blocks);
        let (state, peer_addresses) = links.initial_state(&status);
        let workspace = Workspace::new(device, &stream, state, ranks, &peer_addresses)?;
        let readout_buffer = Mutex::new(HostMemory::zeroed(device, readout::BUFFER_BYTES)?);

        let start_mapper = || {
            let shares_context =
                |peer: &usize| table.peers[*peer].shares_context(&table.peers[rank]);
            let shares_context = local_peers.iter().map(shares_context).collect();
            let sharing =
                Sharing::new(device, shares_context, config.shares_cuda_malloc, status.clone())?;
            let with_socket = |&peer: &usize| {
                (peer, sockets.extract_if(.., |it| it.0 == peer).next().map(|it| it.1))
            };
            IpcMapper::start(sharing, local_peers.iter().map(with_socket))
        };
        let mapper = (!local_peers.is_empty()).then(start_mapper).transpose()?;
        let peers = (mapper.as_ref().map(|it| it.sharing.clone()), status.clone(), &kernels);
        let windows = Windows::new(device, (rank, ranks), neighbours, peers, config.setup_timeout)?;

        let is_ordered = config.orders_communicators && can_order(&table, bootstrap);
        let order = Order::new(device, status.clone(), workspace.blocks_ended(), is_ordered)?;
        let share = Share { in_context: table.in_context(rank), on_gpu: table.on_gpu(rank).len() };
        let residency = Residency::enter(device, &status, blocks, share, is_ordered);
        // No rank launches while another in its process still allocates, which could wait for that.
        bootstrap.exchange().all_gather(&[])?;

        Ok(Self {
            rank,
            ranks,

            planner,
            class: layout.params.class,
            transport_names: names.unwrap_or_default(),
            windows,
            mapper,
            launcher: Mutex::new(Launcher {
                links,
                programs: ProgramCache::new(rank),
                order,
                phase: Phase::Active,
            }),
            workspace,
            tallies: Tallies::new(rank, ranks),
            readout_buffer,
            is_suspended: AtomicBool::new(false),
            status,
            residency,
            kernels,
            stream,
            device: device.clone(),
        })
    }
}

/// What the transports take for the host of a P2P domain, given its lowest rank.
pub(super) fn domain_name(first: usize) -> [u8; 16] {
    (first as u128).to_le_bytes()
}

/// Those of `peers` that are on another GPU which this process sees, each with that GPU.
fn visible_gpus(device: &Device, table: &PeerTable, peers: &[usize]) -> Vec<(usize, VisibleGpu)> {
    let ranks_on = |gpu: VisibleGpu| {
        let uuid = gpu.uuid().ok();
        let is_on = move |peer: &&usize| Some(table.peers[**peer].uuid) == uuid;
        peers.iter().filter(is_on).map(move |peer| (*peer, gpu))
    };
    VisibleGpu::all(device).flat_map(ranks_on).collect()
}

/// Ranks of one communicator wait for each other, so those in one context cannot take turns.
fn can_order(table: &PeerTable, bootstrap: &impl Bootstrap) -> bool {
    let rank = bootstrap.identity().rank;
    let is_crowded = |rank: &usize| table.in_context(*rank) > 1;
    if (0..=rank).find(is_crowded) == Some(rank) {
        let text = format!(
            "NCCL_LAUNCH_ORDER_IMPLICIT does not apply to rank {rank}, which shares its CUDA \
             context with another rank of its communicator; give each rank a process or a GPU"
        );
        bootstrap.warn("launch order", &text);
    }
    !is_crowded(&rank)
}
