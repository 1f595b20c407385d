//! Assigns the sends and receives of a group to teams.

use bytemuck::Zeroable;
use ccl_core::{Call, Collective, RawBuffers, Result};
use smallvec::SmallVec;

use crate::kernel::abi::{self, LL_CHUNK_BYTES, MAX_THREADS, WARP, direction};
use crate::kernel::{Grid, Purpose};
use crate::launch::Links;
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
    /// One launch has a warp for each route at least. More routes are split over launches by the distance
    /// between their ranks, on which both ends agree.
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
        let distances = self.links.layout.params.blocks * (MAX_THREADS / WARP) as usize / 2;
        let batches = order.chunk_by(|a, b| route(a).0 / distances == route(b).0 / distances);
        batches.map(|batch| self.launch(batch)).collect()
    }

    fn launch(&mut self, order: &[usize]) -> Result<Launch> {
        let (calls, rank) = (self.calls, self.rank);
        let pair = |&index: &usize| {
            let Call { collective, root: peer, .. } = calls[index].0;
            (peer, (peer != rank).then_some(collective))
        };
        let mut routes: SmallVec<[abi::Route; 16]> = SmallVec::new();
        let mut messages: SmallVec<[abi::Message; 16]> = SmallVec::new();
        for indices in order.chunk_by(|a, b| pair(a) == pair(b)) {
            routes.push(self.route(indices, &mut messages)?);
        }
        let warps = messages.iter().map(useful_warps).max().unwrap_or(1);
        let (grid, team_threads) = self.assign_teams(&mut routes, warps);
        let program =
            [bytemuck::cast_slice(&routes), bytemuck::cast_slice::<_, u8>(&messages)].concat();
        Ok(Launch { calls: order.into(), routes: routes.len() as u32, team_threads, program, grid })
    }

    /// The route for calls that all go one way, with as many teams as it has use for.
    fn route(
        &mut self,
        indices: &[usize],
        messages: &mut SmallVec<[abi::Message; 16]>,
    ) -> Result<abi::Route> {
        let Call { collective, root: peer, .. } = self.calls[indices[0]].0;
        let mut route = abi::Route { first_message: messages.len() as u32, ..Zeroable::zeroed() };
        let local = self.links.layout.messages;
        let (mut indices, mut targets) = (indices, &[][..]);
        if peer == self.rank {
            // The sends come first, and each has its receive.
            (indices, targets) = indices.split_at(indices.len() / 2);
            route.link.slot_bytes = local.bulk_bytes as u32;
            route.queues = local.headers.queues as u16;
            route.direction = direction::TO_SELF;
        } else {
            let ends = self.links.to(peer, Purpose::Messages)?;
            route.queues = ends.queues as u16;
            route.bulk_bytes = if ends.outgoing.proxied == 0 { local.bulk_bytes as u32 } else { 0 };
            (route.link, route.direction) = match collective {
                Collective::Send => (ends.outgoing, direction::SENDS),
                _ => (ends.incoming, direction::RECEIVES),
            };
        }
        for (position, &index) in indices.iter().enumerate() {
            let (call, buffers) = &self.calls[index];
            let mut bytes = call.counts.longest() * call.data_type.size();
            let data = if route.direction == direction::RECEIVES {
                buffers.output as u64
            } else {
                buffers.input as u64
            };
            let other = match route.direction {
                direction::TO_SELF => self.calls[targets[position]].1.output as u64,
                direction::SENDS => self.peer_address(peer, data, bytes).unwrap_or(0),
                _ => 0,
            };
            if route.direction == direction::TO_SELF && other == data {
                bytes = 0;
            }
            let chunk = if route.bulk_bytes > 0 && bytes <= local.ll_bytes() {
                LL_CHUNK_BYTES
            } else {
                let even = bytes.div_ceil(route.queues.into()).next_multiple_of(TILE_BYTES);
                even.max(SMALL_CHUNK).min(route.link.slot_bytes.max(route.bulk_bytes) as usize)
            };
            let (shape, count) = abi::shape_and_count(call);
            let (bytes, chunk_bytes) = (bytes as u64, chunk as u32);
            messages.push(abi::Message { data, other, bytes, shape, chunk_bytes, count });
            let chunks = bytes.div_ceil(chunk as u64).clamp(1, route.queues.into());
            route.teams = route.teams.max(chunks as u32);
        }
        route.messages = indices.len() as u32;
        Ok(route)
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
    match message.chunk_bytes as usize {
        LL_CHUNK_BYTES => bytes.div_ceil(8 * WARP) + 1,
        _ => bytes.div_ceil(TILE_BYTES as u32).max(1),
    }
}
