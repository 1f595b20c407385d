//! Assigns the sends and receives of a group to teams.

use std::mem;

use bytemuck::Zeroable;
use ccl_core::plan::gpu::{QUEUES, SHARED_SLOTS};
use ccl_core::schedule::CHUNK_ALIGN;
use ccl_core::{Call, Collective, RawBuffers, Result};
use smallvec::SmallVec;

use crate::kernel::abi::link_flag::ON_DEMAND;
use crate::kernel::abi::{self, HEADER_BYTES, LL_CHUNK_BYTES, MAX_THREADS, WARP, direction};
use crate::kernel::{Grid, Purpose};
use crate::launch::Links;
use crate::net::NetworkQueues;
use crate::p2p::{Sharing, Usage};

/// The teams in a block, unless there are more routes than that allows. With many routes, twice as
/// many keep each route's chunks from queueing.
const TEAMS: usize = 4;
/// A shorter chunk would spend more time on its header than on its bytes.
const SMALL_CHUNK: usize = 32 << 10;
/// What one warp copies at a time.
const TILE_BYTES: usize = 4096;
/// From this size on, the copy that direct access saves outweighs the wait for the receiver.
const DIRECT_BYTES: usize = 256 << 10;
/// One team moves an LL message to another host, a word for each thread at a time.
const REMOTE_LL_BYTES: usize = 8 << 10;

/// What goes into one launch.
#[derive(Default)]
struct Tables {
    calls: SmallVec<[usize; 16]>,
    routes: SmallVec<[abi::Route; 16]>,
    messages: SmallVec<[abi::Message; 16]>,
    /// How much of the network's shared slots its routes have.
    lent_bytes: usize,
}

/// One launch, without its completion record.
pub struct Launch {
    /// Where its calls are in the group.
    pub calls: SmallVec<[usize; 16]>,
    pub routes: u32,
    pub team_threads: u32,
    pub program: Vec<u8>,
    pub grid: Grid,
}

pub struct MessageBuilder<'a> {
    pub calls: &'a [(Call, RawBuffers)],
    pub rank: usize,
    pub ranks: usize,
    pub links: &'a mut Links,
    pub sharing: Option<&'a Sharing>,
    pub is_captured: bool,
}

