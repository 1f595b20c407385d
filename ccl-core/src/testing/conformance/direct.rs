//! Checks on direct links, in host memory.

use std::string::ToString;
use std::vec::Vec;
use std::{format, vec};

use super::closing::leaves_nothing;
use super::delivery::{edge_sizes, mixed_sizes};
use super::direct_flow::{DirectFlow, Pool};
use super::flow::Flow;
use super::rig::{Rig, names_peer};
use super::{Checked, Outcome, Suite, ensure, fail};
use crate::transport::{DIRECT_DEPTH, MIN_MESSAGE_LIMIT};

/// Caps messages, since all the memory for them is registered.
const LARGEST_MESSAGE: usize = 1 << 20;
const BOTH_WAYS: [(usize, usize); 2] = [(0, 1), (1, 0)];

/// A rig, and the longest message to send on it.
fn open(suite: &Suite, size: usize) -> Checked<(Rig, usize)> {
    let mut rig = Rig::new(suite, size)?;
    let addresses = rig.addresses.clone();
    let limit = match BOTH_WAYS.map(|(rank, peer)| rig.transport(rank).direct(&addresses[peer])) {
        [None, None] => {
            return Err(Outcome::Skipped("the transport has no direct links".to_string()));
        }
        [Some(one), Some(other)] => one.max_message.min(other.max_message),
        _ => fail!("the ends of a link disagree on whether there are direct links"),
    };
    ensure!(limit >= MIN_MESSAGE_LIMIT, "max_message of direct links is below {MIN_MESSAGE_LIMIT}");
    Ok((rig, limit.min(LARGEST_MESSAGE)))
}

/// Registers the flow's memory, so it comes before any link is opened. Empty messages get one byte.
fn add(rig: &mut Rig, mut flow: Flow) -> Checked<&mut DirectFlow> {
    flow.sizes.iter_mut().for_each(|size| *size = (*size).max(1));
    let slot_len = flow.sizes.iter().copied().fold(MIN_MESSAGE_LIMIT, usize::max);
    let source = Pool::register(rig.transport(flow.from), slot_len)?;
    let target = Pool::register(rig.transport(flow.to), slot_len)?;
    rig.direct_flows.push(DirectFlow::new(flow, slot_len, source, target));
    Ok(rig.direct_flows.last_mut().expect("it was just added"))
}

fn both_ways(suite: &Suite, sizes: impl Fn(usize) -> Vec<usize>) -> Checked<Rig> {
    let (mut rig, limit) = open(suite, 2)?;
    add(&mut rig, Flow::new(0, 1, 0, sizes(limit).into_iter().rev().collect()))?;
    add(&mut rig, Flow::new(1, 0, 0, sizes(limit)))?;
    Ok(rig)
}

pub fn description(suite: &Suite) -> Checked {
    let (mut rig, _) = open(suite, 2)?;
    Pool::register(rig.transport(0), 1)?;
    // Any answer will do for a damaged address, but not a panic.
    let address = rig.addresses[1].clone();
    for len in 0..address.len() {
        rig.transport(0).direct(&address[..len]);
        rig.transport(0).direct(&vec![0xff; len]);
    }
    Ok(())
}

pub fn order(suite: &Suite) -> Checked {
    let mut rig = both_ways(suite, |_| mixed_sizes(2000, MIN_MESSAGE_LIMIT))?;
    // Any message fits any receive, so one that is out of order is reported as that.
    rig.direct_flows.iter_mut().for_each(|flow| flow.capacities.fill(MIN_MESSAGE_LIMIT));
    rig.finish()
}

pub fn sizes(suite: &Suite) -> Checked {
    both_ways(suite, edge_sizes)?.finish()
}

/// Links between all pairs of three ranks stay apart, also from a link that is not direct.
pub fn channels(suite: &Suite) -> Checked {
    let (mut rig, _) = open(suite, 3)?;
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        for channel in [0, 7] {
            add(&mut rig, Flow::new(from, to, channel, mixed_sizes(20, MIN_MESSAGE_LIMIT)))?;
        }
    }
    rig.add(Flow::new(0, 1, 1, mixed_sizes(20, MIN_MESSAGE_LIMIT)));
    rig.finish()
}

