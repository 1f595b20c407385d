use alloc::string::ToString;
use alloc::vec;

use super::*;
use crate::planning::topology::fixtures::{
    in_blocks, messages, one_host, placed, round_robin, schedules,
};

/// The blocks that each host sends to other hosts, and the blocks in a segment.
fn sent_to_other_hosts(
    algorithm: Algorithm,
    collective: Collective,
    root: usize,
    topology: &Topology,
) -> (Vec<u32>, u32) {
    let (schedules, mut sent) =
        (schedules(algorithm, collective, root, topology), vec![0; topology.hosts()]);
    for (from, to, span) in messages(&schedules) {
        if topology.host_of(from) != topology.host_of(to) {
            sent[topology.host_of(from)] += span;
        }
    }
    (sent, schedules[0].parts)
}

fn clusters() -> [Topology; 6] {
    [
        in_blocks(&[2, 2]),
        in_blocks(&[8; 4]),
        in_blocks(&[3, 1, 2]),
        in_blocks(&[4, 6, 3, 3, 5]),
        round_robin(16, 4),
        round_robin(14, 3),
    ]
}

#[test]
fn two_level_algorithms_send_the_least_possible_between_hosts() {
    for topology in clusters() {
        let (ranks, others) = (topology.ranks() as u32, topology.hosts() as u32 - 1);
        let two_level = |it: &Algorithm| match it {
            Algorithm::TwoLevel(_, across) => !matches!(across, Across::Doubling | Across::OneShot),
            _ => false,
        };
        // A segment must reach every other host, and an all-reduce must first leave each.
        let least = [
            (Collective::AllReduce, 2 * others),
            (Collective::AllGather, ranks * others),
            (Collective::ReduceScatter, ranks * others),
            (Collective::Broadcast, others),
            (Collective::Reduce, others),
        ];
        for (collective, segments) in least {
            let algorithms = Algorithm::all().filter(two_level);
            let mut algorithms =
                algorithms.filter(|it| it.applies(collective, &topology)).peekable();
            assert!(algorithms.peek().is_some());
            for algorithm in algorithms {
                for root in 0..topology.ranks() {
                    let (sent, parts) = sent_to_other_hosts(algorithm, collective, root, &topology);
                    assert_eq!(
                        sent.iter().sum::<u32>(),
                        segments * parts,
                        "{algorithm} {collective}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_ring_between_hosts_loads_them_all_alike() {
    for topology in clusters() {
        let algorithm = Algorithm::TwoLevel(Within::Direct, Across::Ring);
        let (sent, _) = sent_to_other_hosts(algorithm, Collective::AllReduce, 0, &topology);
        assert!(sent.iter().all(|blocks| *blocks == sent[0]), "{sent:?}");
    }
}

#[test]
fn a_flat_chain_enters_each_host_once() {
    for topology in clusters() {
        for root in 0..topology.ranks() {
            let (sent, _) =
                sent_to_other_hosts(Algorithm::Ring, Collective::Broadcast, root, &topology);
            assert_eq!(sent.iter().sum::<u32>() as usize, topology.hosts() - 1);
        }
    }
}

#[test]
fn no_rank_of_a_double_tree_sends_more_than_twice_the_data() {
    for ranks in 2..=33 {
        let mut sent = vec![0; ranks];
        let schedules = schedules(Algorithm::Tree, Collective::AllReduce, 0, &one_host(ranks));
        messages(&schedules).into_iter().for_each(|(from, _, span)| sent[from] += span);
        assert!(sent.iter().all(|blocks| *blocks <= 4), "{sent:?}");
    }
}

#[test]
fn a_ring_of_131072_ranks_is_stored_in_a_few_items() {
    let topology = placed((0..131_072).map(|rank| rank / 8));
    let schedule = Algorithm::Ring.schedule(Collective::AllReduce, 0, &topology, 77_777).unwrap();
    assert!(schedule.lanes[0].stored_items() <= 4);
    assert_eq!(schedule.lanes[0].steps().count(), 2 * 131_072 - 1);
}

#[test]
fn there_is_no_schedule_for_a_send_or_a_rank_that_does_not_exist() {
    let schedule =
        |collective, root, rank| Algorithm::OneShot.schedule(collective, root, &one_host(2), rank);
    assert!(schedule(Collective::Reduce, 1, 1).is_some());
    assert_eq!(schedule(Collective::Send, 1, 0), None);
    assert_eq!(schedule(Collective::Reduce, 2, 0), None);
    assert_eq!(schedule(Collective::Reduce, 0, 2), None);
}

#[test]
fn names_parse_back() {
    for algorithm in Algorithm::all() {
        assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
    }
    assert_eq!(" Direct+RING\r".parse(), Ok(Algorithm::TwoLevel(Within::Direct, Across::Ring)));
    assert!("spiral".parse::<Algorithm>().unwrap_err().remedy().contains("two-shot"));
}
