use super::*;

fn parse(pairs: &[(&str, &str)]) -> Result<Settings> {
    Settings::from_lookup(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
}

#[test]
fn untidy_values_read_like_clean_ones() {
    let clean =
        [("CCL_TRANSPORT", "shm,tcp"), ("NCCL_SOCKET_FAMILY", "AF_INET6"), ("CCL_DEVICE", "cpu")];
    let untidy = [
        ("CCL_TRANSPORT", " SHM , Tcp,\r\n"),
        ("NCCL_SOCKET_FAMILY", "af_inet6 "),
        ("CCL_DEVICE", "CPU"),
        ("CCL_TIMEOUT", " "),
        ("NCCL_IB_GID_INDEX", "-1"),
        ("NCCL_P2P_DISABLE", "False"),
    ];
    assert_eq!(parse(&untidy).unwrap(), parse(&clean).unwrap());
}

#[test]
fn a_bad_value_is_named() {
    for pair in [
        ("CCL_TIMEOUT", "soon"),
        ("CCL_TIMEOUT", "NaN"),
        ("CCL_PEER_TIMEOUT", "0"),
        ("CCL_TRANSPORT", ","),
        ("CCL_DEVICE", "tpu"),
        ("NCCL_SHM_DISABLE", "maybe"),
        ("NCCL_SOCKET_IFNAME", "^="),
        ("NCCL_MAX_CTAS", "1.5"),
    ] {
        let error = parse(&[pair]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert_eq!(error.problem(), format!("{} is {:?}", pair.0, pair.1));
    }
}

#[test]
fn a_disabled_transport_is_not_allowed_even_when_listed() {
    let settings = parse(&[("CCL_TRANSPORT", "shm,tcp"), ("NCCL_SHM_DISABLE", "0x1")]).unwrap();
    assert_eq!(["shm", "ib", "tcp"].map(|name| settings.allows(name)), [false, false, true]);
}

#[test]
fn filters_follow_nccl() {
    let passes = |filter: &str| {
        let filter: NameFilter = filter.parse().unwrap();
        ["eth1", "eth10", "ib0"].map(|name| filter.matches(name))
    };
    assert_eq!(passes("eth1"), [true, true, false]);
    assert_eq!(passes("=eth1,ib0"), [true, false, true]);
    assert_eq!(passes("^eth"), [false, false, true]);
    assert_eq!(passes("^=eth1"), [false, true, true]);
}

#[test]
fn the_secret_is_not_printed() {
    let printed = format!("{:?}", parse(&[("CCL_SECRET", "swordfish")]).unwrap());
    assert!(printed.contains("Secret(..)") && !printed.contains("swordfish"));
}