/// Both directions take their receives and sends at once, before any is tested.
pub fn depth(suite: &Suite) -> Checked {
    let mut rig = both_ways(suite, |limit| vec![limit; DIRECT_DEPTH])?;
    rig.until(&format!("a link does not take {DIRECT_DEPTH} receives at once"), |rig| {
        for (index, (_, to)) in BOTH_WAYS.into_iter().enumerate() {
            rig.at_direct_end(to, index, DirectFlow::post_receives)?;
        }
        Ok(rig.direct_flows.iter().all(|flow| flow.posted_receives == DIRECT_DEPTH))
    })?;
    rig.until(&format!("a link does not take {DIRECT_DEPTH} sends at once"), |rig| {
        for (index, (from, _)) in BOTH_WAYS.into_iter().enumerate() {
            rig.at_direct_end(from, index, DirectFlow::post_sends)?;
        }
        Ok(rig.direct_flows.iter().all(|flow| flow.posted_sends == DIRECT_DEPTH))
    })?;
    rig.finish()
}

/// A send that comes before its receive is refused, or completes without it. It arrives later.
pub fn early_send(suite: &Suite) -> Checked {
    for (from, to) in BOTH_WAYS {
        let (mut rig, limit) = open(suite, 2)?;
        let flow = add(&mut rig, Flow::new(from, to, 0, [8, 8, limit].repeat(DIRECT_DEPTH)))?;
        let later = flow.capacities.split_off(1);
        rig.until("the first message on a link never arrives", |rig| {
            rig.work(from)?;
            rig.work(to)?;
            Ok(rig.direct_flows[0].flow.received == 1)
        })?;
        while rig.for_a_while(|rig| rig.work(from))? {}
        rig.until(
            "post_send took a message that then waits for its receive to be posted",
            |rig| {
                rig.work(from)?;
                Ok(rig.direct_flows[0].flow.sent == rig.direct_flows[0].posted_sends)
            },
        )?;
        rig.direct_flows[0].capacities.extend(later);
        rig.finish()?;
    }
    Ok(())
}

/// Either rank may come first, to send or to receive, while the other works or makes no calls.
pub fn late_connect(suite: &Suite) -> Checked {
    for (early, late) in BOTH_WAYS {
        for (sends, frozen) in [(true, true), (true, false), (false, true), (false, false)] {
            let (mut rig, limit) = open(suite, 2)?;
            let (from, to) = if sends { (early, late) } else { (late, early) };
            add(&mut rig, Flow::new(from, to, 1, mixed_sizes(12, limit)))?;
            rig.finish_after_head_start(early, frozen.then_some(late))?;
        }
    }
    Ok(())
}

/// A link that the peer never opens gets ready, and neither fails nor holds up others.
pub fn readiness(suite: &Suite) -> Checked {
    let mut rig = both_ways(suite, |_| vec![8])?;
    for (rank, peer) in BOTH_WAYS {
        rig.until("is_ready stays false while the peer does not connect", |rig| {
            Ok(rig.direct_link(rank, peer, 1 + rank as u8)?.is_some())
        })?;
    }
    rig.finish()
}

/// A rank of another job, which has our addresses but not our secret, cannot take a link.
pub fn secret(suite: &Suite) -> Checked {
    for (victim, copied) in BOTH_WAYS {
        let (mut rig, mut other_job) = (open(suite, 2)?.0, open(suite, 2)?.0);
        add(&mut rig, Flow::new(copied, victim, 0, vec![7]))?;
        add(&mut other_job, Flow::new(copied, victim, 0, vec![13]))?;
        other_job.addresses[victim] = rig.addresses[victim].clone();
        let mut is_trying = other_job.transport(copied).direct(&rig.addresses[victim]).is_some();
        rig.for_a_while(|rig| {
            // The other job's rank is expected to get an error.
            is_trying = is_trying && other_job.work(copied).is_ok();
            match rig.work_direct(victim, 0) {
                Ok(Ok(_)) => Ok(false),
                _ => fail!("a rank with another secret took a link; admit links by their Ticket"),
            }
        })?;
        rig.finish()?;
    }
    Ok(())
}

