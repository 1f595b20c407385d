//! Every collective is right over TCP, alone and mixed with shared memory.

use crate::join_and_sum;
use crate::support::Hosts;

#[test]
#[ignore = "needs root"]
fn each_pair_takes_the_best_transport() {
    let placement = [0, 1, 0, 2];
    let hosts = Hosts::new(3).slow("eth0", 1_000);
    hosts.ranks(&placement).run(|rank| {
        let comm = join_and_sum();
        for peer in (0..placement.len()).filter(|&peer| peer != rank) {
            let best = if placement[peer] == placement[rank] { "shm" } else { "tcp" };
            assert_eq!(comm.transport_to(peer), Some(best));
        }
    });
}
