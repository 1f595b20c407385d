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
    let (len, passing) = (group.len, group.link(group.ahead(1)).holding(Partial));
    if let Some(Share { blocks, at }) = shares.of(group.behind(1)) {
        lane.push(Step::copy(blocks, group.contribution(group.me, at), [passing.operand]));
    }
    let (group, shares) = (group.clone(), shares.clone());
    let add = move |distance, lane: &mut Lane, to: Source| {
        let Some(Share { blocks, at }) = shares.of(group.behind(distance)) else { return };
        let previous = group.behind(1);
        let form = if distance == 2 { group.form(previous) } else { Partial };
        let sources = [group.link(previous).holding(form), group.contribution(group.me, at)];
        lane.push(Step::reduce(blocks, sources, [to.operand], to.form));
    };
    let pass_on = add.clone();
    lane.repeat(2..len, move |distance, lane| pass_on(distance, lane, passing));
    add(len, lane, result);
}

/// Each share goes round from its owner, into every output.
pub(super) fn all_gather(lane: &mut Lane, group: &Group, shares: &Shares) {
    let (previous, next) = (group.link(group.behind(1)), group.link(group.ahead(1)));
    if let Some(Share { blocks, at }) = shares.of(group.me) {
        let output = (at != Output).then_some(Output);
        lane.push(Step::copy(blocks, at.holding(Final), output.into_iter().chain([next])));
    }
    let (group, shares) = (group.clone(), shares.clone());
    lane.repeat(1..group.len, move |distance, lane| {
        let Some(share) = shares.of(group.behind(distance)) else { return };
        let onward = (distance + 1 < group.len).then_some(next);
        let destinations = [Output].into_iter().chain(onward);
        lane.push(Step::copy(share.blocks, previous.holding(Final), destinations));
    });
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
