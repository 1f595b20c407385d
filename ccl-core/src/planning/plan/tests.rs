use alloc::collections::BTreeSet;
use alloc::string::{String, ToString};
use alloc::{format, vec};

use super::footprint::Footprint;
use super::method::{MAX_NETWORK_LINKS, MAX_SCRATCH_BYTES};
use super::*;
use crate::planning::algorithm::{Across, Within};
use crate::planning::schedule::{Lane, Schedule};
use crate::planning::topology::Proximity;
use crate::planning::topology::fixtures::{
    collectives, in_blocks, messages, one_host, placed, placed_on, round_robin, schedules,
};
use crate::planning::verify::verify;
use crate::types::{DataType, LinkClass, LinkCost, MIN_MESSAGE_LIMIT};

const SIZES: [usize; 8] = [0, 8, 1000, 8 << 10, 100_000, 1 << 20, 128 << 20, 1 << 40];

fn call(collective: Collective, bytes: usize) -> Call {
    Call::new(collective, DataType::U8, Counts::Even(bytes))
}

fn planner(topology: Topology) -> Planner {
    Planner::new(Arc::new(topology))
}

fn all_reduce(topology: &Topology, bytes: usize) -> Algorithm {
    planner(topology.clone()).plan(&call(Collective::AllReduce, bytes)).algorithm
}

fn scratch_slots(schedule: &Schedule) -> u32 {
    schedule.lanes.iter().map(Lane::scratch_slots).sum()
}

/// Each rank's peers.
fn peers(schedules: &[Schedule]) -> Vec<BTreeSet<usize>> {
    let mut peers = vec![BTreeSet::new(); schedules.len()];
    for (from, to, _) in messages(schedules) {
        peers[from].insert(to);
        peers[to].insert(from);
    }
    peers
}

