//! `ccl check-transport`.

use std::fs;

use crate::support::{Process, compile};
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

/// Each is the example plugin with one change.
#[test]
fn a_plugin_that_raises_sigpipe_takes_a_link_twice_or_ignores_the_host_fails() {
    let example = fs::read_to_string("examples/c-plugin/unix_socket.c").unwrap();
    let streams = [("SOCK_SEQPACKET", "SOCK_STREAM"), ("MSG_NOSIGNAL", "0")];
    let any_host = [(" && !memcmp(address, own->host, sizeof own->host)", "")];
    let as_memory = [any_host[0], ("cost->max_message =", "cost->medium = 0, cost->max_message =")];
    for (changes, check, cause) in [
        (&streams[..], "broken pipe", "raised SIGPIPE"),
        (&[("link && link->inbound < 0", "link")], "replay", "accept each link only once"),
        (&as_memory, "other host", "offers host memory to a rank on another host"),
        (&any_host, "other host", "only Unix sockets join the two"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("changed.c");
        assert!(changes.iter().all(|(old, _)| example.contains(old)), "{changes:?}");
        let change = |text: String, (old, new): &(&str, &str)| text.replace(old, new);
        fs::write(&source, changes.iter().fold(example.clone(), change)).unwrap();
        let plugin = folder.path().join("changed.so");
        let mut cc = std::process::Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Iccl-core/include", "-o"]).args([&plugin, &source]);
        Process::run(&mut cc).success();
        let mut command = ccl("check-transport c-unix --patience 2 --only");
        let exit = Process::run(command.arg(check).env("CCL_PLUGINS", &plugin));
        assert!(exit.status.code() == Some(1) && exit.stdout.contains(cause), "{exit}");
    }
}

#[test]
fn nccl_debug_shows_a_plugins_log() {
    let plugin = compile("examples/c-plugin/unix_socket.c", &[], "c-unix.so");
    for words in ["check-transport c-unix --only order", "bench -e 8 -n 1 --format csv"] {
        let run =
            |level| Process::run(ccl(words).env("CCL_PLUGINS", &plugin).env("NCCL_DEBUG", level));
        let (quiet, verbose) = (run("WARN"), run("info"));
        assert!(quiet.status.success() && quiet.stderr.is_empty(), "{quiet}");
        assert!(verbose.stderr.contains("NCCL INFO c-unix is listening"), "{verbose}");
        assert!(!verbose.stdout.contains("NCCL"), "{verbose}");
    }
}
