use std::sync::Arc;

use ccl::planning::{Algorithm, Planner, Topology};
use ccl::transports::{LinkClass, LinkCost};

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
        }
    }
}
