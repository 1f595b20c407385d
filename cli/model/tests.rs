use std::sync::Arc;

use ccl::planning::{Algorithm, LinkSpeed, Planner, Topology};
use ccl::transports::{LinkClass, LinkCost};
use ccl_core::plan::gpu::{HEADER_BYTES, StageCosts};
use ccl_core::schedule::Layout;

use super::gpu::Gpus;
use super::graph::ScheduleGraph;
use super::hardware::{Hardware, Message};
use super::simulate::{Outcome, Simulator};
use super::*;

/// Hosts joined by 1 GB/s and 10 us, on which nothing else takes time to speak of.
fn cluster(hosts: u8, ranks_per_host: usize) -> Topology {
    let [mut within, mut across] = [LinkClass::NvLink, LinkClass::Network].map(LinkCost::typical);
    (within.latency_ns, within.overhead_ns, within.bytes_per_us) = (0, 0, u32::MAX);
    (across.latency_ns, across.overhead_ns, across.bytes_per_us) = (10_000, 0, 1000);
    within.stripes = 1;
    let names: Vec<_> = (0..hosts).flat_map(|host| vec![[host; 16]; ranks_per_host]).collect();
    Topology::new(&names, within, across)
}

fn simulated(topology: Topology, name: &str, collective: Collective, bytes: usize) -> Outcome {
    let call = call(collective, bytes, topology.ranks());
    let planner = Planner::new(Arc::new(topology)).with_algorithm(name.parse().unwrap());
    let outcome = Simulator { planner: &planner, cached: None }.time(&call);
    assert_eq!(outcome.algorithm.name(), name);
    outcome
}

#[track_caller]
fn assert_near(outcome: Outcome, nanos: f64) {
    assert!((outcome.nanos / nanos - 1.0).abs() < 0.01, "{} is not {nanos}", outcome.nanos);
}

#[test]
fn a_small_call_takes_the_latency_of_its_hops() {
    for (name, hops) in [("one-shot", 1.0), ("doubling", 3.0), ("binomial", 6.0), ("ring", 14.0)] {
        assert_near(simulated(cluster(8, 1), name, Collective::AllReduce, 8), hops * 10_000.0);
    }
}

#[test]
fn a_hosts_ranks_share_its_nics() {
    let time = |topology| simulated(topology, "one-shot", Collective::AllToAll, 8 << 20);
    // Four ranks each send 1 MiB to four others.
    let alone = time(cluster(2, 4)).nanos;
    assert!((1.0..1.05).contains(&(alone / f64::from(16 << 20))), "{alone}");
    assert!(time(cluster(2, 4).with_nics_per_host(4)).nanos < 0.3 * alone);
}

#[test]
fn a_long_pipeline_is_extrapolated_at_the_pace_of_its_links() {
    let outcome = simulated(cluster(6, 1), "ring", Collective::Broadcast, 1 << 30);
    assert_eq!(outcome.method, "extrapolated");
    assert_near(outcome, f64::from(1 << 30));
}

#[test]
fn every_algorithm_runs_to_its_end_and_is_no_faster_than_the_network_allows() {
    let (topology, bytes) = (cluster(3, 2), 600_000);
    for &collective in Collective::ALL.iter().filter(|it| **it != Collective::Barrier) {
        for algorithm in Algorithm::all().filter(|it| it.applies(collective, &topology)) {
            let outcome = simulated(topology.clone(), algorithm.name(), collective, bytes);
            assert!(outcome.nanos > bytes as f64 * 2.0 / 3.0, "{algorithm} {collective}");
            // The last chunks of this size are uneven, so some steps of a stage are empty.
            let call = call(collective, 2 * bytes + 4, topology.ranks());
            let (_, outcome) = on_gpus(topology.clone(), 8, true, algorithm.name(), &call);
            assert!(outcome.nanos > bytes as f64 * 4.0 / 3.0, "{algorithm} {collective} on GPUs");
        }
    }
}

/// GPUs with `blocks` blocks on `topology`. The time is without the launch.
fn on_gpus(
    topology: Topology,
    blocks: usize,
    ll: bool,
    name: &str,
    call: &Call,
) -> (Plan, Outcome) {
    let planner = Planner::for_gpus(Arc::new(topology), blocks, |_| ll);
    let planner = planner.with_algorithm(name.parse().unwrap());
    let mut outcome = Simulator { planner: &planner, cached: None }.time(call);
    assert_eq!(outcome.algorithm.name(), name);
    outcome.nanos -= f64::from(StageCosts::LAUNCH_NS);
    (planner.plan(call), outcome)
}

