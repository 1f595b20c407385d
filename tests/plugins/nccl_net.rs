//! Network plugins for NCCL, loaded by `NCCL_NET_PLUGIN`.

mod direct;

use std::path::PathBuf;
use std::sync::Mutex;

use ccl::Communicator;

use crate::support::Ranks;
use crate::{
    check_collectives, check_conformance, check_death, check_placement, compile, on_hosts, refusal,
};

fn mock(flags: &[&str], name: &str) -> PathBuf {
    compile("tests/plugins/nccl_net.c", flags, name)
}

fn working() -> PathBuf {
    mock(&["-DVERSION=11"], "mock.so")
}

fn failing_in(function: &str, name: &str) -> PathBuf {
    mock(&["-DVERSION=11", &format!("-DFAULT={function:?}")], name)
}

/// The warnings that this process logs.
struct Warnings(Mutex<Vec<String>>);

impl Warnings {
    fn collect() -> &'static Self {
        static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
        log::set_logger(&WARNINGS).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        &WARNINGS
    }

    #[track_caller]
    fn expect_one(&self, text: &str) {
        let lines = self.0.lock().unwrap();
        assert_eq!(lines.iter().filter(|line| line.contains(text)).count(), 1, "{lines:?}");
    }
}

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn the_adapter_conforms() {
    Ranks::new(1).env("NCCL_NET_PLUGIN", working()).run(|_| check_conformance("nccl-net"));
}

#[test]
fn version_10_is_found_by_its_suffix_after_one_that_is_missing() {
    let (file, placement) =
        (mock(&["-DVERSION=10", "-DSTRICT_CLOSE=1"], "libnccl-net-mock.so"), [0, 0, 1, 1]);
    let ranks = on_hosts(&placement).env("LD_LIBRARY_PATH", file.parent().unwrap());
    ranks
        .env("NCCL_NET_PLUGIN", "absent, mock")
        .run(|rank| check_placement(&placement, rank, "nccl-net"));
}

#[test]
fn versions_8_9_and_12_carry_collectives() {
    for version in ["-DVERSION=8", "-DVERSION=9", "-DVERSION=12"] {
        let ranks = on_hosts(&[0, 1]).env("NCCL_NET_PLUGIN", mock(&[version], "mock.so"));
        ranks.run(|_| check_collectives(|_| "nccl-net"));
    }
}

#[test]
fn version_11_is_found_under_the_usual_name() {
    let file = mock(&["-DVERSION=11", "-DSTRICT_CLOSE=1"], "libnccl-net.so");
    let ranks = on_hosts(&[0, 1, 2]).env("LD_LIBRARY_PATH", file.parent().unwrap());
    ranks.env("NCCL_IB_DISABLE", "1").run(|_| check_collectives(|_| "nccl-net"));
}

#[test]
fn an_installed_plugin_is_passed_over_if_it_cannot_start_or_is_not_wanted() {
    let unwanted = mock(&["-DVERSION=11"], "libnccl-net.so");
    for (file, setting) in [
        (failing_in("init", "libnccl-net.so"), "libnccl-net.so"),
        (unwanted.clone(), "None"),
        (unwanted, ""),
    ] {
        let ranks = on_hosts(&[0, 1]).env("LD_LIBRARY_PATH", file.parent().unwrap());
        ranks.env("NCCL_NET_PLUGIN", setting).env("NCCL_IB_DISABLE", "1").run(|rank| {
            assert_eq!(Communicator::from_env().unwrap().transport_to(1 - rank), Some("tcp"));
        });
    }
}

#[test]
fn an_installed_plugin_that_is_unusable_causes_one_warning() {
    let lacks_a_library = mock(&["-Dusleep=absent_function"], "libnccl-net.so");
    for file in [failing_in("init", "libnccl-net.so"), lacks_a_library] {
        let ranks = Ranks::new(1).env("LD_LIBRARY_PATH", file.parent().unwrap());
        ranks.env("NCCL_IB_DISABLE", "1").run(|_| {
            let warnings = Warnings::collect();
            (0..2).for_each(|_| drop(ccl::Builder::local(1).unwrap().remove(0).build().unwrap()));
            warnings.expect_one("going on without `nccl-net`");
        });
    }
}

