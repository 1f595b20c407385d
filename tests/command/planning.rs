//! `ccl plan`, `ccl simulate` and `ccl tune`.

use std::fs;

use super::support::Process;
use super::{ccl, refused};

fn output(words: &str) -> String {
    Process::run(&mut ccl(words)).success()
}

#[test]
fn plan_lists_candidates_and_the_chosen_steps() {
    let text = output("plan AllGather -s 3K --gpus-per-host 2,1 --round-robin --rank 2");
    assert!(text.starts_with("all_gather of 3 KiB, 3 ranks on 2 hosts\n"), "{text}");
    assert!(text.contains("modelled time") && text.contains("\n  direct+ring "), "{text}");
    let text = output("plan broadcast --gpus-per-host 3 --algorithm ring --root 1 --rank 2");
    assert!(text.contains("\n> ring ") && text.ends_with("block 0: rank 1 -> output, rank 0\n"));
}

#[test]
fn the_picture_has_an_arrow_for_each_message() {
    let svg = output("plan --hosts 2 --gpus-per-host 2 --algorithm direct+doubling --format svg");
    assert!(svg.starts_with("<svg ") && svg.ends_with("</svg>\n"));
    // The legend has one more of each kind.
    assert_eq!(["url(#within)", "url(#across)"].map(|kind| svg.matches(kind).count()), [9, 5]);
}

#[test]
fn simulate_says_that_it_models_and_ranks_the_presets() {
    assert!(output("simulate -e 64").starts_with("# Modelled, not measured"));
    let bus_bandwidth = |preset| {
        let csv =
            output(&format!("simulate --hosts 4 -b 64M -e 64M --format csv --preset {preset}"));
        csv.lines().nth(1).unwrap().split(',').nth(6).unwrap().parse::<f64>().unwrap()
    };
    let [pcie, nvlink, infiniband] = ["pcie", "nvlink", "infiniband"].map(bus_bandwidth);
    assert!(0.0 < pcie && pcie < nvlink && nvlink < infiniband && infiniband < 400.0);
}

#[test]
fn a_bad_description_is_refused() {
    refused(&mut ccl("simulate --hosts 0"), "--hosts");
    refused(&mut ccl("simulate --hosts 1000000"), "at most 1048576");
    refused(&mut ccl("simulate --hosts 3 --gpus-per-host 1,2"), "2 counts for 3 hosts");
    refused(&mut ccl("simulate --bandwidth NaN"), "use a number");
    refused(&mut ccl("simulate -b 2G -e 1G"), "lower -b");
    refused(&mut ccl("plan send"), "use one of all_reduce");
    refused(&mut ccl("plan --rank 8"), "pass 0 to 7");
    refused(&mut ccl("plan all_gather --algorithm tree"), "tree cannot run all_gather");
}

#[test]
fn tune_writes_a_file_that_jobs_and_plans_then_use() {
    let folder = tempfile::tempdir().unwrap();
    let (file, tune) = (folder.path().join("ccl.toml"), "tune all_reduce,barrier --ranks 3 -e 32");
    let mut command = ccl(tune);
    command.current_dir(&folder).env("CCL_TRANSPORT", "shm").env("NCCL_IB_DISABLE", "1");
    let report = Process::run(&mut command).success();
    assert!(report.contains("within hosts: latency") && report.contains("\nbarrier "), "{report}");
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.contains("transport = \"shm\"") && !text.contains("ifname"), "{text}");
    assert!(text.contains("ib_disable = \"1\""), "{text}");

    refused(&mut command, "ccl.toml exists");
    refused(ccl(tune).arg("-o").arg(folder.path().join("missing/ccl.toml")), "cannot write");
    refused(&mut ccl("tune --ranks 1"), "at least two");
    assert_eq!(fs::read_to_string(&file).unwrap(), text);

    let measured = text.lines().find_map(|line| line.strip_prefix("bytes_per_us = ")).unwrap();
    let measured = format!(" {} GB/s", measured.parse::<f64>().unwrap() / 1e3);
    let plan = Process::run(ccl("plan --preset cpu").env("CCL_CONFIG", &file)).success();
    assert!(plan.contains(&measured), "{plan}");
    Process::run(ccl("bench --ranks 3 -e 32 -n 1").env("CCL_CONFIG", &file)).success();
}
