//! A large job needs few descriptors, also as an ordinary user.

use std::fs;
use std::time::Instant;

use ccl::Communicator;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::sum;
use crate::support::{Hosts, Ranks, become_ordinary};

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
        become_ordinary(61_001, 256);
        let comm = Communicator::from_env().unwrap();
        sum(&comm, 1).unwrap();
        sum(&comm, 65_536).unwrap();
        // Giving up root has made the process's own folder in /proc unreadable.
        nix::sys::prctl::set_dumpable(true).unwrap();
        println!("files {}", fs::read_dir("/proc/self/fd").unwrap().count());
    };
    hosts.ranks(&placement).supervise(body, |job| {
        job.expect_success();
        let files = |rank: usize| job[rank].stdout().split_once("files ")?.1.trim().parse().ok();
        let most: usize = (0..256).map(|rank| files(rank).unwrap()).max().unwrap();
        println!("from start to exit in {:.1?}, with at most {most} open files", started.elapsed());
    });
}

#[test]
#[ignore = "needs root"]
fn seventy_two_ranks_of_one_host_with_1024_files_each() {
    Ranks::new(72).run(|rank| {
        become_ordinary(61_002, 1024);
        let world = Communicator::from_env().unwrap();
        let half = world.split(Some(rank as u32 / 36), 0).unwrap().unwrap();
        let exchange = |comm: &Communicator| {
            let (input, mut output) = (vec![comm.rank() as u32; comm.size()], vec![0; comm.size()]);
            comm.all_to_all((&input[..], &mut output[..])).unwrap();
            assert!(output.into_iter().eq(0..comm.size() as u32));
        };
        // The other half's rings for these ranks are more than one user may have in transit.
        if rank < 36 {
            std::thread::sleep(std::time::Duration::from_secs(1));
            exchange(&half);
        }
        exchange(&world);
    });
}
