use std::path::Path;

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
        ("CCL_PORT_RANGE", "29500-29400"),
        ("CCL_PORT_RANGE", "0-100"),
        ("CCL_PORT_RANGE", "60000-70000"),
        ("CCL_REPRODUCIBLE", "maybe"),
        ("CCL_ALGO", "spiral"),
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

#[test]
fn a_named_network_rules_out_the_others() {
    let allowed = |net| {
        let settings = parse(&[("NCCL_NET", net)]).unwrap();
        ["shm", "ib", "tcp", "libfabric"].map(|name| settings.allows(name))
    };
    assert_eq!(allowed("socket"), [true, false, true, false]);
    assert_eq!(allowed("IB"), [true, true, false, false]);
    assert_eq!(allowed("AWS Libfabric"), [true, false, false, true]);
}

#[test]
fn protocols_are_chosen_call_by_call() {
    use ccl_core::Collective::{AllReduce, Broadcast};
    let filter = parse(&[("NCCL_PROTO", "simple; AllReduce: ^ll128")]).unwrap().protocols;
    let allowed = |call| ["LL", "LL128", "Simple"].map(|word| filter.allows(call, word));
    assert_eq!(allowed(Broadcast), [false, false, true]);
    assert_eq!(allowed(AllReduce), [true, false, true]);
    assert_eq!(filter.to_string(), "Simple;all_reduce:^LL128");
    for bad in ["fast", "allsort:LL", "^"] {
        assert!(with_files(&format!("proto = '{bad}'"), "", &[]).is_err(), "{bad}");
    }
}

/// Parses `pairs` over our own file and NCCL's, and writes `DIR` for their folder in errors.
fn with_files(own: &str, nccl: &str, pairs: &[(&str, &str)]) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path().to_str().unwrap();
    let config = format!("{home}/ccl.toml");
    std::fs::write(&config, own).unwrap();
    std::fs::write(format!("{home}/.nccl.conf"), nccl).unwrap();
    let parsed = parse(&[pairs, &[("CCL_CONFIG", &config), ("HOME", home)]].concat());
    parsed.map_err(|error| error.to_string().replace(home, "DIR"))
}

#[test]
fn a_file_reads_like_variables() {
    let file = "\u{feff}version = 1\r\ntransport = ['SHM', 'tcp']  # best first\r\n\r\n\
        socket_ifname = '^docker'\r\ntimeout = 1.5\r\nreproducible = true\r\nib_tc = 0x6a\r\n";
    let variables = [
        ("CCL_TRANSPORT", "shm,tcp"),
        ("NCCL_SOCKET_IFNAME", "^docker"),
        ("CCL_TIMEOUT", "1.5"),
        ("CCL_REPRODUCIBLE", "1"),
        ("NCCL_IB_TC", "106"),
    ];
    assert_eq!(with_files(file, "", &[]).unwrap(), parse(&variables).unwrap());
}

#[test]
fn the_environment_overrides_our_file_which_overrides_nccls() {
    let nccl =
        "# NCCL_IB_DISABLE=1\nNCCL_HOSTID=a\nNCCL_IB_HCA=a\rNCCL_COMM_ID = 'a' # b\r\nNCCL_PROTO=?";
    let own = "hostid = 'b'\nib_hca = 'b'\nmax_ctas = 4\nproto = 'LL'";
    let settings = with_files(own, nccl, &[("NCCL_HOSTID", "c"), ("NCCL_MAX_NCHANNELS", "8")]);
    let Settings { comm_id, ib_hca, host_id, max_ctas, ib_disable, .. } = settings.unwrap();
    assert_eq!([comm_id, ib_hca, host_id].map(Option::unwrap), ["a", "b", "c"]);
    assert_eq!((max_ctas, ib_disable), (Some(8), false));
}

