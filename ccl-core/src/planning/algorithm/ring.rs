//! Algorithms in which a rank talks only to its two neighbours.

use super::direct::keep_own;
use super::group::{Group, Share, Shares};
use crate::planning::schedule::Operand::{Input, Output};
use crate::planning::schedule::{Blocks, Lane, Operand, Source, Step};
use crate::types::Form::{Final, Partial};

/// Reduces one block per member, from block `first` on, into every output.
pub(super) fn all_reduce(lane: &mut Lane, group: &Group, first: u32, own: Operand) {
    reduce_scatter(lane, group, &Shares::consecutive(first, own), Output.holding(Final));
    all_gather(lane, group, &Shares::consecutive(first, Output));
}

/// Each share starts at its owner's successor, is reduced at every hop, and ends in `result`.
pub(super) fn reduce_scatter(lane: &mut Lane, group: &Group, shares: &Shares, result: Source) {
    reduce_hop(lane, group, shares, 1, result);
    let (ring, parts) = (group.clone(), shares.clone());
    lane.repeat(2..group.len, move |hop, lane| reduce_hop(lane, &ring, &parts, hop, result));
    reduce_hop(lane, group, shares, group.len, result);
}

/// Adds this member's value to the share of the member `distance` places before it, from 1 on.
pub(super) fn reduce_hop(
    lane: &mut Lane,
    group: &Group,
    shares: &Shares,
    distance: u32,
    result: Source,
) {
    let Some(Share { blocks, at }) = shares.of(group.behind(distance)) else { return };
    let (own, previous) = (group.contribution(group.me, at), group.behind(1));
    let next = group.link(group.ahead(1));
    if distance == 1 {
        return lane.push(Step::copy(blocks, own, [next]));
    }
    let form = if distance == 2 { group.form(previous) } else { Partial };
    let to = if distance == group.len { result } else { next.holding(Partial) };
    lane.push(Step::reduce(
        blocks,
        [group.link(previous).holding(form), own],
        [to.operand],
        to.form,
    ));
}

/// Each share goes round from its owner, into every output.
pub(super) fn all_gather(lane: &mut Lane, group: &Group, shares: &Shares) {
    gather_hop(lane, group, shares, 0);
    let (group, shares) = (group.clone(), shares.clone());
    lane.repeat(1..group.len, move |distance, lane| gather_hop(lane, &group, &shares, distance));
}

/// Keeps and passes on the share of the member `distance` places before this one, from 0 on.
pub(super) fn gather_hop(lane: &mut Lane, group: &Group, shares: &Shares, distance: u32) {
    let Some(Share { blocks, at }) = shares.of(group.behind(distance)) else { return };
    let from = if distance == 0 { at } else { group.link(group.behind(1)) };
    let output = (from != Output).then_some(Output);
    let onward = (distance + 1 < group.len).then(|| group.link(group.ahead(1)));
    lane.push(Step::copy(blocks, from.holding(Final), output.into_iter().chain(onward)));
}

/// Segments move down the chain to member 0, nearest first.
pub(super) fn gather(lane: &mut Lane, group: &Group) {
    let from = group.link(group.ahead(1));
    let to = if group.me == 0 { Output } else { group.link(group.me - 1) };
    lane.push(Step::deliver(Blocks::one(group.rank(group.me)), Input, to));
    let group = group.clone();
    lane.repeat(group.me + 1..group.len, move |member, lane| {
        lane.push(Step::deliver(Blocks::one(group.rank(member)), from, to));
    });
}

/// Segments move up the chain from member 0, farthest first.
pub(super) fn scatter(lane: &mut Lane, group: &Group) {
    let from = if group.me == 0 { Input } else { group.link(group.me - 1) };
    let (to, chain) = (group.link(group.ahead(1)), group.clone());
    lane.repeat(1..group.len - group.me, move |index, lane| {
        lane.push(Step::deliver(Blocks::one(chain.rank(chain.len - index)), from, to));
    });
    match group.me {
        0 => keep_own(lane, group),
        me => lane.push(Step::deliver(Blocks::one(group.rank(me)), from, Output)),
    }
}
