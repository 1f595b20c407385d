use alloc::vec;
use alloc::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::planning::algorithm::{Across, Within};
use crate::planning::schedule::Operand::{Input, Output, Scratch};
use crate::planning::schedule::{Blocks, Lane, Operand, Step};
use crate::planning::topology::fixtures::{
    collectives, in_blocks, one_host, placed, round_robin, schedules,
};
use crate::types::Form::{Final, Partial, Raw};

fn assert_right(algorithm: Algorithm, collective: Collective, root: usize, topology: &Topology) {
    if let Err(flaw) = verify(algorithm, collective, root, topology) {
        let hosts: Vec<_> = (0..topology.ranks()).map(|rank| topology.host_of(rank)).collect();
        panic!("{algorithm} {collective}, root {root}, hosts {hosts:?}: {flaw}");
    }
}

fn assert_all_right(topology: &Topology, roots: &[usize]) {
    for collective in collectives() {
        assert!(Algorithm::OneShot.applies(collective, topology));
        let roots = if collective.is_rooted() { roots } else { &[0] };
        for algorithm in Algorithm::all().filter(|it| it.applies(collective, topology)) {
            roots.iter().for_each(|&root| assert_right(algorithm, collective, root, topology));
        }
    }
}

#[test]
fn every_algorithm_is_right_for_1_to_33_ranks() {
    for ranks in 1..=33 {
        assert_all_right(&one_host(ranks), &[0, ranks / 2, ranks - 1]);
    }
}

#[test]
fn every_algorithm_is_right_for_3_to_33_ranks_on_several_hosts() {
    for ranks in 3..=33 {
        assert_all_right(&placed((0..ranks).map(|rank| rank / 2)), &[ranks - 1]);
        assert_all_right(&round_robin(ranks, 2 + ranks % 3), &[ranks / 2]);
    }
}

#[test]
fn every_root_is_right_on_uneven_hosts() {
    for sizes in [&[3, 1, 2][..], &[1, 7], &[2, 5, 3, 2, 4]] {
        let topology = in_blocks(sizes);
        assert_all_right(&topology, &(0..topology.ranks()).collect::<Vec<_>>());
    }
}

#[test]
fn every_algorithm_is_right_for_100_ranks() {
    assert_all_right(&round_robin(100, 12), &[57]);
}

