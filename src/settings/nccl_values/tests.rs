use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::settings::sources::Sources;
use crate::{Settings, Variable};

fn sources(name: &str, value: &str) -> Sources {
    Sources::of_lookup(&|asked| (asked == name).then(|| value.into())).unwrap()
}

fn warnings(settings: &Settings) -> &[String] {
    &settings.provenance.warnings
}

#[test]
fn a_value_with_which_nccl_starts_is_read_as_there_with_one_warning() {
    for (name, written, meant) in [
        ("NCCL_IB_TIMEOUT", "50", "0"),
        ("NCCL_IB_TIMEOUT", "22s", "22"),
        ("NCCL_IB_TIMEOUT", "-5", ""),
        ("NCCL_IB_RETRY_CNT", "1000", "7"),
        ("NCCL_IB_SL", "17", "1"),
        ("NCCL_IB_TC", "0x16A", "106"),
        ("NCCL_IB_PKEY", "0x8001", ""),
        ("NCCL_IB_GID_INDEX", "3,3", "3"),
        ("NCCL_IB_GID_INDEX", "256", ""),
        ("NCCL_IB_HCA", "^", ""),
        ("NCCL_IB_HCA", "=mlx5_0:1x,:2,mlx5_1:-1", "=mlx5_0:1,mlx5_1"),
        ("NCCL_IB_ADDR_FAMILY", "ipv6", ""),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0", ""),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0/33", ""),
        ("NCCL_IB_ROCE_VERSION_NUM", "v2", ""),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "on", "0"),
        ("NCCL_IB_ECE_ENABLE", "2", "1"),
        ("NCCL_CROSS_NIC", "3", ""),
        ("NCCL_TOPO_FILE", "/no/such.xml", ""),
        ("NCCL_SOCKET_FAMILY", "IPv4", ""),
        ("NCCL_SOCKET_IFNAME", "^=", ""),
        ("NCCL_SOCKET_IFNAME", "#", ""),
        ("NCCL_SOCKET_IFNAME", "absent0:1", "absent0"),
        ("NCCL_NET_GDR_LEVEL", "P2C", "PXB"),
        ("NCCL_NET_GDR_LEVEL", "C2C", "LOC"),
        ("NCCL_NET_GDR_LEVEL", "10", "SYS"),
        ("NCCL_NET_GDR_LEVEL", "-1", ""),
        ("NCCL_NET_PLUGIN", "", "none"),
        ("NCCL_NET_PLUGIN", " , ", "none"),
        ("NCCL_SHM_DISABLE", "maybe", "0"),
        ("NCCL_P2P_DISABLE", "1;", "1"),
        ("NCCL_MAX_CTAS", "1.5", "1"),
        ("NCCL_MIN_NCHANNELS", "99999999999999999999", ""),
        ("NCCL_NSOCKS_PERTHREAD", "4 # four", "4"),
        ("NCCL_COMM_BLOCKING", "2", ""),
        ("NCCL_COMM_ID", "head:29400:1,other:1", "head:29400"),
        ("NCCL_PROTO", "^", ""),
        ("NCCL_ALGO", "Auto", ""),
        ("NCCL_ALGO", "^CollNet,Tree;allsort:ring", "^Tree"),
        ("NCCL_ALGO", "ring;allreduce::tree:x", "ring;allreduce:tree"),
    ] {
        let settings = sources(name, written).settings().unwrap();
        let expected = match meant {
            "" => Settings::default(),
            _ => sources(name, meant).settings().unwrap(),
        };
        assert_eq!(settings, expected, "{name}={written}");
        assert_eq!(warnings(&expected), [""; 0]);
        let [warning] = warnings(&settings) else { panic!("{name}={written}: {settings:?}") };
        assert!(warning.starts_with(&format!("{name} is {:?}", written.trim())), "{warning}");
        let listed = sources(name, written).into_list();
        assert!(matches!(&listed[..], [Variable { warning: Some(_), .. }]), "{listed:?}");
    }
}

#[test]
fn usual_values_cause_no_warning() {
    for (name, value) in [
        ("NCCL_IB_TIMEOUT", "22"),
        ("NCCL_IB_TC", "0x6A"),
        ("NCCL_IB_GID_INDEX", "-1"),
        ("NCCL_IB_HCA", "^=mlx5_0:1,mlx5_1:2:0:1,"),
        ("NCCL_IB_ADDR_RANGE", "fd00::/8"),
        ("NCCL_IB_DISABLE", "True"),
        ("NCCL_SOCKET_IFNAME", "l"),
        ("NCCL_COMM_ID", "[fd00::1]:29400"),
        ("NCCL_COMM_ID", "2001:1::1:29400"),
        ("NCCL_COMM_BLOCKING", "off"),
        ("NCCL_NVLS_ENABLE", "whatever"),
    ] {
        assert_eq!(warnings(&sources(name, value).settings().unwrap()), [""; 0], "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_nccl_variable_can_be_refused(value in "[-+^=,:;/ \\[\\]0-9xaé]{0,24}") {
        let names = crate::settings::names::Names::new();
        for name in names.with_keys().filter(|name| name.starts_with("NCCL_")) {
            let settings = sources(name, &value).settings();
            prop_assert!(settings.is_ok(), "{name}: {settings:?}");
        }
    }
}
