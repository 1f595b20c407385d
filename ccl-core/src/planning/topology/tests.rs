use alloc::sync::Arc;
use alloc::vec::Vec;

use super::Proximity::*;
use super::fixtures::{collectives, messages, placed, placed_on, schedules};
use super::*;
use crate::planning::algorithm::{Across, Algorithm, Within};
use crate::planning::plan::Planner;
use crate::planning::verify::verify;
use crate::types::{Call, Collective, Counts, DataType};

type Machine = fn(usize, usize) -> Proximity;

/// Two sockets, each with two PCIe switches of two GPUs.
fn two_socket_pcie(a: usize, b: usize) -> Proximity {
    match a ^ b {
        1 => PcieSwitch,
        2 | 3 => NumaNode,
        _ => OtherNode,
    }
}

/// The same server, with a bridge between the two GPUs of each switch.
fn nvlink_pairs(a: usize, b: usize) -> Proximity {
    if a ^ b == 1 { NvLink(12) } else { two_socket_pcie(a, b) }
}

/// The hybrid cube mesh of a DGX-1 with V100 GPUs: the number of links for each pair.
fn cube_mesh(a: usize, b: usize) -> Proximity {
    const LINKS: [[u8; 8]; 8] = [
        [0, 1, 1, 2, 2, 0, 0, 0],
        [1, 0, 2, 1, 0, 2, 0, 0],
        [1, 2, 0, 2, 0, 0, 1, 0],
        [2, 1, 2, 0, 0, 0, 0, 1],
        [2, 0, 0, 0, 0, 1, 1, 2],
        [0, 2, 0, 0, 1, 0, 2, 1],
        [0, 0, 1, 0, 1, 2, 0, 2],
        [0, 0, 0, 1, 2, 1, 2, 0],
    ];
    if LINKS[a][b] == 0 { OtherNode } else { NvLink(LINKS[a][b]) }
}

fn nvswitch(_: usize, _: usize) -> Proximity {
    NvLink(18)
}

/// Ranks take the GPUs in an order that follows no link.
fn gpu(rank: usize) -> usize {
    [3, 6, 0, 5, 2, 7, 1, 4][rank % 8]
}

fn cluster(machine: Machine, hosts: usize, slowest: LinkClass) -> Topology {
    placed_on((0..8 * hosts).map(|rank| rank / 8), slowest)
        .with_proximity(|a, b| machine(gpu(a), gpu(b)))
}

/// The path of every message that stays within a host, and its blocks.
fn paths(
    machine: Machine,
    hosts: usize,
    algorithm: Algorithm,
    collective: Collective,
    root: usize,
) -> Vec<(Proximity, u32)> {
    let schedules =
        schedules(algorithm, collective, root, &cluster(machine, hosts, LinkClass::Pcie));
    let local = messages(&schedules).into_iter().filter(|(from, to, _)| from / 8 == to / 8);
    local.map(|(from, to, span)| (machine(gpu(from), gpu(to)), span)).collect()
}

fn blocks_on(paths: &[(Proximity, u32)], wanted: Proximity) -> u32 {
    paths.iter().filter(|(path, _)| *path == wanted).map(|(_, span)| span).sum()
}

fn large_all_reduce(topology: Topology) -> Algorithm {
    let call = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(64 << 20));
    Planner::new(Arc::new(topology)).plan(&call).algorithm
}

#[test]
fn hosts_are_numbered_by_their_lowest_ranks() {
    let topology = placed([7, 2, 7, 9, 2]);
    assert_eq!((0..5).map(|rank| topology.host_of(rank)).collect::<Vec<_>>(), [0, 1, 0, 2, 1]);
    assert_eq!(topology.placement.order, [0, 2, 1, 4, 3]);
    assert_eq!((topology.cost(0, 2), topology.cost(0, 1)), (topology.within(), topology.across()));
}