/// The program has no logger, and `NCCL_DEBUG` is not set.
#[test]
fn a_fall_back_to_tcp_is_warned_of_once_with_its_cause() {
    let old = mock(&["-DVERSION=10", "-DncclNetPlugin_v10=ncclNetPlugin_v7"], "libnccl-net.so");
    let job = || on_hosts(&[0, 1]).env("NCCL_IB_DISABLE", "1");
    for (ranks, cause) in [
        (job().env("LD_LIBRARY_PATH", old.parent().unwrap()), "libnccl-net.so lacks the symbols"),
        (job().env("NCCL_NET_PLUGIN", "spcx"), "NCCL_NET_PLUGIN is set, but NCCL plugin spcx"),
        (job().rank_env(0, "NCCL_NET_PLUGIN", working()), "rank 1 has no usable plugin"),
    ] {
        let body = |_| (0..2).for_each(|_| drop(Communicator::from_env().unwrap()));
        ranks.supervise(body, |job| {
            job.expect_success();
            let stderr = job[0].stderr();
            assert!(stderr.starts_with("ccl: rank 0 reaches rank 1 over TCP"), "{job}");
            assert!(stderr.contains(cause) && stderr.lines().count() == 1, "{job}");
        });
    }
}

/// Only the first rank starts the plugin, which sets the variable as AWS's may.
#[test]
fn a_plugin_that_sets_nccl_proto_does_not_make_ranks_differ() {
    let ranks = Ranks::new(2).rank_env(0, "NCCL_NET_PLUGIN", working());
    ranks.env("MOCK_NET", "sets-proto").run(|rank| {
        (0..2).for_each(|_| drop(Communicator::from_env().unwrap()));
        assert_eq!(std::env::var_os("NCCL_PROTO").is_some(), rank == 0);
    });
}

/// vLLM lifts the variable for a communicator that it shares with a trainer.
#[test]
fn a_later_nccl_proto_counts_where_it_is_not_to_be_cached() {
    let ranks = Ranks::new(2).env("NCCL_NET_PLUGIN", working()).env("MOCK_NET", "sets-proto");
    ranks.env("NCCL_NO_CACHE", "NCCL_ALGO,NCCL_PROTO").run(|_| {
        drop(Communicator::from_env().unwrap());
        let protocols = ccl::Settings::from_env().unwrap().protocols;
        assert!(!protocols.allows(ccl::raw::Collective::AllReduce, "LL"));
    });
}

#[test]
fn a_killed_rank_is_named() {
    check_death(on_hosts(&[0, 1, 2]).env("NCCL_NET_PLUGIN", working()), "nccl-net");
}

#[test]
fn a_plugin_that_was_asked_for_must_start() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "net_plugin = 'absent'").unwrap();
    let path = config.path().to_str().unwrap();
    refusal(&[("CCL_CONFIG", path)], &["libnccl-net-absent.so", "No such file"]);
    for (file, cause) in [
        (
            mock(&["-DVERSION=10", "-DncclNetPlugin_v10=ncclNetPlugin_v7"], "old.so"),
            "ncclNetPlugin_v8 to ncclNetPlugin_v12",
        ),
        (failing_in("init", "mock.so"), "system error (2) in `init`: cable 7 is cut"),
    ] {
        let file = file.to_str().unwrap();
        refusal(&[("NCCL_NET_PLUGIN", file), ("NCCL_NET", "Mock")], &[file, cause]);
    }
}

#[test]
fn a_failure_in_a_call_names_the_plugin_and_what_it_said() {
    for function in ["connect", "test"] {
        let file = failing_in(function, "mock.so");
        on_hosts(&[0, 1]).env("NCCL_NET_PLUGIN", &file).run(|_| {
            let error = Communicator::from_env().and_then(|comm| comm.barrier()).unwrap_err();
            let expected = format!("{} had a system error (2) in `{function}`", file.display());
            assert!(error.problem().contains(&format!("{expected}: cable 7 is cut")), "{error}");
        });
    }
}