/// A message that is longer than its receive fails the link at one end or both, and stays inside.
pub fn overflow(suite: &Suite) -> Checked {
    const CAPACITY: usize = 100;
    for ((from, to), len) in BOTH_WAYS.into_iter().zip([CAPACITY + 1, MIN_MESSAGE_LIMIT]) {
        let (mut rig, _) = open(suite, 2)?;
        add(&mut rig, Flow::new(from, to, 0, vec![len]))?.capacities = vec![CAPACITY];
        rig.until("a message that is longer than its receive gives no error", |rig| {
            for (rank, peer) in [(from, to), (to, from)] {
                if let Err(error) = rig.work_direct(rank, 0)? {
                    return names_peer(&error, peer).map(|()| true);
                }
            }
            Ok(false)
        })?;
        rig.for_a_while(|rig| rig.work_direct(to, 0).map(|_| false))?;
        rig.close(to);
        let is_inside = rig.direct_flows[0].target.is_untouched_beyond(CAPACITY);
        ensure!(is_inside, "a message that is longer than its receive was written outside it");
    }
    Ok(())
}

/// Completed sends outlive their sender. The receive after them then fails, and stays failed.
pub fn close(suite: &Suite) -> Checked {
    for (from, to) in BOTH_WAYS {
        let (mut rig, limit) = open(suite, 2)?;
        let sizes = [8, limit].into_iter().cycle().take(DIRECT_DEPTH - 1).collect();
        add(&mut rig, Flow::new(from, to, 0, sizes))?.capacities.push(8);
        rig.until("a new link does not take its receives and sends", |rig| {
            rig.at_direct_end(to, 0, DirectFlow::post_receives)?;
            rig.at_direct_end(from, 0, DirectFlow::post_sends)?;
            let flow = &rig.direct_flows[0];
            Ok(flow.posted_receives + flow.posted_sends == 2 * DIRECT_DEPTH - 1)
        })?;
        // The receiver makes as few calls as the transport allows.
        let all_sent = |rig: &mut Rig| rig.work(from).map(|_| rig.direct_flows[0].flow.all_sent());
        rig.frozen.push(to);
        let needs_no_help = rig.for_a_while(all_sent)?;
        rig.frozen.clear();
        if !needs_no_help {
            rig.until("sends never complete", |rig| rig.work(to).and_then(|_| all_sent(rig)))?;
        }
        rig.close(from);
        rig.until("test_receive gives no error after the peer has closed", |rig| {
            let Err(error) = rig.work_direct(to, 0)? else { return Ok(false) };
            let flow = &rig.direct_flows[0].flow;
            let lost = flow.received;
            ensure!(flow.all_received(), "completed send {lost} was lost when its sender closed");
            names_peer(&error, from).map(|()| true)
        })?;
        let is_final = rig.work_direct(to, 0)?.is_err();
        ensure!(is_final, "a link's error must be final, but it went away");
    }
    Ok(())
}

/// After `cancel` or a drop, nothing writes to posted receives. The peer's other links go on.
pub fn drop_with_receives(suite: &Suite) -> Checked {
    for ((from, to), cancels) in BOTH_WAYS.into_iter().zip([false, true]) {
        let (mut rig, _) = open(suite, 3)?;
        add(&mut rig, Flow::new(from, to, 0, vec![8]))?.capacities = vec![8; DIRECT_DEPTH];
        add(&mut rig, Flow::new(from, 2, 0, vec![8]))?;
        rig.finish()?;
        rig.for_a_while(|_| Ok(false))?;
        if cancels {
            rig.transport(to).cancel();
            rig.frozen.push(to);
        } else {
            rig.close(to);
        }
        rig.direct_flows[0].flow.sizes.push(8);
        rig.for_a_while(|rig| rig.work_direct(from, 0).map(|_| false))?;
        rig.close(to);
        let is_untouched = rig.direct_flows[0].target.is_untouched_beyond(0);
        let event = if cancels { "cancel" } else { "the transport was dropped" };
        ensure!(is_untouched, "a posted receive was written after {event}");
        rig.direct_flows[1].flow.sizes.push(8);
        rig.direct_flows[1].capacities.push(8);
        rig.until("a link stalls after another peer has closed", |rig| {
            rig.work_direct(from, 1)??;
            rig.work_direct(2, 1)??;
            Ok(rig.direct_flows[1].flow.all_received())
        })?;
    }
    Ok(())
}

pub fn leaks(suite: &Suite) -> Checked {
    leaves_nothing(|| {
        let (mut rig, _) = open(suite, 2)?;
        add(&mut rig, Flow::new(0, 1, 0, vec![8]))?.capacities.push(8);
        rig.direct_link(0, 1, 1)?;
        rig.direct_link(1, 0, 2)?;
        rig.finish()
    })
}