impl MessageBuilder<'_> {
    /// Opens the links that the messages need.
    ///
    /// A launch has a warp for each route at least, and slots to lend to those that have none. If
    /// that is not enough, routes are split over launches in the order of the distance between
    /// their ranks. Both ends agree on that order, so they need not split alike.
    pub fn prepare(&mut self) -> Result<SmallVec<[Launch; 1]>> {
        let (calls, rank, ranks) = (self.calls, self.rank, self.ranks);
        let route = |&index: &usize| {
            let Call { collective, root: peer, .. } = calls[index].0;
            let (from, to) =
                if collective == Collective::Send { (rank, peer) } else { (peer, rank) };
            ((to + ranks - from) % ranks, collective)
        };
        let is_message = |index: &usize| calls[*index].0.collective.is_point_to_point();
        let mut order: SmallVec<[_; 16]> = (0..calls.len()).filter(is_message).collect();
        order.sort_by_key(route);

        let most_routes = self.links.layout.params.blocks * (MAX_THREADS / WARP) as usize;
        let slot = self.links.network.as_ref().map_or(0, |it| HEADER_BYTES + it.slot_bytes());
        let (mut launches, mut tables) = (SmallVec::new(), Tables::default());
        for indices in order.chunk_by(|a, b| route(a).0 == route(b).0) {
            // A distance has two directions, each with a route for every queue.
            let is_full = tables.routes.len() + if slot > 0 { 2 * QUEUES } else { 2 } > most_routes
                || tables.lent_bytes + 2 * QUEUES * slot > SHARED_SLOTS * slot;
            if is_full {
                launches.push(self.launch(mem::take(&mut tables)));
            }
            for one_way in indices.chunk_by(|a, b| route(a) == route(b) || route(a).0 == 0) {
                self.add_routes(one_way, &mut tables)?;
            }
            tables.calls.extend_from_slice(indices);
        }
        launches.push(self.launch(tables));
        Ok(launches)
    }

    fn launch(&self, Tables { calls, mut routes, messages, .. }: Tables) -> Launch {
        let warps = messages.iter().map(useful_warps).max().unwrap_or(1);
        let (grid, team_threads) = self.assign_teams(&mut routes, warps);
        let program =
            [bytemuck::cast_slice(&routes), bytemuck::cast_slice::<_, u8>(&messages)].concat();
        Launch { calls, routes: routes.len() as u32, team_threads, program, grid }
    }

    /// Adds calls that all go one way. Their route has as many teams as it has use for.
    fn add_routes(&mut self, indices: &[usize], tables: &mut Tables) -> Result<()> {
        let Call { collective, root: peer, .. } = self.calls[indices[0]].0;
        let (local, sends) = (self.links.layout.messages, collective == Collective::Send);
        let is_remote = peer != self.rank && self.links.local_peer(peer).is_none();
        let mut route = abi::Route {
            first_message: tables.messages.len() as u32,
            bulk_bytes: local.bulk_bytes as u32,
            queues: if is_remote { QUEUES } else { local.headers.queues } as u8,
            direction: if sends { direction::SENDS } else { direction::RECEIVES },
            ..Zeroable::zeroed()
        };
        let (mut indices, mut targets) = (indices, &[][..]);
        if peer == self.rank {
            // The sends come first, and each has its receive.
            (indices, targets) = indices.split_at(indices.len() / 2);
            route.direction = direction::TO_SELF;
        }
        let mut longest = 0;
        for (position, &index) in indices.iter().enumerate() {
            let (call, buffers) = &self.calls[index];
            let mut bytes = call.counts.longest() * call.data_type.size();
            let data = if sends { buffers.input as u64 } else { buffers.output as u64 };
            let other = match route.direction {
                direction::TO_SELF => self.calls[targets[position]].1.output as u64,
                direction::SENDS => self.peer_address(peer, data, bytes).unwrap_or(0),
                _ => 0,
            };
            if route.direction == direction::TO_SELF && other == data {
                bytes = 0;
            }
            let (chunk, is_ll) = match &self.links.network {
                Some(network) if is_remote => remote_chunk(bytes, network),
                _ if peer != self.rank && bytes <= local.ll_bytes() => (LL_CHUNK_BYTES, true),
                _ => {
                    let even = bytes.div_ceil(route.queues.into()).next_multiple_of(TILE_BYTES);
                    (even.max(SMALL_CHUNK).min(local.bulk_bytes), false)
                }
            };
            let (shape, count) = abi::shape_and_count(call);
            let (bytes, chunk_bytes) = (bytes as u64, chunk as u32);
            tables.messages.push(abi::Message {
                data,
                other,
                bytes,
                shape,
                chunk_bytes,
                count,
                is_ll: is_ll.into(),
            });
            let chunks = bytes.div_ceil(chunk as u64).clamp(1, route.queues.into());
            route.teams = route.teams.max(chunks as u32);
            longest = longest.max((chunk << u32::from(is_ll)).next_multiple_of(HEADER_BYTES));
        }
        route.messages = indices.len() as u32;
        if !is_remote {
            if peer != self.rank {
                route.link = self.links.link(peer, Purpose::Messages(0), sends)?;
            }
            tables.routes.push(route);
            return Ok(());
        }
        for queue in 0..route.teams as usize {
            let mut link = self.links.link(peer, Purpose::Messages(queue), sends)?;
            if let Some(network) =
                self.links.network.as_ref().filter(|_| link.flags & ON_DEMAND != 0)
            {
                network.lend(&mut link, tables.lent_bytes, 1, longest);
                tables.lent_bytes += HEADER_BYTES + longest;
            }
            tables.routes.push(abi::Route { link, queue: queue as u8, teams: 1, ..route });
        }
        Ok(())
    }

    /// The address at which `peer` can read the buffer itself.
    fn peer_address(&self, peer: usize, data: u64, bytes: usize) -> Option<u64> {
        let sharing = self.sharing.filter(|_| bytes >= DIRECT_BYTES)?;
        let (index, is_captured) = (self.links.local_peer(peer)?, self.is_captured);
        sharing.find(data, bytes, Usage { writes: None, is_captured })?.translate(index, data)
    }

    /// Cuts the routes' teams down to what the blocks hold. Returns the threads in a team too.
    fn assign_teams(&self, routes: &mut [abi::Route], useful_warps: u32) -> (Grid, u32) {
        let budget = self.links.layout.params.blocks;
        let room = (budget * TEAMS * if routes.len() > 2 { 2 } else { 1 }).max(routes.len());
        let wanted: usize = routes.iter().map(|route| route.teams as usize).sum();
        let (spare, mut teams) = (room - routes.len(), 0);
        for route in routes.iter_mut() {
            if wanted > room {
                // Queues come in powers of two, so these teams get equally many.
                route.teams = 1
                    << (1 + (route.teams as usize - 1) * spare / (wanted - (room - spare))).ilog2();
            }
            route.first_team = teams;
            teams += route.teams;
        }
        let blocks = teams.min(budget as u32);
        let per_block = teams.div_ceil(blocks);
        // Only teams of one warp do without one of the block's few barriers.
        let warps = if per_block > 8 { 1 } else { MAX_THREADS / WARP / per_block };
        let threads = warps.min(useful_warps) * WARP;
        (Grid::new(blocks, per_block * threads), threads)
    }
}

/// How many warps can work on one chunk of `message`, with one more for an LL chunk's header.
fn useful_warps(message: &abi::Message) -> u32 {
    let bytes = message.bytes.min(message.chunk_bytes.into()) as u32;
    match message.is_ll {
        0 => bytes.div_ceil(TILE_BYTES as u32).max(1),
        _ => bytes.div_ceil(8 * WARP) + 1,
    }
}

/// The chunk for a message to another host, and whether it travels as LL lines.
fn remote_chunk(bytes: usize, network: &NetworkQueues) -> (usize, bool) {
    // LL pays while the bytes that it adds take less time than the proxy's word of their arrival.
    let ll_bytes =
        (network.cost().bytes_per_us as usize).min(REMOTE_LL_BYTES).min(network.slot_bytes() / 2);
    let padded = bytes.max(1).next_multiple_of(CHUNK_ALIGN);
    if padded <= ll_bytes {
        return (padded, true);
    }
    // Short chunks start sooner, and long ones spend less on each message.
    let least = network.cost().overhead_ns as usize * 12;
    let balanced = bytes.saturating_mul(least.max(2 * TILE_BYTES)).isqrt().next_power_of_two();
    (balanced.max(least.next_power_of_two()).min(network.slot_bytes()), false)
}
