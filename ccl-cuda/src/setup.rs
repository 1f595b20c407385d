//! Finds out which ranks share memory, and agrees on what follows from that.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ccl_core::plan::Planner;
use ccl_core::transport::{Identity, LinkClass, LinkCost};
use ccl_core::{Collective, Error, ErrorKind, Exchange, Result, Topology};

use crate::arena::{Arenas, Meeting};
use crate::executor::Launcher;
use crate::fused::Chooser;
use crate::geometry::{Demand, Geometry};
use crate::interpreted::Library;
use crate::kernels::Kernels;
use crate::links::Links;
use crate::order::Order;
use crate::porter::Porter;
use crate::remote::{Network, Remote};
use crate::sharing::Sharing;
use crate::socket::Listener;
use crate::workspace::Workspace;
use crate::{Device, Executor, Status, Stream, abi};

/// The settings that concern GPUs.
#[derive(Clone, Debug)]
pub struct Config {
    /// Raises the blocks in a large launch, as far as the card has room.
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
pub trait Site {
    /// This rank.
    fn identity(&self) -> &Identity;

    /// The way to the other ranks.
    fn exchange(&self) -> impl Exchange;

    /// The slowest link between this rank's card and the others, given by their PCI bus ids.
    fn slowest_link(&self, own: &str, others: &[&str]) -> LinkClass;

    /// The transports to other islands. This rank's is named `island`.
    fn network(&self, island: [u8; 16], bus_id: &str) -> Result<Network>;

    /// The planner for ranks whose islands are the hosts of `topology`.
    fn planner(&self, topology: Topology, bus_id: &str) -> Result<Planner>;

    /// Whether `collective` may put flags inside its data.
    fn allows_flags(&self, collective: Collective) -> bool;
}

/// What a rank tells all others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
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

impl Card {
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

    /// The blocks that this rank wants, if `tenants` ranks are on its card.
    ///
    /// Blocks wait for their peers' blocks, so all must be resident at once, and each may fill a
    /// multiprocessor. By default, room is left for the application and for a second communicator.
    fn blocks(&self, tenants: u32) -> usize {
        const ENOUGH: u32 = 32;
        let room = self.multiprocessors / tenants;
        let usual = if tenants == 1 { (room / 4).min(ENOUGH) } else { room / 2 };
        let blocks = usual.max(self.min_blocks).min(self.max_blocks).min(room);
        (blocks as usize).clamp(1, abi::MAX_BLOCKS)
    }
}

/// What follows from all ranks' cards.
struct Survey {
    cards: Vec<Card>,
    /// Each rank's island, named by its lowest rank.
    islands: Vec<usize>,
    seats: usize,
    /// The most ranks that any has outside its island.
    strangers: usize,
    blocks: usize,
    allows_peer_memory: bool,
    allows_host_memory: bool,
}

impl Survey {
    fn take(own: Card, exchange: &mut dyn Exchange) -> Result<Self> {
        let decode = |(rank, bytes): (usize, &Vec<u8>)| {
            bytemuck::try_pod_read_unaligned(bytes)
                .map_err(|_| Error::garbled(rank, "a GPU's card"))
        };
        let cards = exchange.all_gather(bytemuck::bytes_of(&own))?;
        let cards: Vec<Card> = cards.iter().enumerate().map(decode).collect::<Result<_>>()?;
        let allows_peer_memory = cards.iter().all(|card| card.allows_peer_memory != 0);
        let allows_host_memory = cards.iter().all(|card| card.allows_host_memory != 0);

        let (mut founders, mut tenants) = (HashMap::new(), HashMap::new());
        let (mut islands, mut sizes) = (Vec::new(), vec![0; cards.len()]);
        for (rank, card) in cards.iter().enumerate() {
            let founder = *founders.entry((card.host, card.namespace)).or_insert(rank);
            let island = if allows_peer_memory || allows_host_memory { founder } else { rank };
            islands.push(island);
            sizes[island] += 1;
            *tenants.entry(card.uuid).or_insert(0) += 1;
        }
        let blocks = cards.iter().map(|card| card.blocks(tenants[&card.uuid])).min().unwrap_or(1);
        let strangers =
            islands.iter().map(|island| cards.len() - sizes[*island]).max().unwrap_or(0);
        let seats = sizes.into_iter().max().unwrap_or(1);
        Ok(Self {
            cards,
            islands,
            seats,
            strangers,
            blocks,
            allows_peer_memory,
            allows_host_memory,
        })
    }

    /// The slowest link within any island, if peer memory works.
    fn class(&self, site: &impl Site, neighbours: &[usize]) -> Result<LinkClass> {
        let own = &self.cards[site.identity().rank];
        let others = neighbours.iter().map(|peer| &self.cards[*peer]);
        let others: Vec<_> = others.filter(|it| it.uuid != own.uuid).map(Card::bus_id).collect();
        let class = match others[..] {
            [] => LinkClass::SameCard,
            _ => site.slowest_link(own.bus_id(), &others),
        };
        let slowest = site.exchange().all_gather(&[class as u8])?.concat().into_iter().max();
        let fast = [LinkClass::SameCard, LinkClass::NvLink];
        Ok(fast.into_iter().find(|it| Some(*it as u8) == slowest).unwrap_or(LinkClass::Pcie))
    }

