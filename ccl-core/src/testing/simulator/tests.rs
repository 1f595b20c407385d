use std::ops::Range;
use std::panic::catch_unwind;
use std::{env, format, println, thread};

use super::*;

/// Asserts that no seed violates an invariant, and gives the totals of calls, faults and shrinks.
fn sweep(seeds: impl Iterator<Item = u64>) -> [usize; 3] {
    seeds.fold([0; 3], |[calls, faults, shrinks], seed| {
        let run = catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed} panics"));
        if let Some(violation) = run.violation {
            panic!("seed {seed}: {violation}\nreplay it with `cargo xtask replay {seed}`");
        }
        [calls + run.calls, faults + run.faults, shrinks + run.shrinks]
    })
}

#[test]
fn a_thousand_jobs_keep_every_invariant() {
    let [calls, faults, shrinks] = sweep(0..1_000);
    assert!(calls > 10_000 && faults > 1_000 && shrinks > 300, "{calls} {faults} {shrinks}");
}

#[test]
#[ignore = "takes minutes"]
fn a_hundred_thousand_jobs_keep_every_invariant() {
    const SEEDS: Range<u64> = 0..100_000;
    let cores = thread::available_parallelism().unwrap().get();
    let start = |core| thread::spawn(move || sweep(SEEDS.skip(core).step_by(cores)));
    let shares: Vec<_> = (0..cores).map(start).collect();
    let shares: Vec<_> = shares.into_iter().map(|share| share.join().unwrap()).collect();
    let [calls, faults, shrinks] =
        [0, 1, 2].map(|at| shares.iter().map(|it| it[at]).sum::<usize>());
    println!("seeds {SEEDS:?}: {calls} calls checked, {faults} faults, {shrinks} shrinks");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(run(seed), run(seed));
        assert_eq!(trace(seed), trace(seed));
        assert_ne!(run(seed).digest, run(seed + 1).digest);
    }
}

#[test]
#[ignore = "prints the seed in REPLAY"]
fn replay() {
    let seed = env::var("REPLAY").unwrap().parse().unwrap();
    println!("{}", trace(seed));
    sweep([seed].into_iter());
}

#[test]
fn a_planted_bug_is_caught_and_replays() {
    let with_bug = |seed| {
        let mut world = World::random(seed);
        world.wires.accepts_reclaimed = true;
        run_job(world).summary()
    };
    let seed = (0..1_000).find(|seed| with_bug(*seed).violation.is_some()).unwrap();
    let caught = with_bug(seed);
    assert!(format!("{caught:?}").contains("wrong result"), "{caught:?}");
    assert_eq!((with_bug(seed), run(seed).violation), (caught, None));
}

fn check_set_up(ranks: usize, roots: usize) {
    let (cost, doublings) = (set_up(ranks, roots), ranks.ilog2() as usize);
    println!("{ranks} ranks, {roots} roots: {cost:?}");
    assert_eq!(cost.check_ins, ranks / roots + roots - 1);
    assert!(cost.rounds <= 6 * doublings + 6 && cost.messages <= 4 * doublings, "{cost:?}");
}

#[test]
fn set_up_takes_one_check_in_a_rank_and_logarithmic_rounds() {
    for (ranks, roots) in [(16, 1), (256, 1), (256, 4)] {
        check_set_up(ranks, roots);
    }
}

#[test]
#[ignore = "takes 1.5 GiB"]
fn so_it_does_at_4096_ranks() {
    check_set_up(4096, 1);
    check_set_up(4096, 16);
}
