//! Algorithms that combine within each host first, so that little crosses between hosts.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::group::{Group, Share, Shares};
use super::tree::{Tree, both_ways, half_of_double};
use super::{Across, Algorithm, Within, direct, recursive, ring};
use crate::planning::schedule::Operand::{Input, Output, Scratch};
use crate::planning::schedule::{Blocks, Lane, Operand, Source, Step};
use crate::planning::topology::Placement;
use crate::types::Form::{Final, Partial};

/// One rank's view of both levels.
#[derive(Clone)]
pub(super) struct TwoLevel {
    placement: Arc<Placement>,
    rank: u32,
    local: Group,
    within: Within,
}

impl Within {
    /// How many ranks of each host carry a slice of an all-reduce between hosts.
    pub(crate) fn slices(self, placement: &Placement) -> u32 {
        if self == Self::Star { 1 } else { placement.fewest }
    }
}

impl Across {
    pub(crate) fn flat(self) -> Algorithm {
        match self {
            Self::Doubling => Algorithm::Doubling,
            Self::Binomial => Algorithm::Binomial,
            Self::Halving => Algorithm::Halving,
            Self::Ring => Algorithm::Ring,
            Self::Tree => Algorithm::Tree,
            Self::OneShot => Algorithm::OneShot,
            Self::TwoShot => Algorithm::TwoShot,
        }
    }

    /// The blocks in each slice of an all-reduce, and how many of them travel together.
    pub(crate) fn blocks_and_span(self, hosts: u32) -> (u32, u32) {
        match self {
            Self::Ring => (hosts, 1),
            Self::Tree => (2, 1),
            Self::Halving => (recursive::corners(hosts), recursive::corners(hosts) / 2),
            Self::TwoShot => (hosts, hosts),
            Self::Doubling | Self::Binomial | Self::OneShot => (1, 1),
        }
    }
}

impl TwoLevel {
    pub fn new(placement: &Arc<Placement>, rank: u32, within: Within) -> Self {
        Self { placement: placement.clone(), rank, local: Group::on_host(placement, rank), within }
    }

    /// Each host reduces slice `i` at its `i`th rank. Those ranks all-reduce it between hosts, and
    /// each sends the result to its local peers.
    pub fn all_reduce(&self, across: Across) -> Vec<Lane> {
        let slices = self.within.slices(&self.placement);
        let (width, span) = across.blocks_and_span(self.placement.hosts());
        let piece = move |index: u32, at| {
            let blocks = move |slice| Blocks { first: slice * width + index * span, span };
            Shares::new(move |slice| (slice < slices).then(|| Share { blocks: blocks(slice), at }))
        };
        let rail = (self.local.me < slices).then(|| self.rail(self.local.me));
        let (first, own) = (self.local.me * width, self.host_value(Output));
        let result = Output.holding(Partial);

        if across == Across::Tree {
            let lanes = |half| {
                let (rail, blocks) = (rail.as_ref(), Blocks::one(first + half));
                let rail = rail.map(|rail| half_of_double(rail, half));
                let up = |lane: &mut Lane| {
                    self.on_channel(half).reduce_scatter_locally(lane, &piece(half, Input), result);
                    if let Some(rail) = &rail {
                        Tree::Binary.reduce(lane, rail, blocks, own, Output.holding(Final));
                    }
                };
                let down = |lane: &mut Lane| {
                    rail.iter().for_each(|rail| Tree::Binary.broadcast(lane, rail, blocks, Output));
                    self.on_channel(2 + half).all_gather_locally(lane, &piece(half, Output));
                };
                let is_root = |rail: &Group| Tree::Binary.parent(rail.me, rail.len).is_none();
                both_ways(rail.as_ref().is_some_and(is_root), up, down)
            };
            return (0..2).flat_map(lanes).collect();
        }

        let (mut lane, this) = (Lane::default(), self.clone());
        lane.repeat(0..width / span, move |index, lane| {
            this.reduce_scatter_locally(lane, &piece(index, Input), result);
        });
        if let Some(rail) = &rail {
            match across {
                Across::Ring => ring::all_reduce(&mut lane, rail, first, own),
                Across::Halving => recursive::halving(&mut lane, rail, first, own),
                Across::Doubling => recursive::doubling(&mut lane, rail, first, own),
                Across::OneShot => direct::all_reduce(&mut lane, rail, first, own),
                Across::TwoShot => direct::all_reduce_in_parts(&mut lane, rail, first, own),
                _ => Tree::Binomial.all_reduce(&mut lane, rail, Blocks::one(first), own),
            }
        }
        let this = self.clone();
        lane.repeat(0..width / span, move |index, lane| {
            this.all_gather_locally(lane, &piece(index, Output));
        });
        alloc::vec![lane]
    }

