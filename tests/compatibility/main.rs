//! Files of the release still open, and every value in them arrives. `cargo xtask test rust-api
//! c-abi` checks the folders `api` and `c`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ccl::planning::{LinkSpeed, Tuning};
use ccl::raw::Collective::{self, AllGather, AllReduce};
use ccl::{IpFamily, Secret, Settings};
use ccl_core::Proximity;

fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility/files").join(file)
}

fn open(file: &str) -> Settings {
    let lookup = |name: &str| (name == "CCL_CONFIG").then(|| path(file).display().to_string());
    Settings::from_lookup(lookup).unwrap()
}

fn figures(speed: LinkSpeed) -> [u32; 3] {
    [speed.latency_ns, speed.overhead_ns, speed.bytes_per_us].map(Option::unwrap)
}

/// The collective, ranks, hosts, largest size and algorithm of each rule.
fn rules(tuning: &Tuning) -> Vec<(Collective, usize, usize, usize, &str)> {
    let rules = tuning.rules.iter();
    rules.map(|it| (it.collective, it.ranks, it.hosts, it.max_bytes, it.algorithm.name())).collect()
}

#[test]
fn every_key_with_a_field_sets_it() {
    let mut expected = Settings::default();
    expected.transports = Some(["shm", "ib", "tcp"].map(String::from).into());
    expected.plugins = vec![path("lib/libnoc.so"), "libother.so".into()];
    expected.network = Some("IB".into());
    (expected.p2p_disable, expected.shm_disable, expected.ib_disable) = (true, true, true);
    expected.host_id = Some("rack4-host2".into());
    expected.interfaces = Some("^docker,virbr".parse().unwrap());
    expected.family = Some(IpFamily::V6);
    (expected.sockets, expected.socket_threads) = (Some(2), Some(3));
    expected.gpudirect_level = Proximity::NumaNode;
    (expected.ib_hca, expected.ib_gid_index) = (Some("mlx5_0:1,mlx5_1".into()), Some(3));
    expected.timeout = Some(Duration::from_secs(900));
    expected.peer_timeout = Duration::from_millis(12_500);
    expected.late_warning = Duration::from_secs(45);
    (expected.exit_on_failure, expected.reproducible) = (true, true);
    (expected.min_ctas, expected.max_ctas) = (Some(4), Some(16));
    (expected.share_cuda_malloc, expected.host_device) = (true, true);
    expected.secret = Some(Secret::new("only an example"));
    expected.comm_id = Some("localhost:29400".into());

    // The other tests check these.
    let found = open("every-key.toml");
    (expected.algorithms, expected.protocols) = (found.algorithms.clone(), found.protocols.clone());
    expected.transport_variables = found.transport_variables.clone();
    expected.tuning = found.tuning.clone();
    assert_eq!(found, expected);
}

#[test]
fn the_filters_of_algorithms_and_protocols_apply() {
    let Settings { algorithms, protocols, .. } = open("every-key.toml");
    let allowed = |call| ["ring", "tree", "star"].map(|name| algorithms.allows(call, name));
    assert_eq!(allowed(AllGather), [true, false, false]);
    assert_eq!(allowed(AllReduce), [true, false, true]);
    assert_eq!(["LL", "Simple"].map(|name| protocols.allows(AllReduce, name)), [false, true]);
}

#[test]
fn every_other_key_is_passed_on_as_its_variable() {
    let variables = open("every-key.toml").transport_variables;
    let found: Vec<_> = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let expected = [
        "CCL_IB_PIN_BYTES=262144",
        "CCL_NEAR_NICS=mlx5_0",
        "CCL_NOC_LANES=4",
        "NCCL_COMM_BLOCKING=0",
        "NCCL_DEBUG=INFO",
        "NCCL_DEBUG_FILE=ccl.%h.%p.log",
        "NCCL_IB_PKEY=2",
        "NCCL_IB_RETRY_CNT=6",
        "NCCL_IB_SL=1",
        "NCCL_IB_TC=106",
        "NCCL_IB_TIMEOUT=18",
        "NCCL_NET_PLUGIN=ofi",
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_tuning_section_written_by_hand_opens_whole() {
    let tuning = open("every-key.toml").tuning;
    assert_eq!([tuning.within, tuning.across].map(figures), [[210, 40, 9000], [12000, 2500, 3100]]);
    let expected = [(AllReduce, 16, 2, 65536, "tree"), (AllGather, 16, 2, usize::MAX, "ring")];
    assert_eq!(rules(&tuning), expected);
}

/// The released `ccl tune` wrote this file, for three ranks with two host ids.
#[test]
fn the_output_of_ccl_tune_opens_whole() {
    let Settings { transports, tuning, .. } = open("tuned.toml");
    assert_eq!(transports.unwrap(), ["shm", "tcp"]);
    assert_eq!(figures(tuning.within), [19610, 1778, 1404]);
    assert_eq!(figures(tuning.across), [22778, 6310, 776]);
    let expected =
        [(16, "star+doubling"), (1024, "star"), (4096, "one-shot"), (usize::MAX, "star+binomial")];
    assert_eq!(rules(&tuning), expected.map(|(bytes, name)| (AllReduce, 3, 2, bytes, name)));
}
