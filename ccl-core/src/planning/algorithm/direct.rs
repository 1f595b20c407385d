//! Algorithms in which every value goes straight to the rank that needs it.

use super::group::{Group, Share, Shares};
use crate::planning::schedule::Operand::{Input, Output};
use crate::planning::schedule::{Blocks, Lane, Operand, Source, Step};
use crate::types::Form::Final;

/// Every member reduces all of `block`.
pub(super) fn all_reduce(lane: &mut Lane, group: &Group, block: u32, own: Operand) {
    let blocks = Blocks::one(block);
    lane.push(Step::copy(blocks, group.contribution(group.me, own), group.others()));
    lane.push(Step::reduce(blocks, contributions(group, own), [Output], Final));
}

/// Each member reduces one block, from `first` on, and sends the result to all.
pub(super) fn all_reduce_in_parts(lane: &mut Lane, group: &Group, first: u32, own: Operand) {
    reduce_scatter(lane, group, &Shares::consecutive(first, own), Output.holding(Final));
    all_gather(lane, group, &Shares::consecutive(first, Output));
}

/// `root` reduces everything.
pub(super) fn reduce(lane: &mut Lane, group: &Group, root: u32) {
    let whole = Share { blocks: Blocks::one(0), at: Input };
    let shares = Shares::new(move |member| (member == root).then_some(whole));
    reduce_scatter(lane, group, &shares, Output.holding(Final));
}

/// Each member reduces one part, and sends it to `root`.
pub(super) fn reduce_in_parts(lane: &mut Lane, group: &Group, root: u32) {
    let parts = Shares::consecutive(0, Input);
    let to = if group.me == root { Output } else { group.link(root) };
    reduce_scatter(lane, group, &parts, to.holding(Final));
    if group.me == root {
        collect(lane, group, &parts);
    }
}

/// Member 0 sends each other member one part to pass on, and its own part to all.
pub(super) fn broadcast_in_parts(lane: &mut Lane, group: &Group) {
    let (own, parts) = (Blocks::one(group.me), Shares::consecutive(0, Input));
    if group.me == 0 {
        distribute(lane, group, &parts);
        lane.push(Step::copy(
            own,
            Input.holding(Final),
            [Output].into_iter().chain(group.others()),
        ));
        lane.repeat(1..group.len, |part, lane| {
            lane.push(Step::deliver(Blocks::one(part), Input, Output));
        });
    } else {
        let root = group.link(0);
        let destinations = [Output].into_iter().chain(group.others().filter(|&to| to != root));
        lane.push(Step::copy(own, root.holding(Final), destinations));
        collect(lane, group, &parts);
    }
}

/// Leaves each member's share, reduced in member order, at `result`.
pub(super) fn reduce_scatter(lane: &mut Lane, group: &Group, shares: &Shares, result: Source) {
    let (peers, theirs) = (group.clone(), shares.clone());
    lane.repeat(1..group.len, move |distance, lane| {
        let member = peers.ahead(distance);
        if let Some(Share { blocks, at }) = theirs.of(member) {
            lane.push(Step::copy(blocks, peers.contribution(peers.me, at), [peers.link(member)]));
        }
    });
    if let Some(Share { blocks, at }) = shares.of(group.me) {
        lane.push(Step::reduce(blocks, contributions(group, at), [result.operand], result.form));
    }
}

/// Puts every member's share in every output.
pub(super) fn all_gather(lane: &mut Lane, group: &Group, shares: &Shares) {
    if let Some(Share { blocks, at }) = shares.of(group.me) {
        let output = (at != Output).then_some(Output);
        lane.push(Step::copy(blocks, at.holding(Final), output.into_iter().chain(group.others())));
    }
    collect(lane, group, shares);
}

/// Receives the other members' shares into the output.
pub(super) fn collect(lane: &mut Lane, group: &Group, shares: &Shares) {
    let (group, shares) = (group.clone(), shares.clone());
    lane.repeat(1..group.len, move |distance, lane| {
        let member = group.behind(distance);
        if let Some(share) = shares.of(member) {
            lane.push(Step::deliver(share.blocks, group.link(member), Output));
        }
    });
}

/// Sends the other members their shares.
pub(super) fn distribute(lane: &mut Lane, group: &Group, shares: &Shares) {
    let (group, shares) = (group.clone(), shares.clone());
    lane.repeat(1..group.len, move |distance, lane| {
        let member = group.ahead(distance);
        if let Some(Share { blocks, at }) = shares.of(member) {
            lane.push(Step::deliver(blocks, at, group.link(member)));
        }
    });
}

/// Member 0 receives every segment.
pub(super) fn gather(lane: &mut Lane, group: &Group) {
    if group.me == 0 {
        keep_own(lane, group);
        collect(lane, group, &Shares::segments(group));
    } else {
        lane.push(Step::deliver(Blocks::one(group.rank(group.me)), Input, group.link(0)));
    }
}

/// Member 0 sends every segment.
pub(super) fn scatter(lane: &mut Lane, group: &Group) {
    if group.me == 0 {
        distribute(lane, group, &Shares::segments(group));
        keep_own(lane, group);
    } else {
        lane.push(Step::deliver(Blocks::one(group.rank(group.me)), group.link(0), Output));
    }
}

/// Sends to all, then receives from all.
pub(super) fn all_to_all(lane: &mut Lane, group: &Group) {
    let segments = Shares::segments(group);
    distribute(lane, group, &segments);
    keep_own(lane, group);
    collect(lane, group, &segments);
}

/// Swaps segments with one partner at a time. Partners are mutual, so in place a segment has left
/// before its replacement arrives.
pub(super) fn pairwise(lane: &mut Lane, group: &Group) {
    let group = group.clone();
    lane.repeat(0..group.len, move |turn, lane| {
        let partner = (turn + group.len - group.me) % group.len;
        if partner == group.me {
            return keep_own(lane, &group);
        }
        let blocks = Blocks::one(group.rank(partner));
        lane.push(Step::deliver(blocks, Input, group.link(partner)));
        lane.push(Step::deliver(blocks, group.link(partner), Output));
    });
}

/// Copies this rank's segment from its input to its output.
pub(super) fn keep_own(lane: &mut Lane, group: &Group) {
    lane.push(Step::deliver(Blocks::one(group.rank(group.me)), Input, Output));
}

pub(super) fn contributions(group: &Group, own: Operand) -> impl Iterator<Item = Source> + '_ {
    (0..group.len).map(move |member| group.contribution(member, own))
}