    /// The segment of a host's `i`th rank travels on rail `i`, and is shared within each host.
    pub fn all_gather(&self, lane: &mut Lane, across: Across) {
        let (this, hosts) = (self.clone(), self.placement.hosts());
        let Some((rail, shares)) = self.carried(0, |_| Input).filter(|_| self.placement.is_even())
        else {
            return self.all_gather_in_passes(lane);
        };
        // Each segment is shared in the step in which it arrives.
        lane.repeat(0..hosts, move |distance, lane| {
            let host = rail.behind(distance);
            let blocks = Blocks::one(rail.rank(host));
            match (across, distance) {
                (Across::Ring, _) => ring::gather_hop(lane, &rail, &shares, distance),
                (_, 0) => {
                    let everywhere = [Output].into_iter().chain(rail.others());
                    lane.push(Step::copy(blocks, Input.holding(Final), everywhere));
                }
                _ => lane.push(Step::deliver(blocks, rail.link(host), Output)),
            }
            this.all_gather_locally(lane, &this.batch(host, Output));
        });
    }

    fn all_gather_in_passes(&self, lane: &mut Lane) {
        let this = self.clone();
        lane.repeat(0..self.passes(), move |pass, lane| {
            if let Some((rail, shares)) = this.carried(pass, |_| Input) {
                ring::all_gather(lane, &rail, &shares);
            }
        });
        let this = self.clone();
        lane.repeat(0..self.passes() * self.placement.hosts(), move |slot, lane| {
            this.all_gather_locally(lane, &this.batch(slot, Output));
        });
    }

    /// The all-gather run backwards, with each host's sums in scratch.
    pub fn reduce_scatter(&self, lane: &mut Lane, across: Across) {
        let (this, hosts) = (self.clone(), self.placement.hosts());
        let (sum, result) = (Scratch(0), Output.holding(Final));
        let Some((rail, shares)) =
            self.carried(0, move |_| sum).filter(|_| self.placement.is_even())
        else {
            return self.reduce_scatter_in_passes(lane);
        };
        // Each host's sum leaves as soon as it is made, and this host's own comes last.
        lane.repeat(1..hosts + 1, move |distance, lane| {
            let host = rail.behind(distance);
            let to = match across {
                Across::Ring if distance == 1 => rail.link(rail.ahead(1)),
                Across::OneShot if distance < hosts => rail.link(host),
                _ => sum,
            };
            this.reduce_scatter_locally(lane, &this.batch(host, Input), to.holding(Partial));
            if to == sum && across == Across::Ring {
                ring::reduce_hop(lane, &rail, &shares, distance, result);
            } else if to == sum {
                let sums = direct::contributions(&rail, sum);
                lane.push(Step::reduce(Blocks::one(this.rank), sums, [Output], Final));
            }
        });
    }

    fn reduce_scatter_in_passes(&self, lane: &mut Lane) {
        let (this, hosts) = (self.clone(), self.placement.hosts());
        lane.repeat(0..self.passes() * hosts, move |slot, lane| {
            this.reduce_scatter_locally(
                lane,
                &this.batch(slot, Input),
                Scratch(slot).holding(Partial),
            );
        });
        let this = self.clone();
        lane.repeat(0..self.passes(), move |pass, lane| {
            let levels = this.clone();
            let sum = move |host| levels.host_value(Scratch(pass * hosts + host));
            if let Some((rail, shares)) = this.carried(pass, sum) {
                ring::reduce_scatter(lane, &rail, &shares, Output.holding(Final));
            }
        });
    }

    pub fn broadcast(&self, lane: &mut Lane, root: u32, across: Tree) {
        if self.within == Within::Direct {
            return self.broadcast_in_slices(lane, root, across);
        }
        let (local, rail) = self.rooted_at(root);
        rail.iter().for_each(|rail| across.broadcast(lane, rail, Blocks::one(0), Input));
        self.local_tree().broadcast(lane, &local, Blocks::one(0), Output);
    }

    /// Slice `i` goes from the root to its host's `i`th rank, and down rail `i`. Each host's ranks
    /// then share their slices.
    fn broadcast_in_slices(&self, lane: &mut Lane, root: u32, across: Tree) {
        let (local, (host, index)) = (&self.local, self.placement.locate(root));
        let is_with_root = self.placement.host[self.rank as usize] == host;
        if self.rank == root {
            direct::distribute(lane, local, &self.slices(Input));
        }
        if let Some(Share { blocks, .. }) = self.slices(Input).of(local.me) {
            let own = if self.rank == root || !is_with_root { Input } else { local.link(index) };
            across.broadcast(lane, &self.rail(local.me).starting_at(host), blocks, own);
            let lacks = |peer: &Operand| !is_with_root || *peer != local.link(index);
            let step = Step::copy(blocks, Output.holding(Final), local.others().filter(lacks));
            if !step.destinations.is_empty() {
                lane.push(step);
            }
        }
        if self.rank == root {
            let others = (0..self.placement.fewest).filter(|slice| *slice != index);
            others.for_each(|slice| lane.push(Step::deliver(Blocks::one(slice), Input, Output)));
        } else {
            direct::collect(lane, local, &self.slices(Output));
        }
    }

