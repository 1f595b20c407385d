use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use super::*;
use crate::planning::algorithm::Algorithm;
use crate::planning::plan::footprint::Footprint;
use crate::planning::plan::{Plan, Planner, Protocol};
use crate::planning::schedule::Schedule;
use crate::planning::topology::Topology;
use crate::planning::topology::fixtures::{
    collectives, in_blocks, one_host, round_robin, schedules,
};
use crate::types::{Call, Collective, Counts, DataType, LinkClass, LinkCost, MIN_LINK_DEPTH, Op};

fn cluster(hosts: usize, per_host: usize, class: LinkClass, max_message: u32) -> Arc<Topology> {
    let names: Vec<_> =
        (0..hosts * per_host).map(|it| ((it / per_host) as u128).to_le_bytes()).collect();
    let mut across = LinkCost::typical(LinkClass::Network);
    (across.latency_ns, across.overhead_ns, across.bytes_per_us) = (3_000, 300, 50_000);
    across.max_message = max_message;
    Topology::new(&names, LinkCost::typical(class), across).with_nics_per_host(per_host).into()
}

fn rdma(hosts: usize, per_host: usize) -> Planner {
    Planner::for_gpus(cluster(hosts, per_host, LinkClass::NvLink, 1 << 30), 16, |_| true)
}

fn call(collective: Collective, bytes: usize) -> Call {
    Call::new(collective, DataType::U8, Counts::Even(bytes)).with_op(Op::Sum)
}

/// Runs each lane's stages for several rounds over links of the least depth.
fn ends(passes: &[Vec<Pass>]) -> bool {
    let mut lanes = Vec::new();
    for (rank, passes) in passes.iter().enumerate() {
        for lane in 0..passes[0].len() {
            let rounds = passes.iter().flat_map(move |it| [&it[lane]; 2 * MIN_LINK_DEPTH]);
            lanes.push((rank as u32, rounds.flatten().peekable()));
        }
    }
    let (mut waiting, mut moved) = (BTreeMap::<_, usize>::new(), true);
    while core::mem::take(&mut moved) {
        for (rank, stages) in &mut lanes {
            while let Some(stage) = stages.peek() {
                let sources = stage.iter().flat_map(|it| &it.sources).map(|it| it.operand);
                let from: Vec<_> = sources
                    .filter_map(|it| it.as_link())
                    .map(|(peer, channel)| (peer, *rank, channel))
                    .collect();
                let targets = stage.iter().flat_map(|it| &it.destinations);
                let to: Vec<_> = targets
                    .filter_map(|it| it.as_link())
                    .map(|(peer, channel)| (*rank, peer, channel))
                    .collect();
                let count = |link| waiting.get(link).copied().unwrap_or(0);
                if from.iter().any(|it| count(it) == 0)
                    || to.iter().any(|it| count(it) == MIN_LINK_DEPTH)
                {
                    break;
                }
                from.into_iter().for_each(|it| *waiting.entry(it).or_default() -= 1);
                to.into_iter().for_each(|it| *waiting.entry(it).or_default() += 1);
                (moved, _) = (true, stages.next());
            }
        }
    }
    lanes.iter_mut().all(|(_, stages)| stages.peek().is_none())
}

