use ccl_core::plugin::Setup;
use ccl_core::transport::Identity;

use super::Fabric::*;
use super::*;

fn port(device: &str, gids: &[(u8, &str, Fabric)]) -> Port {
    let gid = |&(index, text, fabric): &(_, &str, _)| Gid {
        index,
        address: text.parse().unwrap(),
        fabric,
    };
    Port {
        device: device.into(),
        number: 1,
        gids: gids.iter().map(gid).collect(),
        ..Port::default()
    }
}

/// A table as ConnectX NICs have it, with a hole.
fn roce() -> Port {
    let gids = [
        (0, "fe80::1", RoceV1),
        (1, "fe80::1", RoceV2Ipv6),
        (2, "2001:db8::1", RoceV2Ipv6),
        (4, "::ffff:192.0.2.1", RoceV1),
        (5, "::ffff:192.0.2.1", RoceV2Ipv4),
    ];
    port("mlx5_0", &gids)
}

fn chosen(ports: &[Port], settings: &[(&str, &str)]) -> Result<Vec<(String, u8)>> {
    let setup = Setup::new(Identity::new(0, 2, [0; 16], [0; 16]), []);
    let setup = settings.iter().fold(setup, |setup, (name, to)| setup.with_setting(name, to));
    let chosen = choose(ports, &Settings::new(&setup)?)?;
    Ok(chosen.into_iter().map(|(port, gid)| (port.device.clone(), gid.index)).collect())
}

#[test]
fn the_most_routable_gid_is_chosen() {
    let mut port = roce();
    for best in [5, 2, 1, 4, 0] {
        assert_eq!(chosen(&[port.clone()], &[]).unwrap(), [("mlx5_0".into(), best)]);
        port.gids.retain(|gid| gid.index != best);
    }
}

#[test]
fn a_gid_index_applies_to_roce_alone() {
    let ports = [roce(), port("mlx5_1", &[(0, "fe80::2", InfiniBand)])];
    let chosen = chosen(&ports, &[("NCCL_IB_GID_INDEX", "2")]).unwrap();
    assert_eq!(chosen, [("mlx5_0".into(), 2), ("mlx5_1".into(), 0)]);
}

#[test]
fn a_missing_gid_lists_the_others() {
    let error = chosen(&[roce()], &[("NCCL_IB_GID_INDEX", "3")]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidSetting);
    assert!(error.problem().contains("5 (192.0.2.1, RoCE v2)"), "{error}");
}

#[test]
fn a_port_that_is_missing_or_down_lists_the_others() {
    let ports = [roce(), Port { defect: Some("down".into()), ..port("mlx5_1", &[]) }];
    for name in ["mlx5_1", "mlx4"] {
        let error = chosen(&ports, &[("NCCL_IB_HCA", name)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.problem().contains("mlx5_0:1, mlx5_1:1 (down)"), "{error}");
    }
    assert_eq!(chosen(&ports, &[]).unwrap().len(), 1);
}

#[test]
fn having_no_port_is_not_a_bad_setting() {
    assert_eq!(chosen(&[], &[]).unwrap_err().kind(), ErrorKind::Unavailable);
    let error = chosen(&[roce()], &[("NCCL_IB_HCA", "^mlx5")]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

#[test]
fn the_gid_filters_choose_where_they_can() {
    let mut port = roce();
    port.gids.push(Gid {
        index: 7,
        address: "::ffff:10.7.0.1".parse().unwrap(),
        fabric: RoceV2Ipv4,
    });
    for (filters, index) in [
        (&[("NCCL_IB_ADDR_RANGE", "10.0.0.0/8")][..], 7),
        (&[("NCCL_IB_ADDR_RANGE", "2001:db8::/32")], 2),
        (&[("NCCL_IB_ADDR_RANGE", "10.0.0.0/16")], 5),
        (&[("NCCL_IB_ADDR_FAMILY", "AF_INET6")], 2),
        (&[("NCCL_IB_ROCE_VERSION_NUM", "1")], 4),
        (&[("NCCL_IB_ROCE_VERSION_NUM", "1"), ("NCCL_IB_ADDR_FAMILY", "af_inet6")], 0),
        (&[("NCCL_IB_ADDR_RANGE", "10.0.0.0/8"), ("NCCL_IB_GID_INDEX", "1")], 1),
    ] {
        assert_eq!(chosen(&[port.clone()], filters).unwrap()[0].1, index, "{filters:?}");
    }
    let ports = [Port { device: "mlx5_9".into(), ..roce() }, port];
    let inside = chosen(&ports, &[("NCCL_IB_ADDR_RANGE", "10.0.0.0/8")]);
    assert_eq!(inside.unwrap(), [("mlx5_0".into(), 7)]);
}

#[test]
fn an_infiniband_port_takes_its_second_gid_if_that_has_a_flid() {
    for (second, index) in [("fec0:0:c001:1::2", 1), ("fec0:0:0:1::2", 0)] {
        let ports = [port("mlx5_0", &[(0, "fe80::2", InfiniBand), (1, second, InfiniBand)])];
        assert_eq!(chosen(&ports, &[]).unwrap()[0].1, index);
    }
}
