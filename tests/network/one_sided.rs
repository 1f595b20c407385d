//! Puts and signals between hosts.

use std::time::{Duration, Instant};

use ccl::{Communicator, ErrorKind};

use crate::support::Hosts;
use crate::support::one_sided::exchange;

#[test]
#[ignore = "needs root"]
fn puts_cross_hosts_and_a_wait_sees_its_peer_leave() {
    Hosts::new(3).ranks(&[0, 0, 1, 2]).run(|rank| {
        let comm = Communicator::from_env().unwrap();
        [1, 300_001].into_iter().for_each(|count| exchange(&comm, count));
        comm.barrier().unwrap();
        if rank > 0 {
            return comm.signal(0, 0).unwrap();
        }
        (1..4).for_each(|peer| comm.wait_signal(peer, 0, 1).unwrap());
        let (start, error) = (Instant::now(), comm.wait_signal(3, 0, 1).unwrap_err());
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(3)), "{error}");
        assert!(start.elapsed() < Duration::from_secs(20), "it waited for the peer timeout");
    });
}
