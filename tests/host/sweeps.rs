//! Every call, type, operator and algorithm, with random counts, offsets and kinds of memory.

use ccl::Communicator;
use ccl::planning::Algorithm;
use ccl_core::transport::{LinkClass, LinkCost};
use ccl_core::{Collective, Topology};

use crate::SEVERAL_CHUNKS;
use crate::support::Ranks;
use crate::support::host::{placed, run, threads, threads_with};
use crate::support::reference::{Case, KINDS, every_reduction, sweep};

/// Many small cases, and a few of each kind that are large.
fn small_and_large(seed: u64, ranks: usize) -> Vec<Case> {
    [sweep(seed, ranks, 20 * KINDS.len(), 64 << 10), large(seed, ranks)].concat()
}

/// One case of each kind that takes several chunks.
pub fn large(seed: u64, ranks: usize) -> Vec<Case> {
    let enlarge = |case: Case| {
        let is_whole = matches!(
            case.collective,
            Collective::AllReduce | Collective::Reduce | Collective::Broadcast | Collective::Send
        );
        let bytes = SEVERAL_CHUNKS / if is_whole { 2 } else { ranks };
        Case { count: bytes / case.data_type.size() + case.count, ..case }
    };
    sweep(!seed, ranks, KINDS.len(), 8 << 10).into_iter().map(enlarge).collect()
}

#[test]
fn every_call_is_right_between_threads() {
    for ranks in 1..=8 {
        let cases = small_and_large(1, ranks);
        threads(ranks, |comm| run(comm, &cases));
    }
}

#[test]
fn every_call_is_right_between_processes() {
    for ranks in 1..=8 {
        Ranks::new(ranks).run(|rank| {
            let comm = Communicator::from_env().unwrap();
            assert_eq!((comm.rank(), comm.size()), (rank, ranks));
            run(&comm, &small_and_large(2, ranks));
        });
    }
}

#[test]
fn every_call_is_right_in_rings_that_grow_and_shrink() {
    const RANKS: usize = 12;
    let cases = [large(6, RANKS), sweep(6, RANKS, 4 * KINDS.len(), 64 << 10)].concat();
    threads(RANKS, |comm| run(comm, &cases));
}

#[test]
fn every_type_meets_every_operator() {
    for ranks in [1, 2, 3, 5, 8] {
        let cases = every_reduction(3, ranks, 32 << 10);
        threads(ranks, |comm| run(comm, &cases));
    }
}

#[test]
fn the_smallest_counts_are_right() {
    for ranks in [1, 2, 3, 8] {
        let with_counts =
            |case: Case| (0..=ranks + 1).map(move |count| Case { count, ..case.clone() });
        let cases: Vec<_> =
            sweep(4, ranks, 2 * KINDS.len(), 0).into_iter().flat_map(with_counts).collect();
        threads(ranks, |comm| run(comm, &cases));
    }
}

#[test]
fn every_algorithm_is_right() {
    for (seed, algorithm) in (100..).zip(Algorithm::all()) {
        let two_levels = matches!(algorithm, Algorithm::TwoLevel(..));
        // Each digit is the host of one rank.
        let placements: &[&str] =
            if two_levels { &["012012", "00101"] } else { &["00", "000", "0000", "0000000"] };
        for hosts in placements {
            let ranks = hosts.len();
            let ids: Vec<_> = hosts.bytes().map(|digit| [digit; 16]).collect();
            let cost = LinkCost::typical(LinkClass::HostMemory);
            let topology = Topology::new(&ids, cost, cost);
            let mut cases =
                [sweep(seed, ranks, 10 * KINDS.len(), 64 << 10), large(seed, ranks)].concat();
            cases.retain(|case| algorithm.applies(case.collective, &topology));
            let configure = placed(hosts, Some(algorithm));
            println!("{algorithm} on {hosts}");
            threads_with(ranks, configure, |comm| run(comm, &cases));
        }
    }
}
