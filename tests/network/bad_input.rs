//! Mistakes are named, and unauthenticated connections are kept out.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::process::Command;

use ccl::{Communicator, ErrorKind};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::sum;
use crate::support::{Hosts, Process};

#[test]
#[ignore = "needs root"]
fn a_missing_interface_fails_at_once_and_lists_the_others() {
    let hosts = Hosts::new(1);
    for value in ["wlan", "=eth"] {
        // Its peer never comes, so only a failure before rendezvous can end it.
        hosts.ranks(&[0]).env("CCL_WORLD_SIZE", "2").env("NCCL_SOCKET_IFNAME", value).run(|_| {
            let error = Communicator::from_env().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidSetting, "{error}");
            assert!(error.problem().contains(&format!("NCCL_SOCKET_IFNAME={value}")), "{error}");
            assert!(error.remedy().contains("eth0 (10.0.0.1)"), "{error}");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_low_file_limit_is_named_with_one_that_works() {
    let hosts = Hosts::new(2);
    hosts.ranks(&[0, 1, 1]).run(|rank| {
        let parent = Communicator::from_env().unwrap();
        sum(&parent, 1).unwrap();
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        let comm = parent.split(Some(0), 0).unwrap().unwrap();
        // Or the failure could reach a rank that is still in the split.
        sum(&parent, 1).unwrap();
        let first_free = File::open("/dev/null").unwrap().as_raw_fd() as u64;
        if rank == 0 {
            setrlimit(Resource::RLIMIT_NOFILE, first_free, hard).unwrap();
        }
        let error = sum(&comm, 1).unwrap_err();
        assert!(error.problem().contains("open files"), "{error}");
        let mut numbers = error.remedy().split([' ', '`']).filter_map(|word| word.parse().ok());
        let limit: u64 = numbers.next().unwrap();
        drop(comm);
        if rank == 0 {
            setrlimit(Resource::RLIMIT_NOFILE, limit, hard).unwrap();
        }
        sum(&parent.split(Some(0), 0).unwrap().unwrap(), 300_001).unwrap();
    });
}

/// Each rank connects to every port of its own host, where only this job listens.
#[test]
#[ignore = "needs root"]
fn unauthenticated_connections_on_every_port_hold_nothing_up() {
    let hosts = Hosts::new(2);
    hosts.ranks(&[0, 1]).run(|_| {
        let comm = Communicator::from_env().unwrap();
        let listed = Process::run(Command::new("ss").arg("-Hltn")).success();
        let ports: Vec<_> =
            listed.lines().filter_map(|row| row.split_whitespace().nth(3)).collect();
        assert!(ports.len() >= 2, "the control channel and the transport listen: {listed}");
        let mut clients = Vec::new();
        for port in ports {
            for bytes in [b"".as_slice(), b"c", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 9000]].repeat(40)
            {
                // Rank 0's root may have closed since it was listed.
                clients.extend(TcpStream::connect(port).inspect(|mut it| _ = it.write(bytes)));
            }
        }
        assert!(clients.len() >= 320);
        sum(&comm, 1).unwrap();
        sum(&comm, 300_001).unwrap();
        let kept = fs::read_dir("/proc/self/fd").unwrap().count() - clients.len();
        assert!(kept < 100, "the job holds {kept} descriptors");
    });
}
