//! Linux limits the descriptors that an ordinary user has in transit between processes.

use std::fs;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use ccl::Communicator;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::support::{Ranks, become_ordinary};

/// Has `count` descriptors in transit, for as long as the result is kept.
fn put_in_transit(count: usize) -> (UnixDatagram, UnixDatagram) {
    let (sender, receiver) = UnixDatagram::pair().unwrap();
    let (file, byte) = (fs::File::open("/dev/null").unwrap(), [IoSlice::new(&[0])]);
    let descriptors = vec![file.as_raw_fd(); count];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    sendmsg::<()>(sender.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None).unwrap();
    (sender, receiver)
}

#[test]
#[ignore = "needs root"]
fn idle_ranks_take_the_descriptors_that_would_hold_up_the_others() {
    Ranks::new(12).run(|rank| {
        become_ordinary(61_003, 128);
        let world = Communicator::from_env().unwrap();
        let others = world.split(Some(0), 0).unwrap().unwrap();
        let _used_up = (rank == 0).then(|| put_in_transit(120));
        world.barrier().unwrap();
        // These 36 rings are sent long before their receivers make a call on `others`.
        (6..12).filter(|_| rank < 6).for_each(|peer| others.send(&[1_u8], peer).unwrap());
        world.barrier().unwrap();
        (0..6).filter(|_| rank >= 6).for_each(|peer| others.receive(&mut [0_u8], peer).unwrap());
    });
}

#[test]
#[ignore = "needs root"]
fn descriptors_that_stay_in_transit_give_an_error_with_the_remedy() {
    Ranks::new(2).env("CCL_PEER_TIMEOUT", "5").run(|_| {
        become_ordinary(61_004, 128);
        let comm = Communicator::from_env().unwrap();
        let _used_up = (comm.rank() == 0).then(|| put_in_transit(200));
        comm.split(None, 0).unwrap();
        let error = comm.barrier().unwrap_err().to_string();
        assert!(error.contains("pass memory to rank") && error.contains("ulimit -n"), "{error}");
    });
}
