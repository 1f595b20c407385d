//! A large job needs few descriptors.

use std::fs;
use std::time::Instant;

use ccl::Communicator;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::sum;
use crate::support::Hosts;

#[test]
#[ignore = "needs root"]
fn sixteen_hosts_of_sixteen_ranks_with_256_files_each() {
    // This process keeps two files for each rank's output.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let hosts = Hosts::new(16);
    let placement: Vec<_> = (0..256).map(|rank| rank / 16).collect();
    let started = Instant::now();
    let body = |_| {
        setrlimit(Resource::RLIMIT_NOFILE, 256, 256).unwrap();
        let comm = Communicator::from_env().unwrap();
        sum(&comm, 1).unwrap();
        sum(&comm, 65_536).unwrap();
        println!("files {}", fs::read_dir("/proc/self/fd").unwrap().count());
    };
    hosts.ranks(&placement).supervise(body, |job| {
        job.expect_success();
        let files = |rank: usize| job[rank].stdout().split_once("files ")?.1.trim().parse().ok();
        let most: usize = (0..256).map(|rank| files(rank).unwrap()).max().unwrap();
        println!("from start to exit in {:.1?}, with at most {most} open files", started.elapsed());
    });
}