    /// The broadcast in slices, run backwards.
    fn reduce_in_slices(&self, lane: &mut Lane, root: u32, across: Tree) {
        let (local, (host, index)) = (&self.local, self.placement.locate(root));
        let (slices, sum) = (self.slices(Input), Scratch(0));
        self.reduce_scatter_locally(lane, &slices, sum.holding(Partial));
        if let Some(Share { blocks, .. }) = slices.of(local.me) {
            let rail = self.rail(local.me).starting_at(host);
            let to = if self.rank == root || rail.me != 0 { Output } else { local.link(index) };
            across.reduce(lane, &rail, blocks, self.host_value(sum), to.holding(Final));
        }
        if self.rank == root {
            direct::collect(lane, local, &slices);
        }
    }

    /// One block for each of as many ranks as every host has.
    fn slices(&self, at: Operand) -> Shares {
        let slices = self.placement.fewest;
        Shares::new(move |slice| (slice < slices).then(|| Share { blocks: Blocks::one(slice), at }))
    }

    pub fn reduce(&self, lane: &mut Lane, root: u32, across: Tree) {
        if self.within == Within::Direct {
            return self.reduce_in_slices(lane, root, across);
        }
        let ((local, rail), blocks, sum) = (self.rooted_at(root), Blocks::one(0), Scratch(0));
        if local.len > 1 {
            self.local_tree().reduce(lane, &local, blocks, Input, sum.holding(Partial));
        }
        if let Some(rail) = rail {
            across.reduce(lane, &rail, blocks, self.host_value(sum), Output.holding(Final));
        }
    }

    /// This host's ranks, starting with the one on the root's rail; and for that one, the rail.
    fn rooted_at(&self, root: u32) -> (Group, Option<Group>) {
        let (host, index) = self.placement.locate(root);
        let local = self.local.starting_at(index % self.local.len);
        let rail = (local.me == 0).then(|| self.rail(index).starting_at(host));
        (local, rail)
    }

    fn local_tree(&self) -> Tree {
        if self.within == Within::Ring { Tree::Chain } else { Tree::Star }
    }

    fn rail(&self, index: u32) -> Group {
        Group::rail(&self.placement, self.rank, index)
    }

    /// Where the host's sum is: at `sum`, unless this rank is alone and had nothing to add up.
    fn host_value(&self, sum: Operand) -> Operand {
        if self.local.len == 1 { Input } else { sum }
    }

    /// A host with fewer ranks than the fullest one serves the rails in several passes.
    fn passes(&self) -> u32 {
        self.placement.most.div_ceil(self.local.len)
    }

    /// The rail that this rank serves in `pass`, and each host's segment on it.
    fn carried(
        &self,
        pass: u32,
        at: impl Fn(u32) -> Operand + Send + Sync + 'static,
    ) -> Option<(Group, Shares)> {
        let (index, placement) = (pass * self.local.len + self.local.me, self.placement.clone());
        let shares = Shares::new(move |host| segment(&placement, host, index, at(host)));
        (index < self.placement.most).then(|| (self.rail(index), shares))
    }

    /// The segments that this host's ranks carry for one host in one pass.
    fn batch(&self, slot: u32, at: Operand) -> Shares {
        let (hosts, placement) = (self.placement.hosts(), self.placement.clone());
        let first = slot / hosts * self.local.len;
        Shares::new(move |member| segment(&placement, slot % hosts, first + member, at))
    }

    fn on_channel(&self, channel: u32) -> Self {
        Self { local: self.local.on_channel(channel as u8), ..self.clone() }
    }

    fn reduce_scatter_locally(&self, lane: &mut Lane, shares: &Shares, result: Source) {
        match self.within {
            _ if self.local.len == 1 => {}
            Within::Ring => ring::reduce_scatter(lane, &self.local, shares, result),
            _ => direct::reduce_scatter(lane, &self.local, shares, result),
        }
    }

    fn all_gather_locally(&self, lane: &mut Lane, shares: &Shares) {
        match self.within {
            _ if self.local.len == 1 => {}
            Within::Ring => ring::all_gather(lane, &self.local, shares),
            _ => direct::all_gather(lane, &self.local, shares),
        }
    }
}

/// The segment of the `index`th rank of `host`, if the host has that many.
fn segment(placement: &Placement, host: u32, index: u32, at: Operand) -> Option<Share> {
    placement.on(host).get(index as usize).map(|&rank| Share { blocks: Blocks::one(rank), at })
}
