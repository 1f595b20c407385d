use std::process::Command;

use serde_json::Value;

use crate::support::Process;
use crate::{CCL, ccl};

/// The status, and each finding as `level topic: text`.
fn findings(command: &mut Command) -> (bool, Vec<String>) {
    let exit = Process::run(command);
    let report: Value = serde_json::from_str(&exit.stdout).unwrap_or_else(|_| panic!("{exit}"));
    let line = |finding: &Value| {
        assert_eq!(finding["fix"].is_null(), finding["level"] == "ok", "{finding}");
        let [level, topic, text] =
            ["level", "topic", "text"].map(|key| finding[key].as_str().unwrap());
        format!("{level} {topic}: {text}")
    };
    (exit.status.success(), report["findings"].as_array().unwrap().iter().map(line).collect())
}

#[track_caller]
fn assert_has(findings: &[String], start: &str) {
    assert!(findings.iter().any(|line| line.starts_with(start)), "no {start:?} in {findings:#?}");
}

#[test]
#[cfg(all(feature = "shm", feature = "tcp"))]
fn it_tries_each_transport_and_warns_without_failing() {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 200 && exec \"$0\" doctor --format json", CCL]);
    command.envs([("CCL_TIMEUOT", "1"), ("NCCL_P2P_DISABLE", "1"), ("NCCL_NVLS_ENABLE", "0")]);
    let (passed, findings) = findings(&mut command);
    assert!(passed, "{findings:#?}");
    assert_has(&findings, "ok all-reduce: shm: right on");
    assert_has(&findings, "ok all-reduce: tcp: right on");
    assert_has(&findings, "warning limits: 200 open files");
    assert_has(&findings, "warning settings: CCL_TIMEUOT means nothing");
    assert_has(&findings, "warning settings: NCCL_P2P_DISABLE=1");
    assert_has(&findings, "note settings: NCCL_NVLS_ENABLE means nothing");
}

#[test]
fn what_would_stop_a_job_is_a_failure() {
    for (name, value, expected) in [
        ("CCL_TIMEOUT", "soon", "failure settings: CCL_TIMEOUT is \"soon\""),
        ("NCCL_SOCKET_IFNAME", "nothing9", "failure interfaces: no interface fits"),
        ("CCL_TRANSPORT", "pigeon", "failure transports: pigeon"),
        ("CCL_PLUGINS", "/no/such.so", "failure transports: plugin /no/such.so"),
    ] {
        let (passed, findings) = findings(ccl("doctor --format json").env(name, value));
        assert!(!passed, "{findings:#?}");
        assert_has(&findings, expected);
    }
}

#[test]
#[cfg(all(feature = "shm", feature = "tcp"))]
fn under_a_launcher_one_rank_reports_on_all_hosts() {
    let script = "NCCL_HOSTID=node$((CCL_RANK / 2)) exec \"$0\" doctor";
    let text = Process::run(ccl("run -n 5 -- sh -c").args([script, CCL])).success();
    for expected in ["3 reach each other", "tcp: right on 5 ranks (on node0, node1, node2)"] {
        assert_eq!(text.matches(expected).count(), 1, "{text}");
    }
    assert!(text.contains("shm: right on 2 ranks (on node0, node1)"), "{text}");
}

#[test]
#[cfg(all(feature = "shm", feature = "tcp"))]
fn what_a_job_gets_past_is_no_failure() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[variables]\nCCL_NOC_LANES = 4").unwrap();
    let mut command = ccl("doctor --format json");
    command.envs([
        ("NCCL_IB_TIMEOUT", "50"),
        ("NCCL_NET_PLUGIN", "spcx"),
        ("NCCL_IB_HCA", "absent"),
    ]);
    command.envs([("CCL_ROOT", "/opt/intel/ccl"), ("CCL_WORKER_COUNT", "4")]);
    let (passed, findings) = findings(command.env("CCL_CONFIG", config.path()));
    assert!(passed && !findings.concat().contains("CCL_NOC_LANES"), "{findings:#?}");
    assert_has(&findings, "warning settings: NCCL_IB_TIMEOUT is \"50\", and counts as 0");
    assert_has(&findings, "warning transports: nccl-net: NCCL plugin spcx cannot be loaded");
    assert_has(&findings, "note settings: CCL_WORKER_COUNT means nothing");
}

#[test]
fn a_misspelt_transport_in_the_file_is_given_with_its_line() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "\ntransport = ['smh']").unwrap();
    let expected = format!("{}, line 2: CCL_TRANSPORT names `smh`", config.path().display());
    crate::refused(ccl("bench -e 8").env("CCL_CONFIG", config.path()), &expected);
}
