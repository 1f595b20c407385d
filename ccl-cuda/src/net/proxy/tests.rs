//! The proxy's turns, with plain memory in place of a kernel and a transport that counts its calls.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use ccl_core::transport::{Arrival, Direct, Identity, LinkClass, LinkCost, LinkId, Transport};
use ccl_core::{Error, ErrorKind, Exchange, Result, Router, Signature};

use super::doorbells::ALERT_TURNS;
use super::endpoints::Endpoints;
use super::{Doorbells, PendingSends, Queue, UNANNOUNCED_QUEUES};
use crate::kernel::abi::link_flag::{PROXIED, SENDER};
use crate::kernel::abi::{
    self, DOORBELL_GROUP, HEADER_BYTES, MAX_DEPTH, QUEUE_ENDS, QueueControl, REQUEST_ADDRESS_BITS,
    REQUEST_LENGTH_BITS,
};

/// Nothing reads or writes slots here, so any address serves.
const POOL: u64 = 0x7f00_0000_0000;
const DEPTH: u32 = MAX_DEPTH as u32;
/// The number at which the part of it that a request holds wraps.
const TAGS: u32 = 1 << (64 - REQUEST_ADDRESS_BITS - REQUEST_LENGTH_BITS);
/// Message numbers shortly before a wrap.
const NEAR_WRAP: [u32; 3] = [TAGS - 2 * DEPTH, 5 * TAGS - 2 * DEPTH, 0_u32.wrapping_sub(2 * DEPTH)];

/// What the transport was asked, and how it answers.
#[derive(Default)]
struct Nic {
    calls: usize,
    /// The peer, the address and the length of each send.
    sent: Vec<(usize, u64, usize)>,
    completes: bool,
    is_broken: bool,
}

struct Mock(Arc<Mutex<Nic>>);

impl Mock {
    fn call(&self) -> Result<MutexGuard<'_, Nic>> {
        let mut nic = self.0.lock().unwrap();
        nic.calls += 1;
        if nic.is_broken { Err(Error::new(ErrorKind::PeerLost, "cut", "none")) } else { Ok(nic) }
    }
}

// SAFETY: it touches no memory of the caller's, and gives out none.
unsafe impl Transport for Mock {
    fn name(&self) -> &str {
        "mock"
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: &[u8]) -> Option<LinkCost> {
        Some(LinkCost::typical(LinkClass::Network))
    }

    fn direct(&self, _: &[u8]) -> Option<Direct> {
        Some(Direct::new(1 << 20))
    }

    fn connect_direct(&mut self, peer: usize, _: u8, _: &[u8]) -> Result<LinkId> {
        Ok(peer)
    }

    unsafe fn post_send(&mut self, peer: LinkId, data: *const u8, len: usize) -> Result<bool> {
        self.call()?.sent.push((peer, data as u64, len));
        Ok(true)
    }

    unsafe fn post_receive(&mut self, _: LinkId, _: *mut u8, _: usize) -> Result<bool> {
        self.call().map(|_| true)
    }

    fn test_send(&mut self, _: LinkId) -> Result<bool> {
        Ok(self.call()?.completes)
    }

    fn test_receive(&mut self, _: LinkId) -> Result<Option<usize>> {
        Ok(self.call()?.completes.then_some(HEADER_BYTES))
    }

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: usize, _: u8, _: &[u8]) -> Result<LinkId> {
        unreachable!("all links are direct")
    }

    fn reserve(&mut self, _: LinkId, _: usize) -> Result<Option<NonNull<u8>>> {
        unreachable!("all links are direct")
    }

    unsafe fn send(&mut self, _: LinkId, _: Signature, _: *const u8, _: usize) -> Result<()> {
        unreachable!("all links are direct")
    }

    unsafe fn receive(&mut self, _: LinkId, _: Option<NonNull<[u8]>>) -> Result<Option<Arrival>> {
        unreachable!("all links are direct")
    }

    fn release(&mut self, _: LinkId) -> Result<()> {
        unreachable!("all links are direct")
    }

    fn flush(&mut self, _: LinkId) -> Result<bool> {
        unreachable!("all links are direct")
    }
}

/// This many ranks, which all say what rank 0 does.
struct Echo(usize);

impl Exchange for Echo {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.0
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec(); self.0])
    }
}

/// What a kernel has of one queue.
struct Control(Vec<AtomicU64>);

impl Control {
    fn new() -> Self {
        Self((0..size_of::<QueueControl>() / 8).map(|_| AtomicU64::new(0)).collect())
    }

