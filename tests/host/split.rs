//! Splitting a communicator.

use ccl::Communicator;

use crate::assert_usable;
use crate::support::Ranks;
use crate::support::host::{run, threads};
use crate::support::reference::{KINDS, sweep};
use crate::support::values::Random;

/// Splits by random colours and keys, and checks the part. Then splits that, `depth` times in all.
fn split_at_random(comm: &Communicator, seed: u64, depth: usize) {
    let choice = |rank: usize| {
        let mut random = Random::new(&[seed, depth as u64, rank as u64]);
        let color = random.pick(&[None, Some(0), Some(0), Some(0), Some(7), Some(u32::MAX)]);
        (color, random.pick(&[i64::MIN, -1, 0, 0, 1, i64::MAX]))
    };
    let (color, key) = choice(comm.rank());
    let part = comm.split(color, key).unwrap();
    assert_eq!(part.is_some(), color.is_some());
    if let Some(part) = &part {
        let mut expected: Vec<_> =
            (0..comm.size()).filter(|&rank| choice(rank).0 == color).collect();
        expected.sort_by_key(|&rank| (choice(rank).1, rank));
        let expected: Vec<_> = expected.into_iter().map(|rank| rank as u64).collect();
        let mut members = vec![0; part.size()];
        part.all_gather((&[comm.rank() as u64][..], &mut members[..])).unwrap();
        assert_eq!(members, expected);
        run(part, &sweep(seed, part.size(), KINDS.len(), 256 << 10));
        if depth > 1 {
            split_at_random(part, seed, depth - 1);
        }
    }
    assert_usable(comm);
}

#[test]
fn parts_are_ordered_by_key_and_then_by_rank() {
    for ranks in [1, 2, 5, 8] {
        threads(ranks, |comm| (0..4).for_each(|seed| split_at_random(comm, seed, 2)));
    }
    Ranks::new(6).run(|_| {
        let comm = Communicator::from_env().unwrap();
        (4..7).for_each(|seed| split_at_random(&comm, seed, 2));
    });
}

#[test]
fn a_part_and_its_parent_run_at_once_on_two_threads() {
    threads(3, |comm| {
        let reversed = comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| run(&reversed, &sweep(6, 3, 5 * KINDS.len(), 512 << 10)));
            run(comm, &sweep(7, 3, 5 * KINDS.len(), 512 << 10));
        });
    });
}

#[test]
fn a_part_outlives_its_parent() {
    Ranks::new(4).run(|rank| {
        let parent = Communicator::from_env().unwrap();
        let part = parent.split(Some(rank as u32 % 2), 0).unwrap().unwrap();
        drop(parent);
        run(&part, &sweep(8, 2, KINDS.len(), 256 << 10));
    });
}
