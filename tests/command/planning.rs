//! `ccl plan`, `ccl simulate` and `ccl tune`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use ccl::planning::{Protocol, Topology, gpu_planner};
use ccl::raw::{Call, Collective, Counts};
use ccl::transports::{LinkClass, LinkCost};
use ccl::{DataType, Settings};

use super::support::{Process, compile};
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

/// The chosen row of a plan for GPUs, without its mark.
fn chosen(text: &str) -> Vec<&str> {
    let row = text.lines().find_map(|line| line.strip_prefix("> "));
    row.unwrap_or_else(|| panic!("{text}")).split_whitespace().collect()
}

#[test]
fn the_plan_is_that_of_a_gpu_communicator() {
    use LinkClass::*;
    // The class within hosts, NICs, and the network's latency, overhead, bandwidth and longest
    // message, and its stripes.
    let clusters = [
        ("infiniband", [1, 8], NvLink, 8, [5_000, 1_000, 48_000, 1 << 30], 1),
        ("infiniband", [4, 8], NvLink, 8, [5_000, 1_000, 48_000, 1 << 30], 1),
        ("nvlink", [2, 4], NvLink, 1, [20_000, 2_000, 11_000, 512 << 10], 4),
        ("pcie", [2, 1], SameCard, 1, [25_000, 2_000, 2_900, 1 << 20], 4),
        ("wire", [8, 1], SameCard, 1, [3_000, 1_000, 50_000, 1 << 30], 1),
        ("wire", [2, 2], SameCard, 1, [3_000, 1_000, 100_000, 1 << 30], 2),
        ("wire", [2, 8], SameCard, 1, [3_000, 1_000, 200_000, 1 << 30], 4),
    ];
    for (preset, [hosts, per_host], class, nics, figures, stripes) in clusters {
        let mut across = LinkCost::typical(Network);
        [across.latency_ns, across.overhead_ns, across.bytes_per_us, across.max_message] = figures;
        across.stripes = stripes;
        let names: Vec<_> = (0..hosts).flat_map(|host| vec![[host as u8; 16]; per_host]).collect();
        let topology = Topology::new(&names, LinkCost::typical(class), across);
        for (bytes, blocks) in [(1 << 10, None), (1 << 20, Some(8)), (1 << 28, Some(48))] {
            let mut settings = Settings::default();
            (settings.min_ctas, settings.max_ctas) = (blocks, blocks);
            let planner = gpu_planner(topology.clone().with_nics_per_host(nics), &settings);
            let call = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(bytes / 4));
            let (plan, time) = (planner.plan(&call), planner.predict(&call));
            let unit = (plan.chunk_bytes.trailing_zeros() / 10) as usize;
            let expected = format!(
                "{} {:.2} {} {} {} {} {} {}",
                plan.algorithm,
                time.as_secs_f64() * 1e6,
                plan.chunk_bytes >> (10 * unit),
                ["B", "KiB", "MiB"][unit],
                plan.stripes,
                plan.blocks,
                if plan.protocol == Protocol::Ll { "LL" } else { "Simple" },
                if plan.is_fused { "fused" } else { "interpreter" },
            );
            let blocks = blocks.map_or(String::new(), |blocks| format!("--blocks {blocks}"));
            let cluster = format!("--preset {preset} --hosts {hosts} --gpus-per-host {per_host}");
            let words = format!("plan -s {bytes} {cluster} {blocks}");
            assert_eq!(chosen(&output(&words)).join(" "), expected, "{words}");
        }
    }
}

#[test]
fn a_chosen_algorithm_keeps_the_gpu_and_the_settings_protocols() {
    let words = "plan -s 64 --hosts 2 --algorithm ring";
    assert_eq!(chosen(&output(words))[6..], ["LL", "interpreter"]);
    let mut command = ccl(words);
    command.env("NCCL_PROTO", "Simple").env("NCCL_ALGO", "Tree");
    let text = Process::run(&mut command).success();
    assert_eq!((chosen(&text)[0], chosen(&text)[6]), ("ring", "Simple"));
}

#[test]
fn gpus_list_stages_or_a_fused_kernel_and_hosts_list_steps() {
    let text = output("plan -s 64 --hosts 3 --gpus-per-host 1 --algorithm one-shot");
    assert!(text.contains("\n  stage 0   block 0: input -> rank "), "{text}");
    let text = output("plan all_to_all --hosts 9 --gpus-per-host 1 --algorithm pairwise");
    assert!(
        text.contains("\npass 1\n  stage 0 ") && text.contains("\n            block "),
        "{text}"
    );
    for size in ["8", "1M", "1G"] {
        let text = output(&format!("plan -s {size}"));
        assert!(text.ends_with(" runs in a fused kernel, which has no stages\n"), "{text}");
        assert!(!text.contains("tuning rule"), "{text}");
    }
    let text = output("plan --preset cpu");
    assert!(text.contains(" stripes\n") && text.contains(" of these steps\n"), "{text}");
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
    refused(&mut ccl("simulate --blocks 0"), "--blocks");
    refused(&mut ccl("plan --preset cpu --blocks 4"), "leave --blocks out");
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

#[test]
#[cfg(feature = "tcp")]
fn tune_keeps_the_rest_of_a_clusters_file() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let [file, link] = ["cluster.toml", "link.toml"].map(|name| folder.path().join(name));
    fs::copy(
        compile("examples/c-plugin/unix_socket.c", &[], "c-unix.so"),
        folder.path().join("mine.so"),
    )
    .unwrap();
    let original = "# Ask before changing.\r\nplugins = ['./mine.so']\r\ntransport = 'c-unix'\r\n\r\n\
        [variables]\r\nCCL_LANES = 4\r\n";
    fs::write(&file, original).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&file, &link).unwrap();
    let tune = |flags: &str, output: &Path| {
        let mut command = ccl(&format!("tune barrier {flags} -o"));
        Process::run(
            command.arg(output).env("CCL_CONFIG", &file).env("NCCL_SOCKET_FAMILY", "IPv4"),
        )
        .success();
        assert_eq!(output.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        Process::run(ccl("bench -e 8 -n 1").env("CCL_CONFIG", output)).success();
        fs::read_to_string(output).unwrap()
    };
    let copy = tune("", &elsewhere.path().join("new.toml"));
    assert!(copy.contains("CCL_LANES = 4") && copy.contains("[tuning.within]"), "{copy}");
    for flags in ["", "--force"] {
        let text = tune(flags, &link);
        assert!(text.starts_with(original) && text.matches("latency_ns").count() == 1, "{text}");
        assert!(link.is_symlink());
    }
}

#[test]
fn tune_names_a_mistake_that_it_keeps_in_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "version = 1\ntimeuot = 5\n").unwrap();
    let exit = Process::run(ccl("tune barrier --force -o").arg(file.path()));
    assert!(exit.status.success() && exit.stderr.contains("`timeuot`"), "{exit}");
    assert!(fs::read_to_string(&file).unwrap().contains("timeuot = 5"));
}
