//! Checks on links whose ends are both open.

use std::vec::Vec;
use std::{format, slice, vec};

use super::flow::Flow;
use super::rig::Rig;
use super::{Checked, Suite, ensure};
use crate::types::MIN_LINK_DEPTH;

/// A link that takes this much, with nothing released, counts as unbounded.
const UNBOUNDED_BYTES: usize = 256 << 20;

/// `count` lengths of all magnitudes up to `limit`, in no order.
pub fn mixed_sizes(count: usize, limit: usize) -> Vec<usize> {
    let size = |index: usize| (index * 2_654_435_761 % (limit + 1)) >> (index * 7 % 20);
    (0..count).map(size).collect()
}

/// Zero, `limit`, and each power of two with its neighbours.
pub fn edge_sizes(limit: usize) -> Vec<usize> {
    let around = |bit: u32| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1];
    let edges = (0..=limit.ilog2()).flat_map(around).filter(|&size| size < limit);
    (0..=130).chain(edges).chain([limit - 1, limit, 0, limit]).collect()
}

fn both_ways(suite: &Suite, zero_copy: bool, sizes: impl Fn(usize) -> Vec<usize>) -> Checked {
    let mut rig = Rig::new(suite, 2)?;
    let sizes = sizes(rig.limit()?);
    rig.add(Flow::new(0, 1, 0, sizes.iter().rev().copied().collect()).zero_copy(zero_copy));
    rig.add(Flow::new(1, 0, 0, sizes).zero_copy(zero_copy));
    rig.finish()
}

pub fn order(suite: &Suite) -> Checked {
    both_ways(suite, false, |limit| mixed_sizes(3000, limit.min(16 << 10)))
}

pub fn sizes(suite: &Suite) -> Checked {
    both_ways(suite, false, edge_sizes)
}

pub fn callers_memory(suite: &Suite) -> Checked {
    both_ways(suite, true, |limit| {
        [edge_sizes(limit), vec![limit; 8], mixed_sizes(100, limit)].concat()
    })
}

/// Sends on `flow`, whose receiver takes nothing, until there is no more room.
pub fn fill(rig: &mut Rig, flow: usize) -> Checked {
    let send = |rig: &mut Rig| Ok(rig.send(flow)?);
    while rig.for_a_while(send)? {}
    Ok(())
}

pub fn back_pressure(suite: &Suite) -> Checked {
    let mut rig = Rig::new(suite, 2)?;
    let limit = rig.limit()?;
    rig.establish(0, 1, 0)?;
    for (from, to) in [(0, 1), (1, 0)] {
        let flow = rig.add(Flow::new(from, to, 0, vec![limit; UNBOUNDED_BYTES / limit]));
        for depth in 0..MIN_LINK_DEPTH {
            let message = format!("a link took {depth} messages, and must take {MIN_LINK_DEPTH}");
            rig.until(&message, |rig| Ok(rig.send(flow)?))?;
        }
        fill(&mut rig, flow)?;
        let flow = &mut rig.flows[flow];
        ensure!(
            !flow.all_sent(),
            "a link took {} MiB that nobody received; reserve must answer None when it is full",
            UNBOUNDED_BYTES >> 20
        );
        flow.sizes.truncate(flow.sent + MIN_LINK_DEPTH);
    }
    rig.finish()
}

/// Links between all pairs of three ranks stay apart, and a full one holds up no other.
pub fn channels(suite: &Suite) -> Checked {
    let mut rig = Rig::new(suite, 3)?;
    let limit = rig.limit()?;
    rig.establish(0, 1, 2)?;
    let full = rig.add(Flow::new(0, 1, 2, vec![limit; UNBOUNDED_BYTES / limit]));
    fill(&mut rig, full)?;
    let mut full = rig.flows.remove(full);
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        for channel in [0, 1, u8::MAX] {
            rig.add(Flow::new(from, to, channel, mixed_sizes(20, limit)));
        }
    }
    rig.finish()?;
    full.sizes.truncate(full.sent);
    rig.add(full);
    rig.finish()
}

/// A reserved slot and an unreleased arrival stay as they are while other links open and work.
pub fn slots_and_arrivals(suite: &Suite) -> Checked {
    const LEN: usize = 1000;
    let mut rig = Rig::new(suite, 2)?;
    let limit = rig.limit()?;
    let inward = rig.add(Flow::new(1, 0, 0, vec![LEN, LEN]));
    let link = rig.link(0, 1, 0)?;
    let (mut slot, mut arrival) = (None, None);
    rig.until("a new link gave no slot or no message", |rig| {
        rig.send(inward)?;
        slot = rig.transport(0).reserve(link, LEN)?;
        // SAFETY: there is no target.
        arrival = unsafe { rig.transport(0).receive(link, None) }?;
        Ok(slot.is_some() && arrival.is_some())
    })?;
    let (slot, arrival) = slot.zip(arrival).expect("both were awaited");
    rig.for_a_while(|rig| Ok(rig.send(inward)? || rig.flows[inward].all_sent()))?;
    let inward = rig.flows.remove(inward);
    let written = inward.payload(1);
    // SAFETY: the slot has room for `LEN` bytes.
    unsafe { slot.as_ptr().copy_from_nonoverlapping(written.as_ptr(), LEN) };

    for channel in 1..10 {
        rig.add(Flow::new(0, 1, channel, mixed_sizes(10, limit)));
        rig.add(Flow::new(1, 0, channel, mixed_sizes(10, limit)));
    }
    rig.finish()?;

    let again = rig.transport(0).reserve(link, LEN)?;
    ensure!(again == Some(slot), "reserve gave another slot for a message that was not yet sent");
    // SAFETY: the slot is still reserved and was filled above.
    let kept = unsafe { slice::from_raw_parts(slot.as_ptr(), LEN) } == written;
    ensure!(kept, "a reserved slot changed while other links were in use");
    // SAFETY: the arrival has not been released.
    let payload = unsafe { slice::from_raw_parts(arrival.data, arrival.len) };
    inward.verify(arrival.signature, payload)?;
    // SAFETY: there is no target.
    let again = unsafe { rig.transport(0).receive(link, None) }?;
    ensure!(
        again.is_some_and(|again| again.signature == arrival.signature),
        "receive must return the same message until it is released"
    );
    Ok(())
}