    /// An end of queue `number`. An even one sends, and the next receives from the same peer.
    fn queue(&self, number: usize, pool: u64) -> Queue {
        let link = abi::Link {
            ring: pool,
            credits: self.0.as_ptr() as u64,
            counters: number as u32,
            peer: peer_of(number) as u32,
            slot_units: 8,
            messages: 1,
            span: 1,
            depth: MAX_DEPTH as u8,
            flags: PROXIED | if number.is_multiple_of(2) { SENDER } else { 0 },
        };
        // SAFETY: every test keeps the control block for as long as it uses the queue.
        unsafe { Queue::new(&link, pool, true) }
    }

    fn completed(&self) -> u32 {
        self.0[offset_of!(QueueControl, progress) / 8].load(Relaxed) as u32
    }
}

fn peer_of(number: usize) -> usize {
    1 + number / 2
}

/// A proxy with a queue to and from each peer, all of which have been idle for long.
struct Rig {
    endpoints: Endpoints,
    router: Router,
    nic: Arc<Mutex<Nic>>,
    lost: Mutex<Vec<usize>>,
    /// The same queues, as kernels use them.
    kernel: Vec<Queue>,
    controls: Vec<Control>,
    doorbells: Vec<AtomicU32>,
}

impl Rig {
    fn new(peers: usize) -> Self {
        let (nic, identity) = (Arc::default(), Identity::new(0, peers + 1, [0; 16], [0; 16]));
        let transport = Box::new(Mock(Arc::clone(&nic)));
        let (mut router, _) =
            Router::connect(vec![transport], &identity, &mut Echo(peers + 1)).unwrap();
        let doorbells: Vec<_> = (0..Doorbells::BYTES / 4).map(|_| AtomicU32::new(0)).collect();
        // SAFETY: the words are atomic, and are dropped after the endpoints.
        let words = unsafe { Doorbells::new(doorbells.as_ptr() as _) };
        let mut endpoints = Endpoints::new(words, PendingSends::new(peers + 1, None));
        let controls: Vec<_> = (0..2 * peers).map(|_| Control::new()).collect();
        let mut kernel = Vec::new();
        for (number, control) in controls.iter().enumerate() {
            let link = router.direct_link(peer_of(number), 0).unwrap();
            endpoints.add(control.queue(number, POOL), link);
            kernel.push(control.queue(number, POOL));
        }
        let lost = Mutex::default();
        let mut rig = Self { endpoints, router, nic, lost, kernel, controls, doorbells };
        let (_, calls) = rig.turns(ALERT_TURNS as usize);
        assert_eq!(calls, peers * (MAX_DEPTH - 1), "receives are posted before they are needed");
        rig
    }

    fn nic(&self) -> MutexGuard<'_, Nic> {
        self.nic.lock().unwrap()
    }

    /// Returns the queues that were visited, and the calls of the transport.
    fn turns(&mut self, turns: usize) -> (usize, usize) {
        (self.endpoints.visits, self.nic.lock().unwrap().calls) = (0, 0);
        let on_lost = |peer| self.lost.lock().unwrap().push(peer);
        for _ in 0..turns {
            self.endpoints.turn(&mut self.router, &on_lost).unwrap();
        }
        (self.endpoints.visits, self.nic().calls)
    }

    /// Starts to send `message` on queue `number`, or to wait for it.
    fn start(&self, number: usize, message: u32) {
        let queue = &self.kernel[number];
        queue.post(if queue.sends() { message } else { message + DEPTH - 1 }, POOL, HEADER_BYTES);
    }

    fn ring(&self, number: usize) {
        self.doorbells[number].store(1, Relaxed);
        self.doorbells[QUEUE_ENDS + number / DOORBELL_GROUP].store(1, Relaxed);
    }
}

#[test]
fn the_cost_of_a_turn_follows_the_busy_links() {
    for peers in [16, 64, 256, 1024, 4096] {
        let mut rig = Rig::new(peers);
        assert_eq!(rig.turns(1), (UNANNOUNCED_QUEUES, 0));
        assert!(!rig.endpoints.is_waiting());

        let busy = [0, 3, peers, peers + 1, 2 * peers - 2, 2 * peers - 1];
        for number in busy {
            rig.start(number, 0);
            rig.ring(number);
        }
        rig.turns(1);
        let sends = [0, peers, 2 * peers - 2].map(|it| (peer_of(it), POOL, HEADER_BYTES));
        rig.nic().sent.sort_unstable();
        assert_eq!(rig.nic().sent, sends);

        // They stay busy for longer than a doorbell counts, and each is tested once in a turn.
        let rung = busy.iter().filter(|number| **number >= UNANNOUNCED_QUEUES).count();
        let turns = 3 * ALERT_TURNS as usize;
        assert_eq!(rig.turns(turns), (turns * (UNANNOUNCED_QUEUES + rung), turns * busy.len()));
        assert!(rig.endpoints.is_waiting() && rig.endpoints.is_sending());

        rig.nic().completes = true;
        rig.turns(1);
        let has_ended = |number: &usize| rig.controls[*number].completed() > 0;
        assert_eq!((0..2 * peers).filter(has_ended).collect::<Vec<_>>(), busy);
        rig.turns(turns);
        assert_eq!(rig.turns(1), (UNANNOUNCED_QUEUES, 0));
        assert!(!rig.endpoints.is_waiting() && !rig.endpoints.is_sending());
    }
}

