//! `ccl run`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::Process;
use crate::{ccl, refused};

fn shell(flags: &str, script: &str) -> Command {
    let mut command = ccl(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// Takes the ids from lines of the form `id N`.
fn assert_all_end(output: &str, count: usize) {
    let ids: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("id ")).collect();
    assert_eq!(ids.len(), count, "{output}");
    let is_alive = |id: &&str| {
        fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|text| !text.contains("zombie"))
    };
    for _ in 0..6000 {
        if !ids.iter().any(is_alive) {
            return;
        }
        sleep(Duration::from_millis(10));
    }
    panic!("some of {ids:?} still run");
}

#[test]
fn ranks_get_their_place_and_no_file_stays() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"echo $CCL_RANK/$CCL_WORLD_SIZE $NCCL_SOCKET_IFNAME; touch "${CCL_ROOT#file:}""#;
    let output = Process::run(shell("-n 3", script).env("TMPDIR", folder.path())).success();
    assert_eq!(sorted_lines(&output), ["0/3 =lo", "1/3 =lo", "2/3 =lo"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn arguments_arrive_untouched() {
    let mut command = ccl("run -n 1 printf [%s] -n --pin");
    let output = Process::run(command.args(["a b", "$HOME;", ""])).success();
    assert_eq!(output, "[-n][--pin][a b][$HOME;][]");
}

#[test]
fn pinned_ranks_have_one_cpu_each() {
    let output = Process::run(&mut ccl("run -n 3 --pin nproc")).success();
    assert_eq!(output, "1\n1\n1\n");
}

#[test]
fn a_failure_ends_the_others_and_what_they_started() {
    let script = r#"
        ready="${CCL_ROOT#file:}"
        if [ $CCL_RANK = 1 ]; then until [ -e "$ready" ]; do sleep 0.01; done; exit 7; fi
        trap '' TERM; sleep 1000 & echo id $!; echo id $$; touch "$ready"; wait"#;
    let exit = refused(&mut shell("-n 2", script), "rank 1 exited with status 7");
    assert_eq!(exit.status.code(), Some(7));
    assert_all_end(&exit.stdout, 2);
}

#[test]
fn a_killed_rank_is_named_and_the_others_may_go_on() {
    let script = "[ $CCL_RANK = 1 ] || kill -KILL $$; sleep 2; echo finished";
    let exit = refused(&mut shell("-n 2 --keep-going", script), "rank 0 was ended by SIGKILL");
    assert_eq!((exit.status.code(), &*exit.stdout), (Some(137), "finished\n"));
}

#[test]
fn every_death_is_reported() {
    let script = "case $CCL_RANK in 0) kill -PIPE $$;; 1) kill -INT $$;; 2) kill -40 $$;; \
                  3) exit 9;; 4) exit 0;; esac";
    let exit = refused(&mut shell("-n 5 --keep-going", script), "rank");
    let ended = |rank, signal| format!("ccl: rank {rank} was ended by {signal}");
    let deaths = [ended(0, "SIGPIPE"), ended(1, "SIGINT"), ended(2, "signal 40")];
    assert_eq!(
        sorted_lines(&exit.stderr),
        [&deaths[..], &["ccl: rank 3 exited with status 9".into()]].concat()
    );
    let exit =
        refused(&mut shell("-n 2", "[ $CCL_RANK = 1 ] || kill -PIPE $$; exec sleep 1000"), "rank");
    assert_eq!(
        sorted_lines(&exit.stderr),
        [ended(0, "SIGPIPE"), ended(1, "SIGTERM, as another had failed")]
    );
}

#[test]
fn a_script_may_load_intels_oneapi() {
    let script = r#"export CCL_ROOT=/opt/intel/oneapi/ccl/2021.13; exec "$0" bench -e 8 -n 1"#;
    Process::run(shell("-n 2", script).arg(crate::CCL)).success();
}

#[test]
fn signals_reach_every_rank() {
    let script =
        "trap 'echo caught; exit' TERM; echo ready $CCL_RANK; while sleep 0.01; do :; done";
    let mut launcher = Process::start(&mut shell("-n 2", script));
    launcher.wait_for("ready 0");
    launcher.wait_for("ready 1");
    launcher.signal(Signal::SIGTERM);
    assert_eq!(launcher.wait().stdout.matches("caught").count(), 2);
}

#[test]
fn ranks_die_with_the_launcher() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = shell("-n 2", "echo id $$; echo ready $CCL_RANK; exec sleep 1000");
    let mut launcher = Process::start(command.env("TMPDIR", folder.path()));
    launcher.wait_for("ready 0");
    launcher.wait_for("ready 1");
    launcher.signal(Signal::SIGKILL);
    assert_all_end(&launcher.wait().stdout, 2);
}

#[test]
fn bad_input_is_explained() {
    let exit = refused(&mut ccl("run -n 2 -- no-such-program"), "cannot start `no-such-program`");
    assert_eq!(exit.status.code(), Some(127));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    assert_eq!(refused(ccl("run -n 2").arg(file.path()), "permissions").status.code(), Some(126));
    refused(&mut ccl("run -n 0 true"), "1..=4096");
    refused(&mut ccl("run -n 2"), "<PROGRAM>");
    refused(ccl("run -n 1 true").env("TMPDIR", file.path()), "set TMPDIR");
}

#[test]
fn ranks_get_the_variables_of_pytorch() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT";
    let output = Process::run(&mut shell("-n 2", script)).success();
    let port: u16 = output.trim().rsplit(':').next().unwrap().parse().unwrap();
    assert_eq!(sorted_lines(&output), [0, 1].map(|it| format!("{it} {it} 2 2 127.0.0.1:{port}")));
}

#[test]
fn a_root_that_the_user_chose_is_kept_for_restarts() {
    let plain = Process::run(shell("-n 1", "echo $CCL_ROOT").env("CCL_ROOT", "file:mine"));
    assert!(plain.success().starts_with("file:/"));
    let root_with = |variables: &[(&str, &str)]| {
        Process::run(shell("-n 1 --restart 0", "echo $CCL_ROOT").envs(variables.iter().copied()))
            .success()
    };
    assert_eq!(root_with(&[("CCL_ROOT", "file:mine")]), "file:mine\n");
    assert!(root_with(&[("CCL_ROOT", "/opt/intel/oneapi")]).starts_with("file:/"));
    assert!(root_with(&[("CCL_ROOT", "file:outer"), ("CCL_RANK", "0")]).starts_with("file:/"));
}

#[test]
fn a_rank_restarts_with_the_same_environment_up_to_the_limit() {
    let script = r#"
        [ $CCL_RANK = 0 ] && exit
        env | cksum; echo >> "${CCL_ROOT#file:}"; [ $(wc -l < "${CCL_ROOT#file:}") = 3 ]"#;
    let exit = Process::run(&mut shell("-n 2 --restart 2", script));
    assert!(exit.stderr.contains("rank 1 exited with status 1; restarting it (2 of 2)"), "{exit}");
    assert!(exit.stderr.contains("CCL_ROOT=file:"), "{exit}");
    let output = exit.success();
    assert_eq!(sorted_lines(&output), [output.lines().next().unwrap(); 3]);
    let exit = refused(&mut shell("-n 2 --restart 1", script), "rank 1 exited with status 1\n");
    assert_eq!(exit.status.code(), Some(1));
}

#[test]
fn a_job_may_finish_before_its_replacement() {
    let script = r#"
        mark="${CCL_ROOT#file:}.mark"
        if [ -e "$mark" ]; then echo id $$; touch "$mark.2"; exec sleep 1000; fi
        "$0" bench -e 8 -n 1 > /dev/null || exit
        if [ $CCL_RANK = 0 ]; then touch "$mark"; kill -KILL $$; fi
        until [ -e "$mark.2" ]; do sleep 0.01; done"#;
    let exit = Process::run(shell("-n 2 --restart 1", script).arg(crate::CCL));
    assert!(exit.stderr.contains("the job has finished without the new rank 0"), "{exit}");
    assert_all_end(&exit.success(), 1);
}

#[test]
fn an_ignored_hang_up_does_not_stop_restarts() {
    let rank = r#"mark="${CCL_ROOT#file:}"; [ -e "$mark" ] && exit; touch "$mark"; kill -HUP $PPID; exit 7"#;
    let script = r#"trap '' HUP; exec "$0" run -n 1 --restart 1 -- sh -c "$1""#;
    let exit = Process::run(shell("-n 1", script).args([crate::CCL, rank]));
    assert!(exit.stderr.contains("restarting it (1 of 1)"), "{exit}");
    exit.success();
}

#[test]
fn no_rank_restarts_after_a_request_to_end() {
    let mut launcher =
        Process::start(&mut shell("-n 1 --restart 9", "echo ready; exec sleep 1000"));
    launcher.wait_for("ready");
    launcher.signal(Signal::SIGTERM);
    let exit = launcher.wait();
    assert_eq!((exit.status.code(), &*exit.stdout), (Some(143), "ready\n"));
}

#[test]
fn a_replacement_that_was_told_of_the_end_counts_only_if_the_job_fails() {
    // The ranks note their progress as the library does. Rank 1 ends after the replacement.
    let script = r#"
        mark="${CCL_ROOT#file:}"
        if [ $CCL_RANK = 1 ]; then
            echo joined >> $CCL_RUN_PROGRESS; touch "$mark.joined"
            until [ -s "$mark" ] && [ ! -e /proc/$(cat "$mark") ]; do sleep 0.01; done; exit $0
        fi
        until [ -e "$mark.joined" ]; do sleep 0.01; done
        [ -e "$mark.died" ] || { touch "$mark.died"; exit 1; }
        echo late >> $CCL_RUN_PROGRESS; echo $$ > "$mark"; exit 1"#;
    let exit = Process::run(shell("-n 2 --restart 1", script).arg("0"));
    assert!(exit.status.success() && exit.stderr.contains("without the new rank 0"), "{exit}");
    refused(shell("-n 2 --restart 1", script).arg("5"), "rank 1 exited with status 5");
}
