//! Bruck's algorithm, for any number of ranks: the distance to the partner doubles in each step.
//! Messages hold runs of segments, so the group must be in rank order.

use super::direct::keep_own;
use super::group::Group;
use super::tree::powers_below;
use crate::planning::schedule::Operand::{Input, Output, Scratch};
use crate::planning::schedule::{Blocks, Lane, Step};
use crate::types::Form::{Final, Partial, Raw};

pub(super) fn all_gather(lane: &mut Lane, group: &Group) {
    keep_own(lane, group);
    for distance in powers_below(group.len) {
        let (span, from) = (distance.min(group.len - distance), group.ahead(distance));
        let to = group.link(group.behind(distance));
        lane.push(Step::deliver(Blocks { first: group.me, span }, Output, to));
        lane.push(Step::deliver(Blocks { first: from, span }, group.link(from), Output));
    }
}

/// The all-gather run backwards. Scratch slot `k` sums the segment `k` places after this rank's.
pub(super) fn reduce_scatter(lane: &mut Lane, group: &Group) {
    let mut summed = 0_u32;
    for distance in powers_below(group.len).rev() {
        let count = distance.min(group.len - distance);
        let value = |offset| match offset < summed {
            true => Scratch(offset).holding(Partial),
            false => Input.holding(Raw),
        };
        // A step has one form for each source, so runs are cut where either end's form changes.
        let cut = if summed > distance { summed - distance } else { summed }.min(count);
        let runs = [0..cut, cut..count].into_iter().filter(|run| !run.is_empty());
        for run in runs.clone() {
            let blocks =
                Blocks { first: group.ahead(distance + run.start), span: run.len() as u32 };
            let to = group.link(group.ahead(distance));
            lane.push(Step::copy(blocks, value(distance + run.start), [to]));
        }
        for run in runs {
            let blocks = Blocks { first: group.ahead(run.start), span: run.len() as u32 };
            let theirs =
                group.link(group.behind(distance)).holding(value(distance + run.start).form);
            let (to, result) =
                if distance == 1 { (Output, Final) } else { (Scratch(run.start), Partial) };
            lane.push(Step::reduce(blocks, [value(run.start), theirs], [to], result));
        }
        summed = count;
    }
}
