//! `ccl check-transport`.

use std::fs;

use crate::support::Process;
use crate::{ccl, refused};

#[test]
#[cfg(feature = "tcp")]
fn a_built_in_transport_passes() {
    let report = Process::run(&mut ccl("check-transport TCP")).success();
    assert!(report.contains("ok       peer death"), "{report}");
    assert!(
        report.lines().all(|it| it.starts_with("skipped") == it.contains(" direct ")),
        "{report}"
    );
    assert!(report.contains(": 0 of "), "{report}");
}

#[test]
fn an_unknown_name_or_check_lists_the_known_ones() {
    refused(&mut ccl("check-transport pigeon"), "no transport `pigeon`; choose from:");
    refused(&mut ccl("check-transport tcp --only speed"), "back-pressure");
}

/// The example plugin, made to crash when it opens a link.
#[test]
fn a_plugin_that_crashes_fails_the_checks_that_reach_the_crash() {
    let folder = tempfile::tempdir().unwrap();
    let [source, plugin] = ["crash.c", "crash.so"].map(|name| folder.path().join(name));
    let text = "#define _GNU_SOURCE\n#include <stdlib.h>\n#include <sys/socket.h>\n\
                #define socket(...) (opened++ < 2 ? socket(__VA_ARGS__) : (abort(), -1))\n\
                static int opened;\n#include \"examples/c-plugin/unix_socket.c\"\n";
    fs::write(&source, text).unwrap();
    let mut cc = std::process::Command::new("cc");
    cc.args(["-shared", "-fPIC", "-I.", "-Iccl-core/include", "-o"]).args([&plugin, &source]);
    Process::run(&mut cc).success();
    let exit = Process::run(ccl("check-transport c-unix").env("CCL_PLUGINS", &plugin));
    assert_eq!(exit.status.code(), Some(1), "{exit}");
    assert!(exit.stdout.contains("ok       description"), "{exit}");
    assert!(exit.stdout.contains("order: the transport ended the process (signal: 6"), "{exit}");
}
