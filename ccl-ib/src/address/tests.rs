use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn endpoint(gid: &str, fabric: Fabric, gigabits: u32, preferred: bool) -> Endpoint {
    let port = Port { bytes_per_us: gigabits * 125, ..Port::default() };
    Endpoint::new(&port, Gid { index: 0, address: gid.parse().unwrap(), fabric }, preferred)
}

fn roce(ip: &str, gigabits: u32) -> Endpoint {
    endpoint(&format!("::ffff:{ip}"), Fabric::RoceV2Ipv4, gigabits, true)
}

fn rank(rank: usize, ports: &[Endpoint]) -> Address {
    let listeners = vec!["127.0.0.1:7".parse().unwrap(), "[::1]:9".parse().unwrap()];
    Address { rank, ports: ports.into(), keeps_rails: false, listeners: Listeners(listeners) }
}

#[test]
fn rails_pair_up_by_subnet_and_slow_ports_are_left_out() {
    let here = rank(0, &[roce("10.9.0.1", 25), roce("10.0.0.1", 200), roce("10.0.1.1", 200)]);
    let there = rank(1, &[roce("10.9.0.2", 25), roce("10.0.1.2", 200), roce("10.0.0.2", 200)]);
    assert_eq!(here.pairs(&there), [(1, 2), (2, 1)]);
}

#[test]
fn routed_rails_pair_up_by_position_and_ranks_start_on_different_ones() {
    let ports = [roce("10.0.0.1", 200), roce("10.1.0.1", 200)];
    let there = rank(2, &[roce("10.0.7.1", 200), roce("10.1.7.1", 200)]);
    assert_eq!(rank(0, &ports).pairs(&there), [(0, 0), (1, 1)]);
    assert_eq!(rank(1, &ports).pairs(&there), [(1, 1), (0, 0)]);
}

#[test]
fn preferred_ports_are_used_alone() {
    let ports =
        |near| [0, 1, 2].map(|port| endpoint("fe80::1", Fabric::InfiniBand, 400, port == near));
    assert_eq!(rank(0, &ports(2)).pairs(&rank(1, &ports(1))), [(2, 1)]);
}

#[test]
fn a_faster_port_beats_the_nearest_only_if_that_has_less_than_half_its_speed() {
    let pairs = |gigabits, is_other_near| {
        let ports = [(400, is_other_near), (gigabits, true)]
            .map(|(gigabits, is_near)| endpoint("fe80::1", Fabric::InfiniBand, gigabits, is_near));
        rank(0, &ports).pairs(&rank(1, &ports))
    };
    assert_eq!(pairs(200, false), [(1, 1)]);
    assert_eq!(pairs(100, false), [(0, 0)]);
    assert_eq!(pairs(200, true), [(0, 0)]);
}

#[test]
fn links_keep_to_each_ranks_nearest_port_across_subnets_unless_rails_are_kept() {
    let ports = |host: usize, near: usize| {
        let gid = |port| format!("::ffff:10.0.{port}.{host}");
        [0, 1, 2, 3].map(|port| Endpoint {
            rail: port as u8,
            ..endpoint(&gid(port), Fabric::RoceV2Ipv4, 400, port == near)
        })
    };
    for (here, there) in (0..16).map(|pair| (pair / 4, pair % 4)) {
        let (local, remote) = (rank(here, &ports(1, here)), rank(4 + there, &ports(2, there)));
        assert_eq!(local.pairs(&remote), [(here, there)]);
        assert_eq!(local.pairs(&Address { keeps_rails: true, ..remote }), [(here, here)]);
    }
    // The peer's first port is down, so its others have moved up in the list.
    let remote = Address { keeps_rails: true, ..rank(1, &ports(2, 3)[1..]) };
    assert_eq!(rank(0, &ports(1, 2)).pairs(&remote), [(2, 1)]);
}

#[test]
fn infiniband_subnets_reach_each_other_by_flid() {
    let [own, other_switch, other_subnet, unrouted] =
        ["fec0:0:c001:1::1", "fec0:0:c002:1::2", "fec0:0:c003:2::3", "fec0:0:0:2::4"]
            .map(|gid| endpoint(gid, Fabric::InfiniBand, 400, true));
    let path = |to| (own.can_reach(&to), own.routed_lid(&to));
    let expected = [(true, None), (true, Some(0xc003)), (false, None)];
    assert_eq!([other_switch, other_subnet, unrouted].map(path), expected);
}

#[test]
fn other_fabrics_and_infiniband_subnets_are_out_of_reach() {
    let here = rank(0, &[endpoint("fe80::1", Fabric::InfiniBand, 400, true)]);
    let there =
        rank(1, &[roce("10.0.0.1", 400), endpoint("fec0::1", Fabric::InfiniBand, 400, true)]);
    assert_eq!(here.pairs(&there), []);
}

fn any_address() -> impl Strategy<Value = Address> {
    let port = (0..3, 1..3u32, any::<bool>()).prop_map(|(subnet, speed, preferred)| {
        let gid = format!("::ffff:10.0.{subnet}.1");
        Endpoint { rail: subnet as u8, ..endpoint(&gid, Fabric::RoceV2Ipv4, speed, preferred) }
    });
    (0..1000usize, vec(port, 1..6), any::<bool>())
        .prop_map(|(number, ports, keeps_rails)| Address { keeps_rails, ..rank(number, &ports) })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn both_ends_choose_the_same_pairs(here in any_address(), there in any_address()) {
        prop_assume!(here.rank != there.rank);
        let mirrored: Vec<_> = there.pairs(&here).into_iter().map(|(a, b)| (b, a)).collect();
        prop_assert!(!mirrored.is_empty());
        prop_assert_eq!(here.pairs(&there), mirrored);
    }

    #[test]
    fn only_a_whole_address_decodes(address in any_address(), cut: prop::sample::Index) {
        let bytes = address.encode();
        prop_assert_eq!(Address::decode(&bytes), Some(address));
        prop_assert_eq!(Address::decode(&bytes[..cut.index(bytes.len())]), None);
        prop_assert_eq!(Address::decode(&[&bytes[..], &[0]].concat()), None);
    }

    #[test]
    fn a_damaged_address_pairs_only_ports_that_exist(
        address in any_address(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..8),
    ) {
        let mut bytes = address.encode();
        damage.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
        if let Some(damaged) = Address::decode(&bytes) {
            let exists = |(here, there)| here < address.ports.len() && there < damaged.ports.len();
            prop_assert!(address.pairs(&damaged).into_iter().all(exists));
        }
    }
}