#[test]
fn a_mistake_in_a_file_is_given_with_its_line() {
    for (file, expected) in [
        ("timeout = 1\n\ntimeuot = 2", "line 3: the key `timeuot` is unknown here; use one of: "),
        ("\n[network]\nmtu = 1", "line 2: the key `network` is unknown"),
        ("rank = 1", "line 1: the key `rank` is unknown"),
        ("\ntimeout = 'soon'", "line 2: CCL_TIMEOUT is \"soon\"; set it to a number"),
        ("transport = ['a,b']", "line 1: `transport` is ['a,b']; set it to"),
        ("\n\ntransport = shm", "line 3: "),
        ("timeout = 1\ntimeout = 2", "line 2: duplicate key"),
        ("version = 2\nnew = 1", "line 1: `version` is 2; set it to 1, or use a newer ccl"),
        ("shm_disable = 'maybe'", "line 1: NCCL_SHM_DISABLE is \"maybe\""),
        ("socket_ifname = '^='", "line 1: NCCL_SOCKET_IFNAME is \"^=\""),
        ("socket_family = 'IPv4'", "line 1: NCCL_SOCKET_FAMILY is \"IPv4\""),
        ("max_ctas = 1.5", "line 1: NCCL_MAX_CTAS is \"1.5\""),
        ("cross_nic = 3", "line 1: NCCL_CROSS_NIC is \"3\"; correct or remove it, as it must be"),
        ("[variables]\nNCCL_IB_SL = 1", "line 2: \"NCCL_IB_SL\" is no plugin's"),
        ("variables = 1", "line 1: `variables` is 1; set it to a table"),
        ("[variables]\ntimeout = 1", "line 2: \"timeout\" is no plugin's"),
    ] {
        let error = with_files(file, "", &[("CCL_TIMEOUT", "5")]).unwrap_err();
        assert!(error.starts_with(&format!("DIR/ccl.toml, {expected}")), "{error}");
    }
    let error = with_files("", "\nCCL_TIMEOUT=long", &[]).unwrap_err();
    assert!(error.starts_with("DIR/.nccl.conf, line 2: CCL_TIMEOUT is \"long\""), "{error}");
    assert_eq!(with_files("algoo = 1", "", &[]).unwrap_err().matches(" algo,").count(), 1);
}

#[test]
fn nccls_files_are_read_as_leniently_as_its_variables() {
    let settings = with_files("", "\nNCCL_MAX_CTAS=4ish", &[]).unwrap();
    assert_eq!(settings.max_ctas, Some(4));
    assert!(settings.provenance.warnings[0].contains(".nccl.conf, line 2, and counts as 4"));
    let warnings = parse(&[("NCCL_CONF_FILE", "/")]).unwrap().provenance.warnings;
    assert!(warnings[0].contains("/ is ignored: Is a directory"), "{warnings:?}");
}

