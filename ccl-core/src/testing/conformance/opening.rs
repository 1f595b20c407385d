//! Checks on how links open.

use std::vec;

use super::delivery::mixed_sizes;
use super::flow::Flow;
use super::rig::{Rig, fresh_secret};
use super::{Checked, Outcome, Suite, ensure, fail};
use crate::types::MIN_MESSAGE_LIMIT;

pub fn description(suite: &Suite) -> Checked {
    let mut rig = Rig::new(suite, 2)?;
    let addresses = rig.addresses.clone();
    let name = rig.transport(0).name();
    let plain = !name.is_empty() && !name.contains(|c: char| c.is_uppercase() || c == ',');
    ensure!(plain, "the name {name:?} must be in lower case, without commas and not empty");
    let costs = (rig.transport(0).reach(&addresses[1]), rig.transport(1).reach(&addresses[0]));
    let (Some(cost), Some(back)) = costs else {
        fail!("reach finds no way between two ranks on one host, in one direction or both");
    };
    let limit = cost.max_message;
    ensure!(limit == back.max_message, "the ends of a link disagree on max_message");
    ensure!(limit as usize >= MIN_MESSAGE_LIMIT, "max_message is below {MIN_MESSAGE_LIMIT}");
    ensure!((1..=limit).contains(&cost.best_message), "best_message is not in 1..=max_message");
    ensure!(cost.stripes > 0 && cost.bytes_per_us > 0, "stripes or bytes_per_us is 0");
    // Any answer will do for a damaged address, but not a panic.
    for len in 0..addresses[1].len() {
        rig.transport(0).reach(&addresses[1][..len]);
        rig.transport(0).reach(&vec![0xff; len]);
    }
    Ok(())
}

/// Either rank may come first, to send or to receive, while the other works or makes no calls.
pub fn late_connect(suite: &Suite) -> Checked {
    for (early, late) in [(0, 1), (1, 0)] {
        for (sends, frozen) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut rig = Rig::new(suite, 2)?;
            let (from, to) = if sends { (early, late) } else { (late, early) };
            rig.add(Flow::new(from, to, 1, mixed_sizes(12, rig.limit()?)));
            rig.finish_after_head_start(early, frozen.then_some(late))?;
        }
    }
    Ok(())
}

/// A link that the peer never opens neither fails nor holds up others.
pub fn one_sided_connect(suite: &Suite) -> Checked {
    let mut rig = Rig::new(suite, 2)?;
    rig.add(Flow::new(0, 1, 1, vec![8]));
    rig.add(Flow::new(1, 0, 2, vec![8]));
    rig.for_a_while(|rig| Ok(rig.send(0)? & rig.send(1)?))?;
    rig.flows.clear();
    rig.establish(0, 1, 3)?;
    rig.add(Flow::new(1, 0, 1, vec![8]));
    rig.for_a_while(|rig| {
        ensure!(!rig.receive(0)??, "a message arrived that was never sent");
        Ok(false)
    })?;
    Ok(())
}

/// A rank of another job, which has our addresses but not our secret, cannot take a link.
pub fn secret(suite: &Suite) -> Checked {
    for (victim, copied) in [(0, 1), (1, 0)] {
        let (mut rig, mut other_job) = (Rig::new(suite, 2)?, Rig::new(suite, 2)?);
        other_job.addresses[victim] = rig.addresses[victim].clone();
        other_job.add(Flow::new(copied, victim, 0, vec![13]));
        if other_job.transport(copied).reach(&rig.addresses[victim]).is_some() {
            // The other job's rank is expected to get an error.
            rig.for_a_while(|_| Ok(other_job.work(copied).is_err()))?;
        }
        let flow = rig.add(Flow::new(copied, victim, 0, vec![7]));
        rig.for_a_while(|rig| match rig.receive(flow) {
            Ok(Ok(false)) => Ok(false),
            _ => fail!("a rank with another secret took a link; admit links by their Ticket"),
        })?;
        rig.finish()?;
    }
    Ok(())
}

/// A second connection with a link's ticket, as from someone who has recorded it, gets nowhere:
/// neither while the link is open, nor after its peer has closed it.
pub fn replay(suite: &Suite) -> Checked {
    const REMEDY: &str = "accept each link only once";
    for (victim, copied, is_closed) in [(0, 1, false), (1, 0, false), (0, 1, true), (1, 0, true)] {
        let (mut rig, mut twin, secret) =
            (Rig::closed(suite, 2), Rig::closed(suite, 2), fresh_secret());
        (0..2).try_for_each(|rank| rig.open(suite, rank, secret))?;
        rig.establish(copied, victim, 0)?;
        if is_closed {
            rig.close(copied);
        }
        // A transport whose address follows from its identity cannot be open twice.
        if twin.open(suite, copied, secret).is_err() {
            continue;
        }
        twin.addresses[victim] = rig.addresses[victim].clone();
        twin.add(Flow::new(copied, victim, 0, vec![13]));
        // The twin is expected to get an error.
        rig.for_a_while(|_| Ok(twin.work(copied).is_err()))?;
        let flow = rig.add(Flow::new(copied, victim, 0, vec![7]));
        rig.for_a_while(|rig| match rig.receive(flow) {
            Ok(Ok(false)) => Ok(false),
            Ok(Err(_)) if is_closed => Ok(false),
            _ => fail!("a second connection with the same ticket took a link; {REMEDY}"),
        })?;
        rig.flows.clear();
        if !is_closed && let Err(Outcome::Failed(cause)) = rig.establish(copied, victim, 0) {
            fail!("a second connection with the same ticket broke a link ({cause}); {REMEDY}");
        }
    }
    Ok(())
}
