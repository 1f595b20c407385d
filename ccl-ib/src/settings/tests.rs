use ccl_core::transport::Identity;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn with(name: &str, value: &str) -> Result<Settings> {
    let identity = Identity::new(0, 2, [0; 16], [0; 16]);
    Settings::new(&Setup::new(identity, []).with_setting(name, value))
}

fn picked(text: &str) -> Vec<String> {
    let filter = with("NCCL_IB_HCA", text).unwrap().ports.unwrap();
    let ports = [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)].into_iter();
    let ports = ports.filter(|&(device, port)| filter.accepts(device, port));
    ports.map(|(device, port)| format!("{device}:{port}")).collect()
}

#[test]
fn ports_are_picked_in_nccls_syntax() {
    assert_eq!(picked("mlx5_1"), ["mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]);
    assert_eq!(picked("=mlx5_1"), ["mlx5_1:1", "mlx5_1:2"]);
    assert_eq!(picked("=mlx5_0:1,mlx5_1:2:0:1"), ["mlx5_0:1", "mlx5_1:2"]);
    assert_eq!(picked("^mlx5_1"), ["mlx5_0:1"]);
    assert_eq!(picked("^=mlx5_1"), ["mlx5_0:1", "mlx5_10:1"]);
    assert_eq!(picked(" = MLX5_0 , mlx5_1 : 2,\r\n"), ["mlx5_0:1", "mlx5_1:2"]);
}

#[test]
fn blank_and_minus_one_mean_unset() {
    assert!(with("NCCL_IB_HCA", " ").unwrap().ports.is_none());
    assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().gid_index, None);
    assert_eq!(with("NCCL_IB_GID_INDEX", " 3\r").unwrap().gid_index, Some(3));
    assert_eq!(with("NCCL_IB_TC", "0x6A").unwrap().traffic_class, 106);
    assert_eq!(with("NCCL_IB_RETRY_CNT", "13").unwrap().retries, 7);
}

#[test]
fn a_communicators_class_is_the_service_level_too() {
    let Settings { service_level, traffic_class, .. } = with("CCL_TRAFFIC_CLASS", "35").unwrap();
    assert_eq!((service_level, traffic_class), (3, 35));
}

#[test]
fn gpudirect_is_only_for_the_devices_that_are_named() {
    let allowed = |text| {
        let settings = with("CCL_GPUDIRECT_NICS", text).unwrap();
        ["mlx5_0", "mlx5_1", "mlx5_10"].map(|device| settings.allows_gpudirect(device))
    };
    assert_eq!(allowed(""), [false; 3]);
    assert_eq!(allowed("*"), [true; 3]);
    assert_eq!(allowed("eth0, mlx5_1"), [false, true, false]);
}

#[test]
fn a_bad_value_is_named() {
    for (name, value) in [
        ("NCCL_IB_HCA", "mlx5_0:first"),
        ("NCCL_IB_HCA", "^"),
        ("NCCL_IB_GID_INDEX", "256"),
        ("NCCL_IB_SL", "16"),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0/33"),
        ("NCCL_IB_TIMEOUT", "long"),
        ("CCL_IB_PIN_BYTES", "0"),
    ] {
        let error = with(name, value).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.problem().contains(name) && error.problem().contains(value), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_filter_is_refused_by_name_or_is_the_opposite_of_its_exclusion(
        text in "=?[m5_1:, é\r-]{1,12}",
        device in "[m5_1]{1,4}",
        port in 0..6u8,
    ) {
        match (PortFilter::new(&text), PortFilter::new(&format!("^{text}"))) {
            (Ok(with), Ok(without)) => {
                prop_assert_ne!(with.accepts(&device, port), without.accepts(&device, port));
            }
            (Err(error), Err(_)) => prop_assert!(error.problem().contains(PORTS)),
            other => prop_assert!(false, "{other:?}"),
        }
    }
}
