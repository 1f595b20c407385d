//! Algorithms that send values up or down a spanning tree.

use smallvec::SmallVec;

use super::direct::keep_own;
use super::group::Group;
use crate::planning::schedule::Operand::{Input, Output, Scratch};
use crate::planning::schedule::{Blocks, Lane, Operand, Source, Step};
use crate::types::Form::{Final, Partial};

/// A spanning tree over the members of a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tree {
    /// Member 0 is everybody's parent.
    Star,
    /// Each member is the parent of the next.
    Chain,
    /// A member's parent is its number without the lowest bit.
    Binomial,
    /// A search tree in which even members are leaves. Shifted by one member, it has the other
    /// half as leaves, so two such trees load all members evenly.
    Binary,
}

impl Tree {
    pub fn parent(self, member: u32, len: u32) -> Option<u32> {
        match self {
            Self::Binary => {
                let mut node = member + 1;
                while node != 1 << len.ilog2() {
                    let bit = lowest_bit(node);
                    node = (node ^ bit) | bit << 1;
                    if node <= len {
                        return Some(node - 1);
                    }
                }
                None
            }
            _ if member == 0 => None,
            Self::Star => Some(0),
            Self::Chain => Some(member - 1),
            Self::Binomial => Some(member - lowest_bit(member)),
        }
    }

    /// In ascending order.
    fn children(self, member: u32, len: u32) -> SmallVec<[u32; 8]> {
        match self {
            Self::Star => (1..if member == 0 { len } else { 0 }).collect(),
            Self::Chain => (member + 1..len).take(1).collect(),
            Self::Binomial => {
                powers_below(subtree(member, len)).map(|offset| member + offset).collect()
            }
            Self::Binary => {
                let offsets = || powers_below(lowest_bit(member + 1));
                let left = offsets().next_back().map(|offset| member - offset);
                let right = offsets().map(|offset| member + offset).rfind(|&child| child < len);
                left.into_iter().chain(right).collect()
            }
        }
    }

    /// Reduces every member's value at `own` into the root's `result`.
    pub fn reduce(
        self,
        lane: &mut Lane,
        group: &Group,
        blocks: Blocks,
        own: Operand,
        result: Source,
    ) {
        let from_child = |&child: &u32| {
            let is_leaf = self.children(child, group.len).is_empty();
            group.link(child).holding(if is_leaf { group.form(child) } else { Partial })
        };
        let (own, children) =
            (group.contribution(group.me, own), self.children(group.me, group.len));
        let form = if children.is_empty() { own.form } else { Partial };
        let to = self.parent(group.me, group.len).map_or(result, |to| group.link(to).holding(form));
        let sources = [own].into_iter().chain(children.iter().map(from_child));
        lane.push(Step::reduce(blocks, sources, [to.operand], to.form));
    }

    /// Copies the root's value at `own` to every output.
    pub fn broadcast(self, lane: &mut Lane, group: &Group, blocks: Blocks, own: Operand) {
        let from = self.parent(group.me, group.len).map_or(own, |parent| group.link(parent));
        // The last child has the deepest subtree, so it is served first.
        let children = self.children(group.me, group.len).into_iter().rev();
        let output = (from != Output).then_some(Output);
        let destinations = output.into_iter().chain(children.map(|child| group.link(child)));
        let step = Step::copy(blocks, from.holding(Final), destinations);
        if !step.destinations.is_empty() {
            lane.push(step);
        }
    }

    /// Reduces to the root and broadcasts from it, in one lane.
    pub fn all_reduce(self, lane: &mut Lane, group: &Group, blocks: Blocks, own: Operand) {
        self.reduce(lane, group, blocks, own, Output.holding(Final));
        self.broadcast(lane, group, blocks, Output);
    }
}

/// One of the two trees of a double binary tree.
pub(super) fn half_of_double(group: &Group, half: u32) -> Group {
    group.starting_at(half).on_channel(half as u8)
}

/// Runs `up` and `down` in separate lanes, so that later chunks are reduced while earlier ones are
/// broadcast. A root keeps both in one lane, as its broadcast reads its own result.
pub(super) fn both_ways(
    is_root: bool,
    up: impl FnOnce(&mut Lane),
    down: impl FnOnce(&mut Lane),
) -> [Lane; 2] {
    let mut lanes = [Lane::default(), Lane::default()];
    up(&mut lanes[0]);
    down(&mut lanes[usize::from(!is_root)]);
    lanes
}

/// Each of two binary trees reduces and broadcasts one block.
pub(super) fn double_all_reduce(group: &Group) -> impl Iterator<Item = Lane> + '_ {
    (0..2).flat_map(|half| {
        let (group, blocks) = (half_of_double(group, half), Blocks::one(half));
        both_ways(
            Tree::Binary.parent(group.me, group.len).is_none(),
            |lane| Tree::Binary.reduce(lane, &group, blocks, Input, Output.holding(Final)),
            |lane| Tree::Binary.broadcast(lane, &group, blocks, Output),
        )
    })
}

/// Gathers up a binomial tree, whose members must be in rank order from the root on.
pub(super) fn binomial_gather(lane: &mut Lane, group: &Group) {
    let (me, children) = (group.me, Tree::Binomial.children(group.me, group.len));
    let parent = Tree::Binomial.parent(me, group.len).map(|parent| group.link(parent));
    let place = |member| if me == 0 { Output } else { Scratch(member - me) };
    let own = parent.filter(|_| children.is_empty()).unwrap_or(place(me));
    lane.push(Step::deliver(Blocks::one(group.rank(me)), Input, own));
    for &child in &children {
        lane.push(Step::deliver(segments_under(group, child), group.link(child), place(child)));
    }
    if let Some(parent) = parent.filter(|_| !children.is_empty()) {
        lane.push(Step::deliver(segments_under(group, me), place(me), parent));
    }
}

/// Scatters down a binomial tree, whose members must be in rank order from the root on.
pub(super) fn binomial_scatter(lane: &mut Lane, group: &Group) {
    let (me, children) = (group.me, Tree::Binomial.children(group.me, group.len));
    let place = |member| if me == 0 { Input } else { Scratch(member - me) };
    if let Some(parent) = Tree::Binomial.parent(me, group.len) {
        let to = if children.is_empty() { Output } else { place(me) };
        lane.push(Step::deliver(segments_under(group, me), group.link(parent), to));
    }
    for &child in children.iter().rev() {
        lane.push(Step::deliver(segments_under(group, child), place(child), group.link(child)));
    }
    if me == 0 {
        keep_own(lane, group);
    } else if !children.is_empty() {
        lane.push(Step::deliver(Blocks::one(group.rank(me)), place(me), Output));
    }
}

fn segments_under(group: &Group, member: u32) -> Blocks {
    Blocks { first: group.rank(member), span: subtree(member, group.len) }
}

/// The size of a member's binomial subtree, which holds the members that follow it.
fn subtree(member: u32, len: u32) -> u32 {
    if member == 0 { len } else { lowest_bit(member).min(len - member) }
}

fn lowest_bit(number: u32) -> u32 {
    1 << number.trailing_zeros()
}

/// 1, 2, 4 and so on, below `limit`.
pub(crate) fn powers_below(limit: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..limit.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}
