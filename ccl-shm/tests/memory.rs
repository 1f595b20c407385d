//! In a large job, a rank's shared memory follows its bytes in flight, and not its peers.

use std::fs;

use ccl_core::Signature;
use ccl_core::transport::{Identity, LinkId, Transport};
use ccl_shm::{SharedHeap, ShmTransport};

const LINKS: usize = 48;
const MIB: usize = 1 << 20;
const LONG: usize = 256 << 10;

/// Two ranks of a job of 256. Each channel between them stands for a peer.
struct Pair([ShmTransport; 2]);

impl Pair {
    fn new() -> Self {
        let identity = |rank| Identity::new(rank, 256, [0; 16], [1; 16]);
        let open = |rank| ShmTransport::new(&identity(rank), &SharedHeap::default()).unwrap();
        let mut ends = [0, 1].map(open);
        let addresses = ends.each_ref().map(Transport::address);
        for link in 0..LINKS {
            for (end, peer) in ends.iter_mut().zip([1, 0]) {
                assert_eq!(end.connect(peer, link as u8, &addresses[peer]).unwrap(), link);
            }
            ends.iter_mut().for_each(|end| _ = end.arm().unwrap());
        }
        Self(ends)
    }

    /// Returns whether there was room.
    fn send(&mut self, link: LinkId, len: usize) -> bool {
        let Some(slot) = self.0[0].reserve(link, len).unwrap() else { return false };
        // SAFETY: the slot holds `len` bytes.
        unsafe {
            slot.write_bytes(link as u8 + 1, len);
            self.0[0].send(link, Signature::default(), slot.as_ptr(), len).unwrap();
        }
        true
    }

    fn receive(&mut self, link: LinkId) {
        // SAFETY: there is no target.
        let arrival = unsafe { self.0[1].receive(link, None) }.unwrap().unwrap();
        // SAFETY: the payload is readable until it is released.
        let payload = unsafe { std::slice::from_raw_parts(arrival.data, arrival.len) };
        assert!(payload == vec![link as u8 + 1; arrival.len]);
        self.0[1].release(link).unwrap();
    }

    fn pass(&mut self, link: LinkId, len: usize) {
        assert!(self.send(link, len));
        self.receive(link);
    }
}

fn shared_bytes() -> usize {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kib = rollup.lines().find_map(|line| line.strip_prefix("Pss_Shmem:")).unwrap();
    kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// The only test in its program, since it measures the whole process.
#[test]
fn memory_follows_the_bytes_in_flight() {
    let elsewhere = shared_bytes();
    let mut pair = Pair::new();
    // Pages may have 64 KiB, and the first of each ring always stays.
    (0..LINKS).for_each(|link| pair.pass(link, 0));
    let idle = shared_bytes() - elsewhere;
    assert!(idle <= 2 * LINKS * (64 << 10));
    let used = || shared_bytes() - elsewhere - idle;

    (0..200 * LINKS).for_each(|turn| pair.pass(turn % LINKS, 4 << 10));
    assert!(used() < 7 * MIB, "short messages took {}", used());
    (0..2 * LINKS).for_each(|turn| pair.pass(turn % LINKS, LONG));
    assert!(used() < 12 * MIB, "long messages, one at a time, took {}", used());

    // Every link takes two messages, although that is over the limit.
    (0..2 * LINKS).for_each(|turn| assert!(pair.send(turn % LINKS, LONG)));
    assert!(used() > 20 * MIB);
    (0..2 * LINKS).for_each(|turn| pair.receive(turn % LINKS));

    // One busy link takes over from those that have gone idle, and gets its whole ring.
    (0..600).for_each(|_| pair.pass(0, LONG));
    assert!(used() < 2 * MIB, "one link took {}", used());
    assert!((0..3).all(|_| pair.send(0, LONG)));
}