#[test]
fn a_small_call_on_gpus_takes_a_launch_and_the_hops_of_its_protocol() {
    let mut across = LinkSpeed::default();
    across.bytes_per_us = Some(u32::MAX);
    for (ll, protocol) in [(true, Protocol::Ll), (false, Protocol::Simple)] {
        let (costs, call) = (StageCosts::of(protocol), call(Collective::AllReduce, 8, 8));
        for (name, hops) in [("one-shot", 1), ("doubling", 3), ("binomial", 6), ("ring", 14)] {
            let topology = cluster(8, 1).with_speeds(LinkSpeed::default(), across);
            let (plan, outcome) = on_gpus(topology, 32, ll, name, &call);
            assert_eq!(plan.protocol, protocol);
            assert_near(outcome, f64::from(hops * (10_000 + costs.network_hop_ns)));
        }
        let (plan, outcome) = on_gpus(cluster(1, 8), 32, ll, "binomial", &call);
        assert!(!plan.is_fused);
        assert_near(outcome, f64::from(6 * costs.local_hop_ns));
    }
}

#[test]
fn ll_sends_twice_the_bytes_and_every_message_has_a_header() {
    let planner = Planner::for_gpus(Arc::new(cluster(2, 1)), 32, |_| true);
    let mut plan = planner.plan(&call(Collective::Broadcast, 8, 2));
    plan.chunk_bytes = 4096;
    for (protocol, on_link) in [(Protocol::Simple, 4096), (Protocol::Ll, 8192)] {
        plan.protocol = protocol;
        let message = Message { from: 0, to: 1, queue: 0, bytes: 4096.0, span: 1 };
        let hop = f64::from(10_000 + StageCosts::of(protocol).network_hop_ns);
        let arrival = Gpus::new(planner.topology(), plan, 2).transfer(message, 0.0);
        assert_eq!(arrival, hop + (on_link + HEADER_BYTES) as f64);
    }
}

#[test]
fn a_gpu_moves_no_more_than_its_blocks_can() {
    let call = call(Collective::Broadcast, 256 << 20, 2);
    let per_block = f64::from(StageCosts::of(Protocol::Simple).block_bytes_per_us) / 1e3;
    for blocks in [1, 2] {
        let (plan, outcome) = on_gpus(cluster(1, 2), blocks, false, "ring", &call);
        assert_eq!(usize::from(plan.blocks), blocks);
        let least = f64::from(256 << 20) / per_block / blocks as f64;
        assert!((1.0..2.5).contains(&(outcome.nanos / least)), "{} for {least}", outcome.nanos);
    }
}

#[test]
fn a_gpus_stripes_hide_the_latency_of_each_others_rounds() {
    let call = call(Collective::AllReduce, 16 << 20, 2);
    let planner = Planner::for_gpus(Arc::new(cluster(2, 1)), 32, |_| false);
    let mut plan = planner.plan(&call);
    (plan.chunk_bytes, plan.blocks) = (16 << 10, 32);
    let graph = ScheduleGraph::new(Algorithm::OneShot, &call, &planner).unwrap();
    let [one, four] = [1, 4].map(|stripes| {
        let mut gpus = Gpus::new(planner.topology(), plan, graph.lanes.len() * stripes);
        let layout = Layout::new(&call, graph.parts, plan.chunk_bytes);
        *replay::run(&graph, layout, layout.rounds(), stripes, &mut gpus).last().unwrap()
    });
    let on_link = f64::from(16 << 20);
    assert!(one > on_link + 1024.0 * 10_000.0, "{one}");
    assert!((1.0..1.02).contains(&(four / on_link)), "{four}");
}

#[test]
fn every_pass_of_a_long_exchange_is_extrapolated() {
    let call = call(Collective::AllToAll, 9 << 29, 9);
    let (_, outcome) = on_gpus(cluster(9, 1), 32, false, "pairwise", &call);
    assert_eq!(outcome.method, "extrapolated");
    // Nine ranks pair up in nine turns, in each of which one rank has no partner.
    let turns = outcome.nanos / f64::from(1 << 29);
    assert!((8.9..9.3).contains(&turns), "{turns}");
}

#[test]
fn a_fused_kernel_takes_the_planners_time() {
    let planner = Planner::for_gpus(Arc::new(cluster(1, 4)), 32, |_| true);
    let call = call(Collective::AllReduce, 1 << 20, 4);
    assert!(planner.plan(&call).is_fused);
    let outcome = Simulator { planner: &planner, cached: None }.time(&call);
    assert_eq!(outcome.method, "formula");
    assert_eq!(outcome.nanos, planner.predict(&call).as_nanos() as f64);
}