#[test]
fn the_algorithms_for_large_jobs_are_right_in_large_jobs() {
    let two_level = Algorithm::TwoLevel;
    let cases = [
        (Algorithm::Ring, Collective::AllReduce, 256),
        (Algorithm::Halving, Collective::AllReduce, 300),
        (Algorithm::Bruck, Collective::AllGather, 300),
        (Algorithm::Bruck, Collective::ReduceScatter, 300),
        (Algorithm::Tree, Collective::AllReduce, 1000),
        (two_level(Within::Ring, Across::Tree), Collective::AllReduce, 500),
        (two_level(Within::Star, Across::Doubling), Collective::Barrier, 4096),
        (Algorithm::Doubling, Collective::AllReduce, 4095),
        (Algorithm::Binomial, Collective::Gather, 4097),
    ];
    for (algorithm, collective, ranks) in cases {
        assert_right(algorithm, collective, 5, &placed((0..ranks).map(|rank| rank / 8)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_algorithm_is_right_for_any_placement(
        hosts in prop::collection::vec(0..6_usize, 2..16),
        root in 0..16_usize,
    ) {
        assert_all_right(&placed(hosts.iter().copied()), &[root % hosts.len()]);
    }
}

#[test]
fn the_proof_spells_out_each_order() {
    let order = |algorithm, block| {
        verify(algorithm, Collective::AllReduce, 0, &one_host(4)).unwrap().order(block).unwrap()
    };
    assert_eq!(order(Algorithm::Ring, 1), "(((2 + 3) + 0) + 1)");
    assert_eq!(order(Algorithm::Doubling, 0), "((0 + 1) + (2 + 3))");
    assert_eq!(order(Algorithm::Binomial, 0), "(0 + 1 + (2 + 3))");
}

#[test]
fn rank_order_holds_for_any_placement_and_root() {
    let topology = round_robin(5, 2);
    for collective in collectives().filter(|collective| collective.reduces()) {
        let promised =
            |it: &Algorithm| it.reduces_in_rank_order() && it.applies(collective, &topology);
        for algorithm in Algorithm::all().filter(promised) {
            let proof = verify(algorithm, collective, 3, &topology).unwrap();
            for block in 0..proof.results.len() {
                assert_eq!(proof.order(block).unwrap(), "(0 + 1 + 2 + 3 + 4)", "{algorithm}");
            }
        }
    }
}

/// Each rank's lanes, as lists of steps.
type Steps = Vec<Vec<Vec<Step>>>;

/// Verifies the schedules of `algorithm` after `damage` has changed their steps.
fn damaged(
    algorithm: Algorithm,
    collective: Collective,
    ranks: usize,
    damage: impl FnOnce(&mut Steps),
) -> Result<Proof, Flaw> {
    let mut schedules = schedules(algorithm, collective, 0, &one_host(ranks));
    let unroll = |it: &Schedule| it.lanes.iter().map(|lane| lane.steps().collect()).collect();
    let mut steps: Steps = schedules.iter().map(unroll).collect();
    damage(&mut steps);
    for (schedule, lanes) in schedules.iter_mut().zip(steps) {
        let roll = |steps: Vec<Step>| {
            let mut lane = Lane::default();
            steps.into_iter().for_each(|step| lane.push(step));
            lane
        };
        schedule.lanes = lanes.into_iter().map(roll).collect();
    }
    check(collective, 0, &schedules)
}

fn flaw_of(
    algorithm: Algorithm,
    collective: Collective,
    ranks: usize,
    damage: impl FnOnce(&mut Steps),
) -> FlawKind {
    damaged(algorithm, collective, ranks, damage).unwrap_err().kind()
}

fn all_reduce_flaw(
    algorithm: Algorithm,
    ranks: usize,
    damage: impl FnOnce(&mut Steps),
) -> FlawKind {
    flaw_of(algorithm, Collective::AllReduce, ranks, damage)
}

const BLOCK: Blocks = Blocks::one(0);

fn link(peer: u32) -> Operand {
    Operand::Link { peer, channel: 0 }
}

#[test]
fn a_lost_contribution_is_named() {
    let drop_own = |steps: &mut Steps| _ = steps[0][0][0].sources.remove(0);
    let flaw = damaged(Algorithm::Star, Collective::AllReduce, 3, drop_own).unwrap_err();
    assert_eq!(flaw.kind(), FlawKind::Lost);
    assert_eq!(
        flaw.to_string(),
        "rank 0, round 0: block 0: rank 1 + rank 2 -> output, rank 2, rank 1: \
         rank 0 does not contribute"
    );
}

#[test]
fn a_doubled_contribution_is_rejected() {
    let add_own_again = |steps: &mut Steps| steps[2][0][1].sources.push(Input.holding(Raw));
    assert_eq!(all_reduce_flaw(Algorithm::Ring, 5, add_own_again), FlawKind::Doubled);
}

#[test]
fn orders_that_differ_between_ranks_are_rejected() {
    let own_first = |steps: &mut Steps| steps[1][0][1].sources.swap(0, 1);
    assert_eq!(all_reduce_flaw(Algorithm::OneShot, 3, own_first), FlawKind::Disagreement);
}

#[test]
fn a_wrong_form_is_rejected() {
    let mislabel = |steps: &mut Steps| steps[0][0][1].sources[0].form = Partial;
    assert_eq!(all_reduce_flaw(Algorithm::Ring, 4, mislabel), FlawKind::WrongForm);
    let finish_by_copy = |steps: &mut Steps| steps[0][0][0].result = Final;
    assert_eq!(all_reduce_flaw(Algorithm::Ring, 4, finish_by_copy), FlawKind::WrongForm);
}

#[test]
fn receiving_before_sending_is_a_deadlock() {
    let reverse = |steps: &mut Steps| steps.iter_mut().for_each(|lanes| lanes[0].reverse());
    assert_eq!(all_reduce_flaw(Algorithm::OneShot, 2, reverse), FlawKind::Deadlock);
}

#[test]
fn needing_deeper_links_is_a_deadlock() {
    let send_ahead = |extra: usize| {
        move |steps: &mut Steps| {
            for (peer, lanes) in [1, 0].into_iter().zip(steps) {
                let receive = Step::copy(BLOCK, link(peer).holding(Raw), [Scratch(0)]);
                let [send, reduce] = [0, 1].map(|index| lanes[0][index].clone());
                lanes[0] = [vec![send; 1 + extra], vec![receive; extra], vec![reduce]].concat();
            }
        }
    };
    damaged(Algorithm::OneShot, Collective::AllReduce, 2, send_ahead(MIN_LINK_DEPTH - 1)).unwrap();
    assert_eq!(
        all_reduce_flaw(Algorithm::OneShot, 2, send_ahead(MIN_LINK_DEPTH)),
        FlawKind::Deadlock
    );
}

#[test]
fn a_message_that_nobody_receives_is_rejected() {
    let stray = |steps: &mut Steps| steps[1][0][0].destinations.push(link(2));
    assert_eq!(all_reduce_flaw(Algorithm::Star, 3, stray), FlawKind::Deadlock);
}

#[test]
fn lanes_that_share_a_buffer_in_place_are_a_race() {
    // The peer's message does not depend on this rank's, so the sum may overwrite the input first.
    let split = |steps: &mut Steps| {
        let reduce = steps[0][0].pop().unwrap();
        steps[0].insert(0, vec![reduce]);
    };
    assert_eq!(all_reduce_flaw(Algorithm::OneShot, 2, split), FlawKind::Race);
}

#[test]
fn rewriting_what_a_peer_may_read_late_is_a_race() {
    let again = |steps: &mut Steps| steps[0][0].push(Step::deliver(BLOCK, Output, Output));
    assert_eq!(all_reduce_flaw(Algorithm::Star, 2, again), FlawKind::Race);
    let through_scratch = |steps: &mut Steps| {
        let (out, back) =
            (Step::deliver(BLOCK, Input, Scratch(0)), Step::deliver(BLOCK, Scratch(0), Output));
        steps[0][0] = vec![out, Step::deliver(BLOCK, Input, link(1)), back];
    };
    assert_eq!(
        flaw_of(Algorithm::OneShot, Collective::Broadcast, 2, through_scratch),
        FlawKind::Race
    );
}

#[test]
fn a_schedule_that_works_only_out_of_place_is_rejected() {
    let receive_first = |steps: &mut Steps| steps[0][0].reverse();
    let flaw = damaged(Algorithm::OneShot, Collective::AllToAll, 2, receive_first).unwrap_err();
    assert!(flaw.to_string().ends_with("in place, the input is gone by now"), "{flaw}");
}

#[test]
fn a_schedule_that_works_only_in_place_is_rejected() {
    let no_own_copy = |steps: &mut Steps| steps[1][0][0].destinations.retain(|to| *to != Output);
    assert_eq!(
        flaw_of(Algorithm::Ring, Collective::AllGather, 3, no_own_copy),
        FlawKind::Misplaced
    );
}

#[test]
fn swapped_segments_are_rejected() {
    let swap = |steps: &mut Steps| (steps[0][0][0].block, steps[0][0][1].block) = (2, 1);
    assert_eq!(flaw_of(Algorithm::OneShot, Collective::Scatter, 3, swap), FlawKind::Misplaced);
}

#[test]
fn a_link_in_two_lanes_or_twice_in_a_step_is_malformed() {
    let split = |steps: &mut Steps| {
        let last = steps[0][0].pop().unwrap();
        steps[0].push(vec![last]);
    };
    assert_eq!(all_reduce_flaw(Algorithm::TwoShot, 2, split), FlawKind::Malformed);
    let twice = |steps: &mut Steps| steps[0][0][0].destinations.push(link(1));
    assert_eq!(all_reduce_flaw(Algorithm::OneShot, 2, twice), FlawKind::Malformed);
}

#[test]
fn no_step_of_any_algorithm_can_be_left_out() {
    let topology = one_host(5);
    for collective in collectives() {
        for algorithm in Algorithm::all().filter(|it| it.applies(collective, &topology)) {
            for rank in 0..5 {
                let schedule = algorithm.schedule(collective, 0, &topology, rank).unwrap();
                for index in 0..schedule.lanes[0].steps().count() {
                    let leave_out = |steps: &mut Steps| _ = steps[rank][0].remove(index);
                    let outcome = damaged(algorithm, collective, 5, leave_out);
                    assert!(
                        outcome.is_err(),
                        "{algorithm} {collective}, rank {rank}, step {index}"
                    );
                }
            }
        }
    }
}