#[test]
fn a_queue_whose_doorbell_was_missed_is_still_served() {
    let mut rig = Rig::new(256);
    rig.nic().completes = true;
    let silent = [UNANNOUNCED_QUEUES, 201, 510, 511];
    silent.into_iter().for_each(|number| rig.start(number, 0));
    rig.turns(rig.controls.len());
    assert!(silent.into_iter().all(|number| rig.controls[number].completed() > 0));
}

#[test]
fn a_doorbell_that_overtakes_its_request_still_counts() {
    let mut rig = Rig::new(4096);
    rig.ring(8000);
    rig.turns(ALERT_TURNS as usize / 2);
    rig.start(8000, 0);
    rig.turns(1);
    assert_eq!(rig.nic().sent, [(peer_of(8000), POOL, HEADER_BYTES)]);
}

#[test]
fn receives_that_no_kernel_waits_for_complete_when_the_proxy_reads_ahead() {
    let mut rig = Rig::new(64);
    let read_ahead = |rig: &mut Rig| rig.endpoints.read_ahead(&mut rig.router, &|_| {}).unwrap();
    assert!(!read_ahead(&mut rig));
    rig.nic().completes = true;
    assert_eq!(rig.turns(rig.controls.len()).1, 0, "a look in vain left a queue busy");
    assert!(read_ahead(&mut rig));
    assert!(rig.controls.iter().skip(1).step_by(2).all(|it| it.completed() == DEPTH - 1));
}

#[test]
fn a_broken_link_loses_its_peer_only_if_a_kernel_waits_on_it() {
    let mut rig = Rig::new(16);
    rig.nic().completes = true;
    rig.start(5, 0);
    rig.turns(2);
    assert_eq!(rig.controls[5].completed(), DEPTH);

    // The kernel reads what the peer sent before it left.
    rig.nic().is_broken = true;
    (1..DEPTH).for_each(|message| rig.start(5, message));
    assert_eq!(rig.turns(3).1, 1);
    assert_eq!(*rig.lost.lock().unwrap(), []);
    rig.start(5, DEPTH);
    rig.turns(1);
    assert_eq!(*rig.lost.lock().unwrap(), [peer_of(5)]);
}

#[test]
fn requests_survive_the_wrap_of_their_numbers_and_addresses() {
    let unit = HEADER_BYTES as u64;
    let reach = unit << REQUEST_ADDRESS_BITS;
    for pool in [POOL, POOL + reach - unit, POOL + reach / 2] {
        for first in NEAR_WRAP {
            let control = Control::new();
            let queue = control.queue(0, pool);
            (first - DEPTH..first).for_each(|number| queue.post(number, pool, HEADER_BYTES));
            let offsets = [0, unit, reach / 2, reach - unit, 3 * unit].into_iter().cycle();
            let lengths = [HEADER_BYTES, 513 << 10, (1 << REQUEST_LENGTH_BITS) - 1];
            for (step, (offset, len)) in (0..4 * DEPTH).zip(offsets.zip(lengths.iter().cycle())) {
                let number = first.wrapping_add(step);
                assert_eq!(queue.request(number), None, "an old request passed for {number}");
                queue.post(number, pool + offset, *len);
                let slot = queue.request(number).unwrap();
                assert_eq!((slot.addr().get() as u64, slot.len()), (pool + offset, *len));
            }
        }
    }
}

#[test]
fn a_wait_survives_the_wrap_of_its_counter() {
    for first in NEAR_WRAP {
        let control = Control::new();
        let queue = control.queue(1, POOL);
        let wait_for = |number: u32| queue.post(number.wrapping_add(DEPTH - 1), POOL, HEADER_BYTES);
        (first - DEPTH..first).for_each(wait_for);
        for number in (0..4 * DEPTH).map(|step| first.wrapping_add(step)) {
            assert!(!queue.is_wanted(number));
            wait_for(number);
            // A kernel that polls its slots can be ahead of the proxy.
            assert!((0..=DEPTH).all(|behind| queue.is_wanted(number.wrapping_sub(behind))));
        }
    }
}
