//! Finds the rank that the others have lost the most time to.
//!
//! In a ring or a tree most ranks wait for a neighbour that is itself waiting. So a rank's wait is
//! put down to a suspect only as far as a chain of waits leads there, and only as far as it is
//! longer than the suspect's own. That also leaves out the waiting that every call needs.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

/// Chains are followed to only this many ranks, so that the cost is linear in the waits.
const MAX_SUSPECTS: usize = 32;
/// A smaller share is within the noise of any job.
const LEAST_SHARE: f64 = 0.01;

/// The shares of some interval that a rank has waited for.
pub struct Waits {
    pub total: f64,
    pub by_peer: Vec<(usize, f64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slowest {
    pub rank: usize,
    /// The mean over the other ranks of the share of their time that they have lost to it.
    pub share_lost: f64,
}

/// For each rank, those that have waited for it, with their shares.
type Waiters = BTreeMap<usize, Vec<(usize, f64)>>;

/// A rank that is missing from `waits` has not answered, and counts as not waiting.
pub fn find(waits: &BTreeMap<usize, Waits>) -> Option<Slowest> {
    let total = |rank: usize| waits.get(&rank).map_or(0.0, |it| it.total);
    let mut waiters = Waiters::new();
    for (rank, Waits { by_peer, .. }) in waits {
        by_peer.iter().for_each(|(peer, it)| waiters.entry(*peer).or_default().push((*rank, *it)));
    }
    let longest = waits.values().map(|it| it.total).fold(0.0, f64::max);
    let most_lost = |(suspect, waiters): (&usize, &Vec<(usize, f64)>)| {
        let waited_for = waiters.iter().map(|(_, share)| share).sum::<f64>();
        (*suspect, waited_for.min(longest - total(*suspect)))
    };
    let mut suspects: Vec<_> = waiters.iter().map(most_lost).collect();
    suspects.sort_by(|a, b| b.1.total_cmp(&a.1));
    let judge = |(rank, _)| {
        let others = (waits.len() - usize::from(waits.contains_key(&rank))).max(1);
        Slowest { rank, share_lost: lost_to(rank, &waiters, total) / others as f64 }
    };
    let judged = suspects.into_iter().take(MAX_SUSPECTS).map(judge);
    judged
        .max_by(|a, b| a.share_lost.total_cmp(&b.share_lost))
        .filter(|it| it.share_lost >= LEAST_SHARE)
}

/// The sum of the ranks' losses to `suspect`. Each passes on its delay once, the longest first, so
/// ranks that wait for each other do not raise each other's.
fn lost_to(suspect: usize, waiters: &Waiters, total: impl Fn(usize) -> f64) -> f64 {
    let (mut settled, mut delays) = (BTreeSet::new(), BTreeMap::<usize, f64>::new());
    // The bits of positive floats are in the order of their values.
    let mut queue = BinaryHeap::from([(f64::INFINITY.to_bits(), suspect)]);
    let mut sum = 0.0;
    while let Some((delay, rank)) = queue.pop() {
        if !settled.insert(rank) {
            continue;
        }
        let delay = f64::from_bits(delay);
        // A rank with much work of its own, such as a tree's root, loses less than it passes on.
        sum += delay.min(total(rank) - total(suspect)).max(0.0);
        for &(waiter, share) in waiters.get(&rank).into_iter().flatten() {
            let theirs = delays.entry(waiter).or_default();
            *theirs += share.min(delay);
            queue.push((theirs.to_bits(), waiter));
        }
    }
    sum
}
