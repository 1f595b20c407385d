//! Deals the sends and receives of a group to teams.

use bytemuck::Zeroable;
use ccl_core::{Call, Collective, RawBuffers, Result};
use smallvec::SmallVec;

use crate::abi::{self, FLAGGED_CHUNK_BYTES, MAX_THREADS, WARP, way};
use crate::kernels::Grid;
use crate::links::{Links, Purpose};
use crate::sharing::{Sharing, Usage};

/// The teams in a block, unless there are more routes than that allows. With many routes, twice as
/// many keep each route's chunks from queueing.
const TEAMS: usize = 4;
/// A shorter chunk would spend more time on its header than on its bytes.
const SMALL_CHUNK: usize = 32 << 10;
/// What one warp copies at a time.
const TILE_BYTES: usize = 4096;
/// From this size on, the copy that direct access saves outweighs the wait for the receiver.
const DIRECT_BYTES: usize = 256 << 10;

/// One launch, but for its receipt.
pub struct Launch {
    /// Where its calls are in the group.
    pub calls: SmallVec<[usize; 16]>,
    pub routes: u32,
    pub team_threads: u32,
    pub program: Vec<u8>,
    pub grid: Grid,
}

pub struct Dispatcher<'a> {
    pub calls: &'a [(Call, RawBuffers)],
    pub rank: usize,
    pub ranks: usize,
    pub links: &'a mut Links,
    pub sharing: Option<&'a Sharing>,
    pub is_captured: bool,
}

impl Dispatcher<'_> {
    /// Opens the links that the messages need.
    ///
    /// One launch has a warp for each route at least. Beyond that, pairs take turns by the distance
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
        let distances = self.links.geometry.demand.blocks * (MAX_THREADS / WARP) as usize / 2;
        let turns = order.chunk_by(|a, b| route(a).0 / distances == route(b).0 / distances);
        turns.map(|turn| self.launch(turn)).collect()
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
        let (grid, team_threads) = self.deal(&mut routes, warps);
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
        let row = self.links.geometry.messages;
        let (mut indices, mut targets) = (indices, &[][..]);
        if peer == self.rank {
            // The sends come first, and each has its receive.
            (indices, targets) = indices.split_at(indices.len() / 2);
            route.link.slot_bytes = row.bulk_bytes as u32;
            route.queues = row.headers.queues as u16;
            route.way = way::TO_SELF;
        } else {
            let ends = self.links.to(peer, Purpose::Messages)?;
            route.queues = ends.queues as u16;
            route.bulk_bytes = if ends.outgoing.proxied == 0 { row.bulk_bytes as u32 } else { 0 };
            (route.link, route.way) = match collective {
                Collective::Send => (ends.outgoing, way::SENDS),
                _ => (ends.incoming, way::RECEIVES),
            };
        }
        for (place, &index) in indices.iter().enumerate() {
            let (call, buffers) = &self.calls[index];
            let mut bytes = call.counts.longest() * call.data_type.size();
            let data = if route.way == way::RECEIVES {
                buffers.output as u64
            } else {
                buffers.input as u64
            };
            let other = match route.way {
                way::TO_SELF => self.calls[targets[place]].1.output as u64,
                way::SENDS => self.lend(peer, data, bytes).unwrap_or(0),
                _ => 0,
            };
            if route.way == way::TO_SELF && other == data {
                bytes = 0;
            }
            let chunk = if route.bulk_bytes > 0 && bytes <= row.flagged_bytes() {
                FLAGGED_CHUNK_BYTES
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
    fn lend(&self, peer: usize, data: u64, bytes: usize) -> Option<u64> {
        let sharing = self.sharing.filter(|_| bytes >= DIRECT_BYTES)?;
        let (index, is_captured) = (self.links.neighbour(peer)?, self.is_captured);
        sharing.find(data, bytes, Usage { writes: false, is_captured })?.translate(index, data)
    }

    /// Cuts the routes' teams down to what the blocks hold. Returns the threads in a team too.
    fn deal(&self, routes: &mut [abi::Route], useful_warps: u32) -> (Grid, u32) {
        let budget = self.links.geometry.demand.blocks;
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

/// How many warps can work on one chunk of `message`, with one more for a flagged chunk's header.
fn useful_warps(message: &abi::Message) -> u32 {
    let bytes = message.bytes.min(message.chunk_bytes.into()) as u32;
    match message.chunk_bytes as usize {
        FLAGGED_CHUNK_BYTES => bytes.div_ceil(8 * WARP) + 1,
        _ => bytes.div_ceil(TILE_BYTES as u32).max(1),
    }
}
