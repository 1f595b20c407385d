//! The ranks that take part in one phase of an algorithm, and the blocks that each owns.

use alloc::sync::Arc;

use crate::planning::schedule::{Blocks, Operand, Source};
use crate::planning::topology::{Placement, Topology};
use crate::types::Form;

type Table<T> = Arc<dyn Fn(u32) -> T + Send + Sync>;

/// Ranks in a fixed order, as one of them sees it. Members are numbered from 0.
#[derive(Clone)]
pub(super) struct Group {
    pub len: u32,
    pub me: u32,
    channel: u8,
    /// Each member's rank, and the form of its contribution to a reduction.
    members: Table<(u32, Form)>,
}

impl Group {
    fn of_ranks(len: u32, me: u32, rank: impl Fn(u32) -> u32 + Send + Sync + 'static) -> Self {
        Self { len, me, channel: 0, members: Arc::new(move |member| (rank(member), Form::Raw)) }
    }

    /// All ranks, in rank order.
    pub fn by_rank(ranks: u32, rank: u32) -> Self {
        Self::of_ranks(ranks, rank, |member| member)
    }

    /// All ranks, host by host, with fast links between neighbours. It starts with `first` and the
    /// rest of that rank's host, so that a chain enters each host once.
    pub fn in_ring(topology: &Topology, rank: u32, first: u32) -> Self {
        Self::in_order(&topology.placement, rank, first, false)
    }

    /// The same, with fast links between members whose numbers differ in one bit.
    pub fn in_cube(topology: &Topology, rank: u32, first: u32) -> Self {
        Self::in_order(&topology.cube, rank, first, true)
    }

    fn in_order(placement: &Arc<Placement>, rank: u32, first: u32, is_cube: bool) -> Self {
        let (ranks, (host, shift)) = (placement.ranks(), placement.locate(first));
        let (start, size) = (placement.starts[host as usize], placement.on(host).len() as u32);
        // Rotating a ring and mirroring a cube both keep neighbours together.
        let moved = move |place: u32, turn: u32| match place < size {
            true if is_cube && size.is_power_of_two() => place ^ shift,
            true => (place + turn) % size,
            false => place,
        };
        let me = moved((placement.position[rank as usize] + ranks - start) % ranks, size - shift);
        let placement = placement.clone();
        Self::of_ranks(ranks, me, move |member| {
            placement.order[((start + moved(member, shift)) % ranks) as usize]
        })
    }

    /// The ranks on the host of `rank`.
    pub fn on_host(placement: &Arc<Placement>, rank: u32) -> Self {
        let ((host, me), placement) = (placement.locate(rank), placement.clone());
        let len = placement.on(host).len() as u32;
        Self::of_ranks(len, me, move |member| placement.on(host)[member as usize])
    }

    /// The rank at local `index` on each host, which represents that host. On a host with fewer
    /// ranks, `index` wraps around.
    pub fn rail(placement: &Arc<Placement>, rank: u32, index: u32) -> Self {
        let (len, me) = (placement.hosts(), placement.host[rank as usize]);
        let placement = placement.clone();
        let member = move |host| {
            let ranks = placement.on(host);
            let form = if ranks.len() == 1 { Form::Raw } else { Form::Partial };
            (ranks[index as usize % ranks.len()], form)
        };
        Self { len, me, channel: 0, members: Arc::new(member) }
    }

    /// The same ring of members, numbered from `first`.
    pub fn starting_at(&self, first: u32) -> Self {
        let (len, members) = (self.len, self.members.clone());
        let members = Arc::new(move |member| members((member + first) % len));
        Self { len, me: (self.me + len - first) % len, channel: self.channel, members }
    }

    /// The same members, on links of their own.
    pub fn on_channel(&self, channel: u8) -> Self {
        Self { channel, ..self.clone() }
    }

    pub fn rank(&self, member: u32) -> u32 {
        (self.members)(member).0
    }

    /// The form of `member`'s contribution to a reduction.
    pub fn form(&self, member: u32) -> Form {
        (self.members)(member).1
    }

    pub fn link(&self, member: u32) -> Operand {
        Operand::Link { peer: self.rank(member), channel: self.channel }
    }

    /// `member`'s contribution to a reduction: at `own` for this rank, else on the link from it.
    pub fn contribution(&self, member: u32, own: Operand) -> Source {
        if member == self.me { own } else { self.link(member) }.holding(self.form(member))
    }

    /// The member `distance` places after this one, wrapping around.
    pub fn ahead(&self, distance: u32) -> u32 {
        (self.me + distance) % self.len
    }

    /// The member `distance` places before this one, wrapping around.
    pub fn behind(&self, distance: u32) -> u32 {
        (self.me + self.len - distance) % self.len
    }

    /// Links to all other members. Each starts with its successor, so that all members
    /// do not send to the same one first.
    pub fn others(&self) -> impl Iterator<Item = Operand> + '_ {
        (1..self.len).map(|distance| self.link(self.ahead(distance)))
    }
}

/// The blocks that one member reduces or distributes.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub blocks: Blocks,
    /// Where this rank has its own value of them, if it has one.
    pub at: Operand,
}

/// Each member's share, if it has one.
#[derive(Clone)]
pub(super) struct Shares(Table<Option<Share>>);

impl Shares {
    pub fn new(share: impl Fn(u32) -> Option<Share> + Send + Sync + 'static) -> Self {
        Self(Arc::new(share))
    }

    /// One block for each member, from `first` on.
    pub fn consecutive(first: u32, at: Operand) -> Self {
        Self::new(move |member| Some(Share { blocks: Blocks::one(first + member), at }))
    }

    /// For each member, the segment of its rank.
    pub fn segments(group: &Group) -> Self {
        let (group, at) = (group.clone(), Operand::Input);
        Self::new(move |member| Some(Share { blocks: Blocks::one(group.rank(member)), at }))
    }

    pub fn of(&self, member: u32) -> Option<Share> {
        (self.0)(member)
    }
}