    /// Arenas on the cards if that works on every island, and else on the hosts.
    fn share(&self, mut meeting: Meeting<'_>, class: LinkClass) -> Result<(Arenas, Geometry)> {
        let (ranks, seats, blocks) = (self.cards.len(), self.seats, self.blocks);
        if self.allows_peer_memory || seats == 1 {
            let geometry = Geometry::new(Demand { ranks, seats, blocks, class });
            match meeting.share(&geometry, false)? {
                Ok(arenas) => return Ok((arenas, geometry)),
                Err(error) if !self.allows_host_memory && seats > 1 => {
                    let remedy = "let GPUs without peer access share host memory: see \
                                  NCCL_SHM_DISABLE and CCL_TRANSPORT";
                    return Err(Error::new(ErrorKind::Unavailable, error.problem(), remedy));
                }
                Err(error) => {
                    log::info!("no peer access, so using host memory: {}", error.problem())
                }
            }
        }
        let geometry = Geometry::new(Demand { ranks, seats, blocks, class: LinkClass::HostMemory });
        Ok((meeting.share(&geometry, true)??, geometry))
    }

    fn host(&self, rank: usize) -> [u8; 16] {
        (self.islands[rank] as u128).to_le_bytes()
    }

    fn topology(&self, within: LinkCost, across: LinkCost) -> Topology {
        let hosts: Vec<_> = (0..self.cards.len()).map(|rank| self.host(rank)).collect();
        Topology::new(&hosts, within, across)
    }
}

impl Executor {
    /// Sets up one rank on `device`. All ranks call this together.
    pub fn connect(device: &Device, config: &Config, site: &impl Site) -> Result<Self> {
        let _entered = device.enter_relaxed()?;
        let (identity, exchange) = (site.identity(), &mut site.exchange());
        let (rank, ranks) = (identity.rank, identity.size);
        let (kernels, stream) = (Kernels::of(device)?, Stream::new(device)?);
        let status = Arc::new(Status::new(device, ranks, config.timeout)?);

        let listener = Listener::new(identity)?;
        let survey = Survey::take(Card::new(device, config, identity)?, exchange)?;
        let (mut island, own) = (Vec::from_iter(0..ranks), &survey.cards[rank]);
        island.retain(|peer| survey.islands[*peer] == survey.islands[rank]);
        let seat = island.partition_point(|peer| *peer < rank);
        let neighbours = [&island[..seat], &island[seat + 1..]].concat();
        let sockets = listener.connect(identity, &neighbours, exchange)?;

        let class = survey.class(site, &neighbours)?;
        let meeting = Meeting {
            device,
            kernels: &kernels,
            stream: &stream,
            seat,
            sockets: &sockets,
            exchange,
        };
        let (arenas, geometry) = survey.share(meeting, class)?;
        let network = (island.len() < ranks).then(|| site.network(survey.host(rank), own.bus_id()));
        let names = network.iter().flatten().map(|it| it.transport_names(ranks)).next();
        let remote =
            |network| Remote::new(device, network, &status, &geometry, rank, survey.strangers);
        let remote = network.transpose()?.map(remote).transpose()?;
        let across = remote.as_ref().map_or(geometry.cost(), Remote::cost);
        let topology = survey.topology(geometry.cost(), across);
        let links = Links { arenas, geometry, island, seat, remote };
        let planner = site.planner(topology, own.bus_id())?;
        let workspace = Workspace::new(device, &stream, &links, &status)?;

        let start_porter = || {
            let shares_context = |peer: &usize| survey.cards[*peer].context == own.context;
            let shares_context = neighbours.iter().map(shares_context).collect();
            let sharing =
                Sharing::new(device, shares_context, config.shares_cuda_malloc, status.clone())?;
            Porter::start(sharing, neighbours.iter().copied().zip(sockets))
        };
        let porter = (!neighbours.is_empty()).then(start_porter).transpose()?;
        // No rank launches while another in its process still allocates, which could wait for that.
        site.exchange().all_gather(&[])?;

        let order = Order::new(device, status.clone(), workspace.blocks_ended());
        Ok(Self {
            rank,
            ranks,
            chooser: Chooser::new(geometry, &planner, |collective| site.allows_flags(collective)),
            planner,
            class: geometry.demand.class,
            transport_names: names.unwrap_or_default(),
            porter,
            launcher: Mutex::new(Launcher { links, library: Library::new(rank), order }),
            workspace,
            status,
            kernels,
            stream,
            device: device.clone(),
        })
    }
}
