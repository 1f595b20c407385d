//! Every collective is right over TCP, alone and mixed with shared memory.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::CCL;
use crate::support::Hosts;
use crate::support::batches::{FLOATS, REDUCTIONS, VLLM, assert_invariant};

/// `ccl bench` checks every element, and its status says whether all were right.
fn check_all(placement: &[usize], transports: &str, used: &str) {
    let hosts = Hosts::new(placement.iter().max().unwrap() + 1);
    let words = "bench all -d float,int8 -o sum,max,avg -b 12 -e 1200K -f 45 -n 1 --format csv";
    let bench = |_| panic!("{}", Command::new(CCL).args(words.split(' ')).exec());
    hosts.ranks(placement).env("CCL_TRANSPORT", transports).supervise(bench, |job| {
        job.expect_success();
        let output = job[0].stdout();
        let rows: Vec<_> = output.lines().filter(|line| line.contains(",cpu,")).collect();
        let is_right = |row: &&str| row.contains(&format!(",{used},")) && row.ends_with(",0");
        assert!(rows.len() > 200 && rows.iter().all(is_right), "{output}");
    });
}

#[test]
#[ignore = "needs root"]
fn two_by_two_over_tcp() {
    check_all(&[0, 0, 1, 1], "tcp", "tcp");
}

#[test]
#[ignore = "needs root"]
fn two_by_two_mixed() {
    check_all(&[0, 0, 1, 1], "shm,tcp", "shm+tcp");
}

#[test]
#[ignore = "needs root"]
fn three_one_two_over_tcp() {
    check_all(&[0, 0, 0, 1, 2, 2], "tcp", "tcp");
}

#[test]
#[ignore = "needs root"]
fn three_one_two_mixed_and_placed_in_turn() {
    check_all(&[0, 1, 2, 0, 2, 0], "shm,tcp", "shm+tcp");
}

#[test]
#[ignore = "needs root"]
fn vllms_settings_give_a_row_one_result_in_any_batch() {
    let hosts = Hosts::new(3);
    let ranks = hosts.ranks(&[0, 0, 1, 1, 2, 2]);
    VLLM.iter().fold(ranks, |ranks, (name, value)| ranks.env(name, value)).run(|_| {
        assert_invariant(&ccl::Communicator::from_env().unwrap(), &REDUCTIONS, &FLOATS[..2]);
    });
}