#[test]
fn a_ring_crosses_between_sockets_once_each_way() {
    let ring = paths(two_socket_pcie, 1, Algorithm::Ring, Collective::AllGather, 0);
    let links = [PcieSwitch, NumaNode, OtherNode].map(|path| blocks_on(&ring, path) / 7);
    assert_eq!(links, [4, 2, 2]);
    assert_eq!(large_all_reduce(cluster(two_socket_pcie, 1, LinkClass::Pcie)), Algorithm::Ring);
}

#[test]
fn a_ring_through_several_hosts_crosses_between_sockets_once_on_each() {
    let chain = paths(two_socket_pcie, 3, Algorithm::Ring, Collective::Broadcast, 0);
    assert!(blocks_on(&chain, OtherNode) <= 4, "only the root's host may cross twice");
    let ring = paths(two_socket_pcie, 3, Algorithm::Ring, Collective::AllGather, 0);
    assert_eq!(blocks_on(&ring, OtherNode), 3 * 23);
}

#[test]
fn rings_and_trees_use_every_nvlink_pair() {
    let ring = paths(nvlink_pairs, 1, Algorithm::Ring, Collective::AllGather, 0);
    assert_eq!(blocks_on(&ring, NvLink(12)), 4 * 7);
    for root in 0..8 {
        let tree = paths(nvlink_pairs, 1, Algorithm::Binomial, Collective::Broadcast, root);
        assert_eq!([NvLink(12), NumaNode, OtherNode].map(|path| blocks_on(&tree, path)), [4, 2, 1]);
    }
    let halving = paths(nvlink_pairs, 1, Algorithm::Halving, Collective::AllReduce, 0);
    assert_eq!(
        [NvLink(12), NumaNode, OtherNode].map(|path| blocks_on(&halving, path)),
        [64, 32, 16]
    );
}

#[test]
fn rings_and_trees_stay_on_nvlink_in_a_partial_mesh() {
    let ring = paths(cube_mesh, 1, Algorithm::Ring, Collective::AllReduce, 0);
    assert!(ring.iter().all(|(path, _)| *path == NvLink(2)), "{ring:?}");
    let cases = [
        (1, Algorithm::Binomial, Collective::Reduce),
        (1, Algorithm::Ring, Collective::Broadcast),
        (1, Algorithm::Halving, Collective::AllReduce),
        (2, Algorithm::Doubling, Collective::AllReduce),
        (3, Algorithm::TwoLevel(Within::Ring, Across::Tree), Collective::AllReduce),
    ];
    for (hosts, algorithm, collective) in cases {
        for root in 0..8 {
            let used = paths(cube_mesh, hosts, algorithm, collective, root);
            assert!(!used.is_empty() && blocks_on(&used, OtherNode) == 0, "{algorithm}: {used:?}");
        }
    }
    assert_eq!(large_all_reduce(cluster(cube_mesh, 1, LinkClass::Pcie)), Algorithm::Ring);
}

#[test]
fn an_nvswitch_node_keeps_rank_order_and_goes_direct() {
    let topology = cluster(nvswitch, 1, LinkClass::NvLink);
    assert_eq!(topology.placement.order, [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(large_all_reduce(topology), Algorithm::TwoShot);
}

#[test]
fn a_host_too_large_to_search_fully_still_gets_a_good_ring() {
    let socket = |rank: usize| rank % 2;
    let path = |a, b| if socket(a) == socket(b) { NumaNode } else { OtherNode };
    let order = &placed_on([0; 32], LinkClass::Pcie).with_proximity(path).placement.order;
    let crossings = order.windows(2).filter(|pair| pair[0] % 2 != pair[1] % 2);
    assert_eq!(crossings.count(), 1);
}

#[test]
fn every_algorithm_is_right_on_reordered_hosts() {
    let uneven = placed_on((0..13).map(|rank| rank / 8), LinkClass::Pcie);
    let uneven = uneven.with_proximity(|a, b| cube_mesh(gpu(a), gpu(b)));
    for topology in [cluster(nvlink_pairs, 2, LinkClass::Pcie), uneven] {
        for collective in collectives() {
            for algorithm in Algorithm::all().filter(|it| it.applies(collective, &topology)) {
                for root in [2, 11] {
                    verify(algorithm, collective, root, &topology).unwrap();
                }
            }
        }
    }
}
