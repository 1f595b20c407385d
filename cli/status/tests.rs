use std::collections::BTreeMap;

use super::slowest::{Waits, find};

/// The slowest rank and the percentage lost, given each wait as its rank, its peer and its share.
fn slowest(
    ranks: usize,
    waits: impl IntoIterator<Item = (usize, usize, f64)>,
) -> Option<(usize, u32)> {
    let mut all: BTreeMap<_, _> =
        (0..ranks).map(|rank| (rank, Waits { total: 0.0, by_peer: Vec::new() })).collect();
    for (rank, peer, share) in waits {
        let waits = all.get_mut(&rank).unwrap();
        waits.total += share;
        waits.by_peer.push((peer, share));
    }
    find(&all).map(|it| (it.rank, (100.0 * it.share_lost).round() as u32))
}

/// Every rank waits `base` for the one before it, and all but `late` a tenth of the time more.
fn ring(ranks: usize, late: usize, base: f64) -> impl Iterator<Item = (usize, usize, f64)> {
    let share = move |rank| base + if rank == late { 0.0 } else { 0.1 };
    (0..ranks).map(move |rank| (rank, (rank + ranks - 1) % ranks, share(rank)))
}

#[test]
fn a_ring_leads_to_its_late_rank_whatever_all_wait_anyway() {
    for (ranks, late, base) in [(2, 1, 0.0), (16, 5, 0.0), (16, 0, 0.6), (20_000, 777, 0.3)] {
        assert_eq!(slowest(ranks, ring(ranks, late, base)), Some((late, 10)));
    }
}

#[test]
fn a_tree_leads_to_its_late_leaf_and_not_to_its_root() {
    // The ancestors of leaf 9 wait for a child, and all other ranks for their parents.
    let child_of = BTreeMap::from([(4, 9), (1, 4), (0, 1)]);
    let peer = |rank: usize| child_of.get(&rank).copied().unwrap_or_else(|| (rank - 1) / 2);
    let waits = (0..16).filter(|rank| *rank != 9).map(|rank| (rank, peer(rank), 0.1));
    assert_eq!(slowest(16, waits), Some((9, 10)));
}

#[test]
fn a_root_that_is_busy_does_not_hide_a_late_leaf() {
    // All wait for the root's work, and all but rank 5 for longer, since the root waits for rank 5.
    let leaves = (1..16).map(|rank| (rank, 0, if rank == 5 { 0.07 } else { 0.17 }));
    assert_eq!(slowest(16, leaves.chain([(0, 5, 0.1)])), Some((5, 10)));
}

#[test]
fn waits_that_split_over_several_peers_add_up() {
    let waits = [(1, 0, 0.1), (2, 0, 0.05), (2, 1, 0.05), (3, 0, 0.05), (3, 2, 0.05)];
    assert_eq!(slowest(4, waits), Some((0, 10)));
}

#[test]
fn equal_waits_and_idle_ranks_are_blamed_on_nobody() {
    assert_eq!(slowest(16, ring(16, usize::MAX, 0.4)), None);
    // Ranks 0 and 1 wait for each other, and once briefly for rank 2. Rank 3 takes no part.
    assert_eq!(slowest(4, [(0, 1, 0.5), (1, 0, 0.5), (1, 2, 0.001)]), None);
}

#[test]
fn a_rank_that_does_not_answer_can_be_the_slowest() {
    assert_eq!(slowest(2, [(0, 2, 1.0), (1, 0, 1.0)]), Some((2, 100)));
}