#[test]
fn footprints_bound_the_schedules() {
    let clusters = [in_blocks(&[3, 1, 2]), in_blocks(&[1, 7, 4, 2, 2]), round_robin(29, 9)];
    for topology in (1..=18).map(one_host).chain(clusters) {
        for collective in collectives() {
            for algorithm in Algorithm::all().filter(|it| it.applies(collective, &topology)) {
                let bound = Footprint::of(algorithm, collective, &topology);
                let schedules = schedules(algorithm, collective, topology.ranks() / 2, &topology);
                for (rank, (schedule, peers)) in schedules.iter().zip(peers(&schedules)).enumerate()
                {
                    let is_near =
                        |peer: &&usize| topology.host_of(**peer) == topology.host_of(rank);
                    let near = peers.iter().filter(is_near).count();
                    let holds = schedule.longest_span() <= bound.span
                        && scratch_slots(schedule) <= bound.scratch_slots
                        && near <= bound.near_peers as usize
                        && peers.len() - near <= bound.far_peers as usize;
                    assert!(
                        holds,
                        "{algorithm} {collective}, rank {rank}: {bound:?}, {schedule:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn every_candidate_fits_its_links_and_the_scratch_limit() {
    for (max_message, stripes) in [(MIN_MESSAGE_LIMIT as u32, 1), (5000, 3), (1 << 30, 255)] {
        let cost = |class| LinkCost {
            max_message,
            best_message: 1 << 30,
            stripes,
            ..LinkCost::typical(class)
        };
        let hosts: Vec<_> = (0..150).map(|rank| [rank / 4; 16]).collect();
        let planner =
            planner(Topology::new(&hosts, cost(LinkClass::NvLink), cost(LinkClass::Network)));
        for collective in collectives() {
            for bytes in SIZES {
                let candidates = planner.candidates(&call(collective, bytes));
                assert_eq!(candidates[0].plan, planner.plan(&call(collective, bytes)));
                for Candidate { plan, .. } in candidates {
                    let Footprint { span, scratch_slots, .. } =
                        Footprint::of(plan.algorithm, collective, planner.topology());
                    let Plan { chunk_bytes, stripes, .. } = plan;
                    assert!(chunk_bytes > 0 && chunk_bytes % CHUNK_ALIGN == 0, "{plan:?}");
                    assert!(chunk_bytes * span as usize <= max_message as usize, "{plan:?}");
                    let scratch = chunk_bytes * scratch_slots as usize * usize::from(stripes);
                    assert!(scratch <= MAX_SCRATCH_BYTES, "{plan:?}");
                    assert!(
                        stripes > 0
                            && stripes.checked_mul(plan.algorithm.channels()) < Some(u8::MAX)
                    );
                }
            }
        }
    }
}

#[test]
fn extreme_costs_and_sizes_do_not_overflow() {
    for figure in [0, u32::MAX] {
        let (latency_ns, overhead_ns, bytes_per_us) = (figure, figure, !figure);
        let cost = LinkCost {
            latency_ns,
            overhead_ns,
            bytes_per_us,
            best_message: figure,
            stripes: figure as u8,
            ..LinkCost::typical(LinkClass::Pcie)
        };
        let hosts: Vec<_> =
            (0..crate::types::MAX_RANKS as u128).map(|rank| (rank >> 10).to_le_bytes()).collect();
        let planner = planner(Topology::new(&hosts, cost, cost).with_ranks_per_core(usize::MAX));
        for collective in Collective::ALL {
            assert!(planner.plan(&call(*collective, isize::MAX as usize)).chunk_bytes > 0);
        }
    }
}

#[test]
fn small_calls_take_few_hops_and_large_ones_move_little() {
    assert_eq!(all_reduce(&one_host(2), 8), Algorithm::OneShot);
    assert_eq!(all_reduce(&one_host(8), 16 << 20), Algorithm::TwoShot);
    let cluster = in_blocks(&[8; 16]);
    assert!(matches!(
        all_reduce(&cluster, 8),
        Algorithm::TwoLevel(_, Across::Doubling) | Algorithm::Doubling
    ));
    let large = all_reduce(&cluster, 1 << 30);
    assert!(matches!(large, Algorithm::TwoLevel(..) | Algorithm::Ring), "{large}");
    let two_hosts = all_reduce(&round_robin(16, 2), 1 << 30);
    assert!(matches!(two_hosts, Algorithm::TwoLevel(..)), "{two_hosts}");
}

#[test]
fn a_large_all_reduce_on_a_slow_network_keeps_each_hosts_traffic_low() {
    let slow = LinkSpeed { bytes_per_us: Some(50), ..LinkSpeed::default() };
    let blocks = [&[3, 1, 2][..], &[3, 3], &[2; 3], &[4; 4], &[6; 4], &[1, 7]].map(in_blocks);
    for topology in blocks.into_iter().chain([round_robin(12, 4), round_robin(7, 3)]) {
        let topology = topology.with_speeds(LinkSpeed::default(), slow);
        let algorithm = all_reduce(&topology, 16 << 20);
        let schedules = schedules(algorithm, Collective::AllReduce, 0, &topology);
        let mut sent = vec![0; topology.hosts()];
        for (from, to, span) in messages(&schedules) {
            if topology.host_of(from) != topology.host_of(to) {
                sent[topology.host_of(from)] += span;
            }
        }
        assert!(sent.iter().all(|it| *it <= 2 * schedules[0].parts), "{algorithm}: {sent:?}");
    }
}

#[test]
fn a_very_large_job_uses_trees() {
    let topology = placed_on((0..131_072).map(|rank| rank / 8), LinkClass::NvLink);
    let algorithm = all_reduce(&topology.with_nics_per_host(8), 1 << 30);
    assert_eq!(algorithm, Algorithm::TwoLevel(Within::Direct, Across::Tree));
}

#[test]
fn ranks_that_share_cores_take_at_most_two_phases() {
    for ranks in [4, 8] {
        for bytes in SIZES {
            let algorithm = all_reduce(&one_host(ranks).with_ranks_per_core(ranks / 2), bytes);
            assert!(algorithm.reduces_in_rank_order(), "{algorithm} for {bytes} bytes");
        }
    }
}

#[test]
fn all_reduces_of_every_size_together_need_few_network_links() {
    for ranks_per_core in [1, 128] {
        let topology = placed((0..256).map(|rank| rank / 16)).with_ranks_per_core(ranks_per_core);
        let used: BTreeSet<_> = (0..31).map(|power| all_reduce(&topology, 1 << power)).collect();
        let mut all = vec![BTreeSet::new(); 256];
        for algorithm in used {
            let peers = peers(&schedules(algorithm, Collective::AllReduce, 0, &topology));
            all.iter_mut().zip(peers).for_each(|(all, peers)| all.extend(peers));
        }
        for (rank, peers) in all.iter().enumerate() {
            let far = peers.iter().filter(|peer| *peer / 16 != rank / 16).count();
            assert!(far <= MAX_NETWORK_LINKS as usize, "rank {rank} has {far} remote peers");
        }
    }
}

#[test]
fn stripes_grow_with_the_message() {
    let cost = LinkCost { stripes: 16, ..LinkCost::typical(LinkClass::NvLink) };
    let planner = planner(Topology::new(&[[0; 16]; 2], cost, cost));
    let stripes = |bytes| planner.plan(&call(Collective::AllGather, bytes)).stripes;
    assert_eq!([8, 16 << 10, 1 << 20, 1 << 30].map(stripes), [1, 4, 16, 16]);
}

#[test]
fn an_uneven_all_to_all_is_planned_without_its_counts() {
    let planner = planner(in_blocks(&[2, 1]));
    let plan = |count| {
        let counts = Counts::per_pair(&[count; 3], &[count; 3]);
        planner.plan(&Call::new(Collective::AllToAll, DataType::F32, counts))
    };
    assert_eq!(plan(0), plan(1 << 30));
}

#[test]
fn a_restriction_holds_wherever_it_can() {
    let planner = planner(one_host(4)).with_algorithm(Algorithm::Tree);
    assert_eq!(planner.plan(&call(Collective::AllReduce, 8)).algorithm, Algorithm::Tree);
    assert_eq!(planner.plan(&call(Collective::AllToAll, 8)).algorithm, Algorithm::OneShot);
}

/// `terms`, bracketed as the fixed tree.
fn fixed_tree(terms: &[String]) -> String {
    if let [only] = terms {
        return only.clone();
    }
    let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
    format!("({} {})", fixed_tree(left), fixed_tree(right))
}

/// A proof's order, with the sources of each step combined as a reproducible executor does.
fn pairwise(order: &str) -> String {
    let mut open = vec![Vec::new()];
    for word in order.replace('(', "( ").replace(')', " )").split(' ').filter(|it| *it != "+") {
        let term = match word {
            "(" => {
                open.push(Vec::new());
                continue;
            }
            ")" => fixed_tree(&open.pop().unwrap()),
            rank => rank.to_string(),
        };
        open.last_mut().unwrap().push(term);
    }
    open.concat().concat()
}

#[test]
fn every_reproducible_candidate_reduces_by_the_fixed_tree() {
    let far = |a: usize, b: usize| {
        if a % 2 == b % 2 { Proximity::NumaNode } else { Proximity::OtherNode }
    };
    let lined_up = in_blocks(&[4, 4]).with_proximity(far);
    let clusters = [&[3, 1, 2][..], &[3, 5], &[2, 6], &[4; 4], &[2; 3], &[8, 8]].map(in_blocks);
    let others = [round_robin(9, 4), round_robin(8, 2), lined_up];
    for topology in (2..=17).map(one_host).chain(clusters).chain(others) {
        let ranks: Vec<_> = (0..topology.ranks()).map(|rank| rank.to_string()).collect();
        let planner = planner(topology.clone()).reproducible();
        for collective in collectives().filter(|it| it.reduces()) {
            for data_type in [DataType::F32, DataType::BF16] {
                let call = Call::new(collective, data_type, Counts::Even(1000));
                for Candidate { plan: Plan { algorithm, .. }, .. } in planner.candidates(&call) {
                    let proof =
                        verify(algorithm, collective, ranks.len() * 2 / 5, &topology).unwrap();
                    let orders: BTreeSet<_> = (0..).map_while(|block| proof.order(block)).collect();
                    let trees: BTreeSet<_> = orders.iter().map(|order| pairwise(order)).collect();
                    assert_eq!(trees, [fixed_tree(&ranks)].into(), "{algorithm}");
                    let is_one_step = orders.iter().all(|order| order.matches('(').count() == 1);
                    assert!(is_one_step || data_type == DataType::F32, "{algorithm}");
                }
            }
        }
    }
}

#[test]
fn reproducible_plans_overrule_restrictions_and_need_few_peers_in_large_jobs() {
    let rules = [Rule::new(Collective::AllReduce, 6, 3, Algorithm::Tree)];
    let ringed = planner(in_blocks(&[3, 1, 2])).with_algorithm(Algorithm::Ring);
    let ringed = ringed.reproducible().with_rules(&rules);
    assert!(ringed.plan(&call(Collective::AllReduce, 8)).algorithm.reduces_in_rank_order());
    assert_eq!(ringed.plan(&call(Collective::AllGather, 8)).algorithm, Algorithm::Ring);

    let sum = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(1 << 20));
    assert!(!planner(in_blocks(&[8; 64])).reproducible().candidates(&sum)[0].has_many_peers);
}

#[test]
fn rules_hold_for_their_shape_and_sizes_only() {
    let rule = |ranks, max_bytes, algorithm| Rule {
        max_bytes,
        ..Rule::new(Collective::AllReduce, ranks, 1, algorithm)
    };
    let rules = [
        rule(4, 1000, Algorithm::Ring),
        rule(4, 8, Algorithm::Tree),
        rule(5, 9999, Algorithm::Star),
    ];
    let planner = planner(one_host(4)).with_rules(&rules);
    let chosen = |bytes| planner.candidates(&call(Collective::AllReduce, bytes))[0].plan.algorithm;
    let unruled = all_reduce(&one_host(4), 1001);
    assert_eq!([8, 9, 1001].map(chosen), [Algorithm::Tree, Algorithm::Ring, unruled]);
}

/// One host, with the links of the shared-memory transport.
fn in_shared_memory(ranks: usize) -> Topology {
    let mut cost = LinkCost::typical(LinkClass::HostMemory);
    (cost.max_message, cost.best_message) = (256 << 10, 256 << 10);
    Topology::new(&vec![[0; 16]; ranks], cost, cost)
}

#[test]
fn a_round_in_shared_memory_is_bounded_whatever_the_ranks() {
    for ranks in [8, 9, 64, 256] {
        let topology = in_shared_memory(ranks);
        let planner = planner(topology.clone());
        let chunk = |collective| planner.plan(&call(collective, 1 << 30)).chunk_bytes;
        let to_all = [chunk(Collective::AllToAll), chunk(Collective::Send)];
        assert_eq!(to_all, [topology.transfer_chunk(0, 1); 2]);
        assert!((1 << 20..=2 << 20).contains(&(to_all[0] * (ranks - 1))), "{ranks}: {to_all:?}");
        let ring = planner.clone().with_algorithm(Algorithm::Ring);
        assert_eq!(ring.plan(&call(Collective::AllReduce, 1 << 30)).chunk_bytes, 256 << 10);
    }
}

#[test]
fn two_cores_split_the_reduction_of_a_medium_buffer() {
    let picks = [4 << 10, 300_000].map(|bytes| all_reduce(&in_shared_memory(2), bytes));
    assert_eq!(picks, [Algorithm::OneShot, Algorithm::TwoShot]);
}
