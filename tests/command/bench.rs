//! `ccl bench`.

use std::collections::BTreeSet;
use std::fs::File;
use std::process::Command;

use serde_json::Value;

use crate::support::Process;
use crate::{CCL, ccl, refused};

const HEADER: &str =
    "collective,device,transport,ranks,bytes,type,op,in_place,time_us,algbw,busbw,wrong";

fn csv(command: &mut Command) -> Vec<Vec<String>> {
    let output = Process::run(command.args(["--format", "csv"])).success();
    assert_eq!(output.lines().next(), Some(HEADER));
    output.lines().skip(1).map(|line| line.split(',').map(Into::into).collect()).collect()
}

/// The different values in a column, sorted and joined by spaces.
fn column(rows: &[Vec<String>], name: &str) -> String {
    let index = HEADER.split(',').position(|column| column == name).unwrap();
    let values: BTreeSet<_> = rows.iter().map(|row| row[index].as_str()).collect();
    Vec::from_iter(values).join(" ")
}

#[test]
fn every_collective_type_and_op_is_right() {
    let rows = csv(&mut ccl("bench all -d all -o all --ranks 3 -r 2 -n 1 -w 0 -b 1000 -e 1000"));
    // Four collectives reduce. Of the others, sendrecv has one placement and barrier one row.
    assert_eq!(rows.len(), 4 * 14 * 6 * 2 + 7 * 14 * 2 + 14 + 1);
    assert_eq!(column(&rows, "wrong"), "0");
}

#[test]
fn every_collective_is_right_at_other_rank_counts() {
    for flags in ["--ranks 1", "--ranks 2 --memory ccl", "--ranks 5 -r 3", "--ranks 8"] {
        let rows = csv(&mut ccl(&format!("bench all -n 1 -w 0 -b 3 -e 300000 -f 300 {flags}")));
        assert_eq!(column(&rows, "wrong"), "0", "{flags}");
        assert_eq!(column(&rows, "collective").split(' ').count(), 13);
    }
}

#[test]
fn the_table_reads_like_that_of_nccl_tests() {
    let exit = Process::run(&mut ccl("bench reduce_scatter sendrecv -b 1k -e 2KiB -f 2"));
    assert_eq!(exit.stderr, "", "progress belongs on a terminal");
    let table = exit.success();
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows.iter().map(Vec::len).collect::<Vec<_>>(), [13; 4]);
    assert_eq!(rows[1][..5], ["2048", "256", "float", "sum", "-1"]);
    assert_eq!(rows[3][9..], ["N/A"; 4]);
    assert!(table.contains("# Out of bounds values : 0 OK\n# Avg bus bandwidth"), "{table}");
}

#[test]
fn json_has_the_same_fields_and_bandwidth_follows_from_time() {
    let output = Process::run(&mut ccl("bench --ranks 4 -n 2 -b 1M -e 1M --format JSON")).success();
    let rows: Vec<Value> = serde_json::from_str(&output).unwrap();
    assert_eq!(rows.iter().map(|row| &row["in_place"]).collect::<Vec<_>>(), [false, true]);
    assert!(HEADER.split(',').all(|name| !rows[0][name].is_null()));
    let number = |name: &str| rows[0][name].as_f64().unwrap();
    assert!((number("algbw") - number("bytes") / number("time_us") / 1e3).abs() < 1e-3);
    assert!((number("busbw") - 1.5 * number("algbw")).abs() < 1e-3);
}

#[test]
fn names_are_taken_as_people_type_them() {
    let names = "AllReduce all_gather_perf All-To-All all_to_all_v send_recv";
    let rows = csv(&mut ccl(&format!("bench {names} -d Half,INT8 -o MAX -n 1 -b 0.5K -e 512")));
    assert_eq!(column(&rows, "collective"), "all_gather all_reduce alltoall alltoallv sendrecv");
    assert_eq!(column(&rows, "type"), "half int8");
    assert_eq!(column(&rows, "op"), "max none");
    assert_eq!(column(&rows, "bytes"), "512");
}

#[test]
fn it_joins_a_launchers_job() {
    let launched = |flags: &str| {
        let mut command = ccl("run -n 3");
        command.arg(CCL).args(format!("bench -n 1 -e 8 {flags}").split_whitespace());
        command
    };
    let rows = csv(&mut launched(""));
    assert_eq!((rows.len(), &*column(&rows, "ranks")), (2, "3"));
    refused(&mut launched("--ranks 2"), "the launcher started 3");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    // The whole sweep would far outlast the deadline.
    let script = r#"set -o pipefail; "$0" bench -b 8 -e 800000 -i 8 | head -n 1"#;
    let exit = Process::run(Command::new("bash").args(["-c", script, CCL]));
    assert_eq!(exit.stderr, "");
    assert!(exit.success().starts_with("# ccl"));
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let mut command = ccl("bench -n 1 -e 8");
    let output = command.stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write the output"));
}

#[test]
fn a_file_written_like_a_shell_script_works_or_is_corrected() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, transport) in [
        ("export NCCL_SHM_DISABLE=1", "tcp"),
        ("nccl_shm_disable=1", "tcp"),
        ("# export NCCL_SHM_DISABLE=1", "shm"),
    ] {
        std::fs::write(&file, text).unwrap();
        let rows = csv(ccl("bench -e 8 -n 1").env("NCCL_CONF_FILE", file.path()));
        assert_eq!(column(&rows, "transport"), transport, "{text}");
    }
    for text in ["NCCL_SHM_DISABLE=1", "Shm_Disable=1"] {
        std::fs::write(&file, text).unwrap();
        refused(ccl("bench").env("CCL_CONFIG", file.path()), "write `shm_disable`");
    }
}

#[test]
fn bad_flags_say_what_to_change() {
    for (flags, remedy) in [
        ("all_reduces", "use all_reduce, reduce,"),
        ("-d f128", "use int8, uint8,"),
        ("-o xor", "use sum, prod,"),
        ("-b 12Q", "with K, M, G or T"),
        ("-b=-1", "a number of bytes"),
        ("-e 99999999999999999999", "smaller size"),
        ("-e 900000G", "lower -e"),
        ("-b 2M -e 1M", "lower -b or raise -e"),
        ("-i 0", "raise -i"),
        ("-f 1", "2.."),
        ("-n 0", "1.."),
        ("-r 2", "pass -r from 0 to 1"),
        ("-g 2", "add --device cuda"),
        ("--ranks 0", "1..=4096"),
        ("--device tpu", "cpu, cuda"),
        ("--format xml", "table, csv, json"),
        ("--transport pigeon", "shm"),
    ] {
        let exit = refused(&mut ccl(&format!("bench {flags}")), remedy);
        assert_eq!(exit.stdout, "", "{flags}");
    }
}
