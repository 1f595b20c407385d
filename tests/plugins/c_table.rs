//! Plugins of `ccl_transport.h`, loaded by `CCL_PLUGINS`.

use std::path::PathBuf;

use ccl::ErrorKind;

use crate::support::Ranks;
use crate::{check_collectives, check_conformance, check_death, compile, on_hosts, refusal};

fn example() -> PathBuf {
    compile("examples/c-plugin/unix_socket.c", &[], "c-unix.so")
}

fn with_example(ranks: Ranks) -> Ranks {
    ranks.env("CCL_PLUGINS", example())
}

#[test]
fn the_example_conforms() {
    with_example(Ranks::new(1)).run(|_| check_conformance("c-unix"));
}

#[test]
fn the_example_with_direct_links_conforms_and_carries_a_job() {
    let plugin = compile("examples/c-plugin/direct_links.c", &[], "c-direct.so");
    let ranks =
        |count| Ranks::new(count).env("CCL_PLUGINS", &plugin).env("CCL_TRANSPORT", "c-direct");
    ranks(1).run(|_| check_conformance("c-direct"));
    ranks(2).run(|_| check_collectives(|_| "c-direct"));
}

/// Its folder is searched before today's header, so the table and structs have the released layout.
#[test]
fn a_plugin_built_with_the_released_header_conforms_and_carries_a_job() {
    let flags = ["-Itests/compatibility/c/include"];
    let plugin = compile("examples/c-plugin/unix_socket.c", &flags, "c-unix.so");
    let ranks =
        |count| Ranks::new(count).env("CCL_PLUGINS", &plugin).env("CCL_TRANSPORT", "c-unix");
    ranks(1).run(|_| check_conformance("c-unix"));
    ranks(2).run(|_| check_collectives(|_| "c-unix"));
}

#[test]
fn a_plugin_is_preferred_to_tcp_wherever_it_reaches() {
    let placement = [0, 0, 0, 1];
    with_example(on_hosts(&placement)).env("NCCL_SHM_DISABLE", "1").run(|rank| {
        check_collectives(|peer| if placement[peer] == placement[rank] { "c-unix" } else { "tcp" });
    });
}

#[test]
fn a_killed_rank_is_named() {
    check_death(with_example(Ranks::new(3)).env("CCL_TRANSPORT", "c-unix"), "c-unix");
}

#[test]
fn a_file_that_is_no_plugin_is_named_with_the_cause() {
    let other = compile("tests/plugins/nccl_net.c", &["-DVERSION=10"], "libnccl-net.so");
    for (file, cause) in [
        ("/nowhere/plugin.so", "No such file"),
        (concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE-MIT"), "invalid ELF header"),
        (other.to_str().unwrap(), "lacks the symbol ccl_transport_plugin"),
    ] {
        let variables = [("CCL_PLUGINS", file), ("CCL_TRANSPORT", "shm")];
        assert_eq!(refusal(&variables, &[file, cause]).kind(), ErrorKind::Unavailable);
    }
}

#[test]
fn a_faulty_plugin_is_named_with_the_cause() {
    for (fault, cause) in [
        ("table.version = 9", "version 9"),
        ("return NULL", "has no table for version 1"),
        ("table.flush = NULL", "no `flush` function"),
        ("table.test_send = table.flush", "has functions for direct links, but no `direct`"),
        ("table.is_ready = table.flush", "has functions for direct links, but no `direct`"),
        ("table.direct = (void *)reach", "but no `connect_direct`"),
        ("ALL_DIRECT_FUNCTIONS", "but no `register_memory`"),
        ("table.open = no_fabric", "the fabric is switched off"),
    ] {
        let file =
            compile("tests/plugins/faulty.c", &[&format!("-DMUTATION={fault}")], "faulty.so");
        let file = file.to_str().unwrap();
        refusal(&[("CCL_PLUGINS", file)], &[file, cause]);
    }
}

#[test]
fn two_plugins_cannot_share_a_name() {
    let files = [example(), compile("tests/plugins/faulty.c", &["-DMUTATION="], "twin.so")];
    let [one, other] = files.each_ref().map(|file| file.to_str().unwrap());
    refusal(&[("CCL_PLUGINS", &format!("{one}, {other}"))], &[one, other, "`c-unix`"]);
}
