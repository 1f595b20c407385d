//! Recursive doubling and halving: exchanges along the edges of a hypercube.

use super::group::Group;
use super::tree::powers_below;
use crate::planning::schedule::Operand::Output;
use crate::planning::schedule::{Blocks, Lane, Operand, Source, Step};
use crate::types::Form;
use crate::types::Form::{Final, Partial};

/// The corners of the largest hypercube that `members` can fill.
pub(crate) fn corners(members: u32) -> u32 {
    1 << members.ilog2()
}

/// Partners swap and reduce the whole block, in every dimension.
pub(super) fn doubling(lane: &mut Lane, group: &Group, block: u32, own: Operand) {
    let blocks = Blocks::one(block);
    with_cube(lane, group, &[blocks], own, |lane, cube| {
        for bit in powers_below(cube.corners) {
            cube.exchange(lane, bit, blocks, blocks);
        }
    });
}

/// A reduce-scatter by recursive halving, then an all-gather by recursive doubling. It covers one
/// block per corner, from `first` on. The nearest partners exchange the most data.
pub(super) fn halving(lane: &mut Lane, group: &Group, first: u32, own: Operand) {
    let span = corners(group.len) / 2;
    let halves = [first, first + span].map(|first| Blocks { first, span });
    with_cube(lane, group, &halves, own, |lane, cube| {
        let corners = cube.corners;
        // What a corner is left with, once it has split along `bit`.
        let kept = |corner: u32, bit: u32| {
            let span = corners / bit / 2;
            let offset = corner.reverse_bits() >> (u32::BITS - corners.ilog2());
            Blocks { first: first + offset / span * span, span }
        };
        for bit in powers_below(corners) {
            cube.exchange(lane, bit, kept(cube.me ^ bit, bit), kept(cube.me, bit));
        }
        for bit in powers_below(corners).rev() {
            let link = group.link(cube.member(cube.me ^ bit));
            lane.push(Step::deliver(kept(cube.me, bit), Output, link));
            lane.push(Step::deliver(kept(cube.me ^ bit, bit), link, Output));
        }
    });
}

/// The members that sit at the corners of a hypercube. Each of the first `pairs` corners stands
/// for two neighbouring members.
struct Cube<'a> {
    group: &'a Group,
    corners: u32,
    pairs: u32,
    me: u32,
    own: Operand,
}

/// Runs `body` on the corners. A spare member gives `pieces` to its corner, and gets the result.
fn with_cube(
    lane: &mut Lane,
    group: &Group,
    pieces: &[Blocks],
    own: Operand,
    body: impl FnOnce(&mut Lane, &Cube),
) {
    let corners = corners(group.len);
    let pairs = group.len - corners;
    if group.me >= 2 * pairs {
        return body(lane, &Cube { group, corners, pairs, me: group.me - pairs, own });
    }
    let both = [group.me & !1, group.me | 1].map(|member| group.contribution(member, own));
    let partner = group.link(group.me ^ 1);
    if group.me % 2 == 1 {
        pieces.iter().for_each(|&blocks| lane.push(Step::copy(blocks, both[1], [partner])));
        pieces.iter().for_each(|&blocks| lane.push(Step::deliver(blocks, partner, Output)));
    } else {
        pieces.iter().for_each(|&blocks| lane.push(Step::reduce(blocks, both, [Output], Partial)));
        body(lane, &Cube { group, corners, pairs, me: group.me / 2, own: Output });
        pieces.iter().for_each(|&blocks| lane.push(Step::deliver(blocks, Output, partner)));
    }
}

impl Cube<'_> {
    fn member(&self, corner: u32) -> u32 {
        corner + corner.min(self.pairs)
    }

    /// The value of `corner` before the exchange along `bit`.
    fn value(&self, corner: u32, bit: u32) -> Source {
        let member = self.member(corner);
        let fresh = bit == 1 && corner >= self.pairs;
        let form: Form = if fresh { self.group.form(member) } else { Partial };
        let own = if bit == 1 { self.own } else { Output };
        if corner == self.me { own } else { self.group.link(member) }.holding(form)
    }

    /// Both partners put the lower corner first, so that they get the same bits.
    fn exchange(&self, lane: &mut Lane, bit: u32, give: Blocks, keep: Blocks) {
        let partner = self.group.link(self.member(self.me ^ bit));
        lane.push(Step::copy(give, self.value(self.me, bit), [partner]));
        let sources = [self.me & !bit, self.me | bit].map(|corner| self.value(corner, bit));
        let result = if bit * 2 == self.corners { Final } else { Partial };
        lane.push(Step::reduce(keep, sources, [Output], result));
    }
}