#[test]
fn no_schedule_deadlocks_in_stages() {
    let clusters =
        [&[2, 2][..], &[3, 3, 3], &[4; 4], &[2; 8], &[3, 1, 2], &[1, 7, 4, 2, 2], &[8, 8]];
    let clusters = clusters.map(in_blocks).into_iter().chain([round_robin(29, 9)]);
    for topology in (1..=18).map(one_host).chain(clusters) {
        for collective in collectives() {
            for algorithm in Algorithm::all().filter(|it| it.applies(collective, &topology)) {
                for root in [0, topology.ranks() / 2, topology.ranks() - 1] {
                    let schedules = schedules(algorithm, collective, root, &topology);
                    let staged =
                        schedules.iter().enumerate().map(|(rank, it)| passes(algorithm, it, rank));
                    assert!(
                        ends(&staged.collect::<Vec<_>>()),
                        "{algorithm} {collective} {root}, {topology:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_send_that_waits_for_a_receive_is_found_to_deadlock() {
    let schedules = schedules(Algorithm::OneShot, Collective::AllReduce, 0, &one_host(2));
    let as_one = schedules.iter().map(|it| vec![vec![vec![it.lanes[0].steps().collect()]]]);
    assert!(!ends(&as_one.collect::<Vec<_>>()));
}

#[test]
fn every_candidate_fits_the_queues() {
    use LinkClass::*;
    for (hosts, per_host) in [(1, 1), (1, 9), (1, 72), (2, 1), (3, 3), (2, 8), (64, 4), (512, 8)] {
        for (class, max_message, blocks) in
            [(NvLink, 1 << 30, 32), (HostMemory, 4096, 3), (Pcie, 256 << 10, 1)]
        {
            let planner =
                Planner::for_gpus(cluster(hosts, per_host, class, max_message), blocks, |_| true);
            let limits = planner.gpu_limits().unwrap();
            for collective in collectives() {
                for bytes in [0, 8, 1000, 5000, 70_001, 1 << 20, 3_333_333, 1 << 40] {
                    let candidates = planner.candidates(&call(collective, bytes));
                    assert!(!candidates.is_empty(), "{collective} {hosts} {per_host} {class:?}");
                    for plan in candidates.iter().map(|it| it.plan).filter(|it| !it.is_fused) {
                        let needs = Footprint::of(plan.algorithm, collective, planner.topology());
                        let (blocks, expansion) =
                            (plan.blocks.into(), StageCosts::of(plan.protocol).expansion);
                        let piece = piece_bytes(plan.chunk_bytes, blocks);
                        let (local, far) = (
                            piece * (needs.span * expansion) as usize,
                            plan.chunk_bytes * (needs.far_span * expansion) as usize,
                        );
                        let fits = (1..=limits.local.interpreter_blocks).contains(&blocks)
                            && usize::from(plan.stripes * plan.algorithm.channels()) <= QUEUES
                            && (needs.near_peers == 0 || local <= limits.local.slot_bytes)
                            && (needs.far_peers == 0 || far <= limits.network_slot_bytes)
                            && (plan.protocol == Protocol::Simple
                                || piece * blocks == plan.chunk_bytes);
                        assert!(
                            fits,
                            "{plan:?} for {bytes} of {collective}, {needs:?}, {limits:?}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn an_all_to_all_among_many_ranks_holds_few_links_at_once() {
    for bytes in [8, 4096, 1 << 20] {
        let planner = rdma(model::MOST_PEERS as usize / 8 + 1, 8);
        let plan = planner.plan(&call(Collective::AllToAll, bytes));
        let schedule = plan.algorithm.schedule(Collective::AllToAll, 0, planner.topology(), 5);
        for pass in passes(plan.algorithm, &schedule.unwrap(), 5) {
            assert!(pass.iter().flatten().flatten().count() <= 2 * PARTNERS, "{plan:?}");
        }
    }
}

#[test]
fn a_small_all_reduce_among_a_few_hosts_crosses_the_network_once() {
    for (hosts, per_host) in [(2, 1), (2, 2), (2, 4), (4, 2), (8, 1), (4, 8)] {
        let plan = rdma(hosts, per_host).plan(&call(Collective::AllReduce, 128));
        let is_once = plan.algorithm.name().ends_with("one-shot")
            || hosts == 2 && plan.algorithm.name().ends_with("doubling");
        assert!(is_once && plan.protocol == Protocol::Ll, "{hosts} x {per_host}: {plan:?}");
    }
}

#[test]
fn large_calls_use_every_rail_and_block_at_any_job_size() {
    use Collective::*;
    for hosts in [2, 8, 64, 512] {
        let planner = rdma(hosts, 8);
        for collective in [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce] {
            let plan = planner.plan(&call(collective, 1 << 32));
            let Footprint { far_span, .. } =
                Footprint::of(plan.algorithm, collective, planner.topology());
            let is_wide =
                plan.algorithm.name().contains('+') && !plan.algorithm.name().starts_with("star");
            let is_long = plan.chunk_bytes * far_span as usize >= 128 << 10;
            assert!(
                is_wide && is_long && plan.blocks == 16,
                "{collective}, {hosts} hosts: {plan:?}"
            );
        }
    }
}

#[test]
fn longer_sums_on_one_host_go_from_one_shot_to_two_and_from_ll_to_simple() {
    let fused = |planner: &Planner, bytes| {
        let Plan { algorithm, protocol, is_fused, .. } =
            planner.plan(&call(Collective::AllReduce, bytes));
        is_fused.then_some((algorithm, protocol))
    };
    let expected = [
        (Algorithm::OneShot, Protocol::Ll),
        (Algorithm::TwoShot, Protocol::Ll),
        (Algorithm::TwoShot, Protocol::Simple),
    ];
    assert_eq!([8, 128 << 10, 64 << 20].map(|it| fused(&rdma(1, 8), it)), expected.map(Some));
    let without_ll = Planner::for_gpus(rdma(1, 8).topology().clone(), 16, |_| false);
    assert_eq!(fused(&without_ll, 8).unwrap().1, Protocol::Simple);

    // The interpreter gets very many ranks, and long calls over a bus.
    assert_eq!(fused(&rdma(1, FUSED_RANKS + 1), 8), None);
    let on_bus = Planner::for_gpus(cluster(1, 4, LinkClass::Pcie, 1 << 30), 16, |_| true);
    assert!(fused(&on_bus, 8).is_some() && fused(&on_bus, 64 << 20).is_none());
}

/// Planners for one P2P domain over NVLink, with their rank counts.
fn domains(blocks: usize) -> impl Iterator<Item = (usize, Planner)> {
    let planner = move |ranks| {
        (ranks, Planner::for_gpus(cluster(1, ranks, LinkClass::NvLink, 1 << 30), blocks, |_| true))
    };
    (2..=18).chain([31, 32, 33, 64, FUSED_RANKS]).map(planner)
}

fn sizes() -> impl Iterator<Item = usize> {
    (0..34).flat_map(|power| [1 << power, (3 << power) + 1]).chain([0])
}

#[test]
fn no_call_within_a_domain_falls_to_the_interpreter() {
    for (ranks, planner) in [1, 2, 8, 32, 64].into_iter().flat_map(domains) {
        let local = planner.gpu_limits().unwrap().local;
        for (collective, bytes) in collectives().flat_map(|it| sizes().map(move |size| (it, size)))
        {
            let call = call(collective, bytes);
            let plan = planner.plan(&call);
            let (blocks, whole) = (usize::from(plan.blocks), fused::buffer_bytes(&call, ranks));
            let span = fused::span_bytes(&call, ranks, plan.algorithm == Algorithm::TwoShot);
            let fits = match plan.protocol {
                Protocol::Ll => 2 * span <= local.ll_slot_bytes,
                Protocol::Simple => plan.chunk_bytes <= blocks * local.simple_slot_bytes,
            };
            let is_fast = plan.is_fused
                && (whole > 512 || plan.protocol == Protocol::Ll)
                && (whole < 64 << 20 || blocks == local.blocks);
            assert!(fits && is_fast, "{plan:?} for {bytes} of {collective} among {ranks}");
            for (data_type, op) in [(DataType::I8, Op::Max), (DataType::F8E4M3, Op::Avg)] {
                let other = Call::new(collective, data_type, Counts::Even(bytes)).with_op(op);
                assert_eq!(planner.plan(&other), plan);
            }
        }
    }
}

#[test]
fn short_calls_within_a_domain_share_a_launch_that_fits_the_buffers() {
    for (ranks, planner) in [1, 8, 32].into_iter().flat_map(domains) {
        let local = planner.gpu_limits().unwrap().local;
        for bytes in sizes().filter(|it| it * ranks <= group::MAX_CALL_BYTES) {
            let mut group = group::GroupPlanner::new(&planner).unwrap();
            let kinds: Vec<_> = collectives().collect();
            for index in 0..group::MAX_CALLS {
                assert!(group.add(&call(kinds[index % kinds.len()], bytes >> (index % 3))));
                if ![1, 7, group::MAX_CALLS - 1].contains(&index) {
                    continue;
                }
                let plan = group.plan();
                let chunks: usize = group.members().iter().map(|it| it.under(&plan).1).sum();
                let fits = match plan.protocol {
                    Protocol::Ll => 2 * chunks * plan.chunk_bytes <= local.ll_slot_bytes,
                    Protocol::Simple => plan.chunk_bytes <= local.simple_slot_bytes,
                };
                assert!(fits && plan.blocks <= local.blocks, "{plan:?}, {bytes} among {ranks}");
            }
            assert!(!group.add(&call(Collective::AllReduce, 8)));
        }
    }
}

#[test]
fn short_rings_and_trees_are_fused_and_all_their_messages_fit() {
    for (ranks, planner) in domains(16) {
        let room = ranks * planner.gpu_limits().unwrap().local.ll_slot_bytes;
        for algorithm in ll_schedule::ALGORITHMS {
            let planner = planner.clone().with_algorithm(algorithm);
            for collective in collectives().filter(|it| algorithm.applies(*it, planner.topology()))
            {
                let received = |schedule: &Schedule| {
                    let steps = schedule.lanes.iter().flat_map(|it| it.steps());
                    let steps = steps.inspect(|it| assert_eq!(it.span, 1));
                    steps.flat_map(|it| it.sources).filter_map(|it| it.operand.as_link()).count()
                };
                let schedules = schedules(algorithm, collective, ranks / 2, planner.topology());
                let most = schedules.iter().map(received).max().unwrap();
                for bytes in sizes() {
                    let plan = planner.plan(&call(collective, bytes));
                    let fits = most * plan.chunk_bytes <= room;
                    let is_right = if plan.is_fused { fits } else { bytes > 16 << 10 };
                    assert!(
                        is_right && plan.algorithm == algorithm,
                        "{plan:?}, {collective}, {ranks}"
                    );
                }
            }
        }
    }
}
