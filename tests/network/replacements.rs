//! An elastic job whose root is on a host where no other member can take it over.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ccl::{Builder, Op};

use crate::sum;
use crate::support::Hosts;

/// Counts the processes that have had this rank, for the test alone.
const LIVES: &str = "TEST_EARLIER_LIVES";

#[test]
#[ignore = "needs root"]
fn rank_0_is_replaced_on_a_host_of_its_own() {
    let hosts = Hosts::new(3);
    let ranks = hosts.ranks(&[0, 1, 2]).env_remove("CCL_RANK").env_remove("CCL_ROOT");
    let ranks = ranks.env("MASTER_ADDR", Hosts::address(0)).env("MASTER_PORT", "23456");
    let ranks = (0..3).fold(ranks, |ranks, rank| ranks.rank_env(rank, "RANK", rank.to_string()));
    ranks.env("WORLD_SIZE", "3").run(|rank| {
        let lives: usize = env::var(LIVES).map_or(0, |lives| lives.parse().unwrap());
        let mut comm = Builder::new().elastic().build().unwrap();
        // Rank 0 dies twice and rank 1 once. An exec closes all sockets, as a death does.
        let is_last_life = lives + rank == 2;
        if !is_last_life {
            let mut next = Command::new(env::current_exe().unwrap());
            next.args(env::args_os().skip(1)).env(LIVES, (lives + 1).to_string());
            // Rank 2 must have joined, or all would start afresh.
            _ = comm.barrier();
            panic!("{}", next.exec());
        }
        loop {
            let mut counts = [comm.waiting_ranks() as u32, 1];
            let summed = comm.barrier().and_then(|()| comm.all_reduce(&mut counts, Op::Sum));
            match (summed, counts) {
                (Ok(()), [_, 3]) => break,
                (Ok(()), [0, _]) => sleep(Duration::from_millis(5)),
                (Ok(()), _) => comm = comm.admit().or_else(|_| comm.shrink()).unwrap(),
                (Err(_), _) => comm = comm.shrink().unwrap(),
            }
        }
        assert_eq!(comm.rank() == 0, rank == 2);
        sum(&comm, 300_001).unwrap();
    });
}