#[test]
fn a_variable_that_has_gained_a_key_may_stay_among_the_variables() {
    let file = "[variables]\nNCCL_CROSS_NIC = 0\nNCCL_IB_ADDR_FAMILY = 'IPv4'";
    assert_eq!(with_files(file, "", &[]).unwrap(), with_files("cross_nic = 0", "", &[]).unwrap());
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    for (path, cause) in [("/no/such.toml", "No such file"), ("/dev/zero", "not a regular file")] {
        let error = parse(&[("CCL_CONFIG", path)]).unwrap_err().to_string();
        assert!(error.contains(path) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_pipe_is_refused_and_the_null_device_is_empty() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let pipe = pipe.to_str().unwrap();
    let error = parse(&[("CCL_CONFIG", pipe)]).unwrap_err().to_string();
    let warnings = parse(&[("NCCL_CONF_FILE", pipe)]).unwrap().provenance.warnings;
    assert!(error.contains("it is a pipe") && warnings[0].contains("it is a pipe"), "{error}");
    assert!(crate::sys::open_log_file(pipe.as_ref()).is_err());
    let empty = parse(&[("CCL_CONFIG", "/dev/null"), ("NCCL_CONF_FILE", "/dev/null")]).unwrap();
    assert!(empty.provenance.warnings.is_empty());
}

#[test]
fn deep_nesting_is_refused_on_a_small_stack() {
    let nested = |dots: usize, levels: usize| {
        let level = format!("{{{}a=", "a.".repeat(dots));
        format!("a={}1{}", level.repeat(levels), "}".repeat(levels))
    };
    let too_deep =
        [nested(78, 78), nested(0, 9), nested(9, 1), format!("a={}", "[".repeat(99_999))];
    let check = move || {
        for file in too_deep.into_iter().chain([format!("[{}a]", "a.".repeat(99_999))]) {
            let error = with_files(&file, "", &[]).unwrap_err();
            assert!(error.contains("line 1: this is nested more than 8"), "{error}");
        }
        assert!(with_files(&nested(8, 8), "", &[]).unwrap_err().contains("`a` is unknown"));
        let rule = "{collective = 'reduce', algorithm = 'ring', ranks = 2, hosts = 1}";
        let inline = format!("secret = '{}' # {0}\ntuning = {{rule = [{rule}]}}", ".[{".repeat(20));
        assert_eq!(with_files(&inline, "", &[]).unwrap().tuning.rules.len(), 1);
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn long_files_and_values_get_short_messages() {
    let long = "é".repeat(400_000);
    for file in
        [format!("timeout = '{long}'"), format!("'{long}' = 1"), format!("variables = '{long}'")]
    {
        assert!(with_files(&file, "", &[]).unwrap_err().len() < 1500);
    }
    let warnings = parse(&[("NCCL_MAX_CTAS", &long)]).unwrap().provenance.warnings;
    assert!(warnings[0].len() < 500 && warnings[0].contains("more bytes"));
    assert!(with_files(&"#".repeat((1 << 20) + 1), "", &[]).unwrap_err().contains("than 1 MiB"));
}

#[test]
fn a_file_may_be_full_of_variables() {
    let lines: String = (0..40_000).map(|number| format!("CCL_X{number}=1\n")).collect();
    let settings = with_files(&format!("[variables]\n{lines}"), "", &[]).unwrap();
    assert_eq!(settings.transport_variables.len(), 40_000);
}

#[test]
fn a_file_can_set_up_plugins() {
    let file = "plugins = ['/a.so', 'lib/b.so', 'c.so']\n[variables]\nCCL_FABRIC_LANES = 4";
    let Settings { plugins, transport_variables, .. } = with_files(file, "", &[]).unwrap();
    assert_eq!([&plugins[0], &plugins[2]], [Path::new("/a.so"), Path::new("c.so")]);
    assert!(plugins[1].is_absolute() && plugins[1].ends_with("lib/b.so"));
    assert_eq!(transport_variables, [("CCL_FABRIC_LANES".into(), "4".into())].into());
}

#[test]
fn a_variable_for_gpus_has_a_key_and_may_stay_under_variables() {
    for file in ["p2p_level = 'NVL'", "[variables]\nNCCL_P2P_LEVEL = 'NVL'"] {
        assert_eq!(with_files(file, "", &[]).unwrap().transport_variables["NCCL_P2P_LEVEL"], "NVL");
    }
}

#[test]
fn ranks_that_conflict_all_name_the_setting() {
    let ranks = crate::Builder::local_with(3, Settings::default()).unwrap().into_iter().enumerate();
    let ranks = ranks.map(|(rank, builder)| {
        let builder = builder.configure(|settings| settings.reproducible = rank == 2);
        std::thread::spawn(|| builder.build().unwrap_err())
    });
    for rank in ranks.collect::<Vec<_>>() {
        let error = rank.join().unwrap();
        assert_eq!(error.problem(), "CCL_REPRODUCIBLE is 0 on rank 0, but 1 on rank 2");
        assert_eq!((error.kind(), error.peer()), (ErrorKind::InvalidSetting, Some(2)));
    }
}

#[test]
fn the_manual_lists_every_variable() {
    let asked = std::cell::RefCell::new(Vec::new());
    let record = |name: &str| {
        asked.borrow_mut().push(name.to_owned());
        None
    };
    Settings::from_lookup(record).unwrap();
    let manual = include_str!("../../docs/settings.md");
    for name in asked.take().iter().filter(|name| name.contains("CCL_")) {
        assert!(manual.contains(&format!("`{name}`")), "docs/settings.md lacks {name}");
    }
}
