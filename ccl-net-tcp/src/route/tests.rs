use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::Interface;

/// Each entry is an interface's number, an address with its prefix length, and Mb/s.
fn endpoints(entries: &[(u8, &str, u32)]) -> Vec<Endpoint> {
    let endpoint = |&(device, subnet, megabits): &(u8, &str, u32)| {
        let (ip, prefix_len) = subnet.split_once('/').unwrap();
        let interface = Interface::new("none", ip.parse().unwrap(), prefix_len.parse().unwrap());
        Endpoint::new(&interface.with_speed(megabits), 1, device)
    };
    entries.iter().map(endpoint).collect()
}

fn route(ours: &[(u8, &str, u32)], theirs: &[(u8, &str, u32)]) -> Route {
    Route::new(
        Address { host: [1; 16], endpoints: &endpoints(ours) },
        Address { host: [2; 16], endpoints: &endpoints(theirs) },
    )
}

fn order(route: &Route, channel: u8) -> Vec<String> {
    route.candidates(channel).iter().map(|address| address.ip().to_string()).collect()
}

#[test]
fn our_subnets_come_first_and_our_own_addresses_last() {
    let ours = [(0, "172.17.0.1/16", 0), (1, "10.0.0.1/24", 0)];
    let theirs = [
        (0, "172.17.0.1/16", 0),
        (1, "fd00::2/64", 0),
        (2, "10.9.0.2/24", 0),
        (3, "10.0.0.2/24", 0),
    ];
    assert_eq!(order(&route(&ours, &theirs), 1), ["10.0.0.2", "10.9.0.2", "fd00::2", "172.17.0.1"]);
}

#[test]
fn another_hosts_loopback_is_tried_only_if_it_has_nothing_else() {
    let (loopback, ours) = ((0, "127.0.0.1/8", 0), [(0, "10.0.0.1/24", 0)]);
    assert_eq!(order(&route(&ours, &[loopback, (1, "10.9.0.2/24", 0)]), 1), ["10.9.0.2"]);
    assert_eq!(order(&route(&ours, &[loopback]), 1), ["127.0.0.1"]);
}

#[test]
fn a_slow_interface_is_a_fallback_and_no_stripe() {
    let ours = [(0, "10.0.0.1/24", 1_000), (1, "10.1.0.1/24", 10_000)];
    let route = route(&ours, &[(0, "10.0.0.2/24", 1_000), (1, "10.1.0.2/24", 100_000)]);
    assert_eq!((route.cost().stripes, route.cost().bytes_per_us), (1, 1_250));
    assert_eq!(order(&route, 2), ["10.1.0.2", "10.0.0.2"]);
}

#[test]
fn equal_interfaces_are_striped_and_two_addresses_of_one_are_not() {
    let ours = [(0, "10.0.0.1/24", 1_000), (0, "fd00::1/64", 1_000), (1, "10.1.0.1/24", 1_000)];
    let theirs = [(0, "10.0.0.2/24", 1_000), (0, "fd00::2/64", 1_000), (1, "10.1.0.2/24", 1_000)];
    let route = route(&ours, &theirs);
    assert_eq!((route.cost().stripes, route.cost().bytes_per_us), (2, 250));
    assert_eq!(order(&route, 1), ["10.0.0.2", "10.1.0.2", "fd00::2"]);
    assert_eq!(order(&route, 2), ["10.1.0.2", "10.0.0.2", "fd00::2"]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_address_is_refused_or_gives_a_usable_route(
        entries in proptest::collection::vec(any::<[u8; size_of::<Endpoint>()]>(), 0..20),
        head in prop_oneof![Just(16), 0..40usize],
        channel: u8,
    ) {
        let bytes = [vec![7; head], entries.concat()].concat();
        let ours = endpoints(&[(0, "::/0", u32::MAX)]);
        if let Some(theirs) = Address::decode(&bytes) {
            let route = Route::new(Address { host: [1; 16], endpoints: &ours }, theirs);
            prop_assert!(!route.candidates(channel).is_empty());
            prop_assert!(route.cost().stripes > 0 && route.cost().bytes_per_us > 0);
        } else {
            prop_assert!(head != 16 || !(1..=16).contains(&entries.len()));
        }
    }
}
