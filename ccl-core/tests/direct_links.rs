//! The checks of direct links pass a sound transport, also behind the C table, and say what is
//! wrong with broken ones.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::CStr;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;
use std::{mem, slice};

use ccl_core::conformance::{Outcome, Suite};
use ccl_core::plugin::{Open, Plugin, Setup};
use ccl_core::transport::{
    Arrival, DIRECT_DEPTH, Direct, Identity, LinkCost, LinkId, Region, Registration, Transport,
};
use ccl_core::{Error, ErrorKind, Result, Signature};
use unix::UnixTransport;

#[path = "../../examples/unix-transport/src/transport.rs"]
mod unix;

const MAX_MESSAGE: usize = 64 << 10;

/// One test leaks descriptors on purpose, and another counts them.
static ALONE: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    OneEndHasNoLinks,
    TinyLimit,
    DeclinesHostMemory,
    LosesAMessage,
    ReportsTheCapacity,
    ReportsTooMuch,
    ReportsNothing,
    WritesPastTheEnd,
    MixesChannels,
    TakesFewReceives,
    TakesFewSends,
    HoldsEarlySends,
    DropsEarlySends,
    ForgetsEarlyReceives,
    ReadyOnlyWithThePeer,
    IgnoresTheSecret,
    IgnoresLongMessages,
    OverflowsBeforeFailing,
    CloseLosesMessages,
    HidesErrors,
    NamesNoPeer,
    KeepsReceivesAfterDrop,
    IgnoresCancel,
    LeaksADescriptor,
}

/// One direction of a link.
#[derive(Default)]
struct Queue {
    receives: VecDeque<(*mut u8, usize)>,
    arrived: VecDeque<usize>,
    /// Sends that came before their receives, which only a faulty transport takes.
    held: VecDeque<Vec<u8>>,
    completed_sends: usize,
    sends: usize,
    is_receiver_connected: bool,
    is_closed: bool,
}

/// The receiver's address, the sender's rank and secret, and the channel.
type Key = (Vec<u8>, usize, [u8; 16], u8);

thread_local! {
    /// The suite drives all ranks from one thread.
    static QUEUES: RefCell<HashMap<Key, Queue>> = RefCell::default();
    static FAULT: Cell<Fault> = const { Cell::new(Fault::None) };
}

fn with_queue<T>(key: &Key, work: impl FnOnce(&mut Queue) -> T) -> T {
    QUEUES.with_borrow_mut(|queues| work(queues.entry(key.clone()).or_default()))
}

fn has(fault: Fault) -> bool {
    FAULT.get() == fault
}

fn lost(peer: usize) -> Error {
    let error = Error::new(ErrorKind::PeerLost, "the link is closed", "open another");
    if has(Fault::NamesNoPeer) { error } else { error.with_peer(peer) }
}

impl Queue {
    /// Writes into the oldest receive, as a NIC would.
    fn deliver(&mut self, payload: &[u8]) {
        let (room, capacity) = self.receives.pop_front().unwrap();
        let fits = payload.len() <= capacity;
        if fits || has(Fault::OverflowsBeforeFailing) {
            // SAFETY: the suite's slots have room for each of its messages, and guards after that.
            unsafe { room.copy_from(payload.as_ptr(), payload.len()) };
        }
        if has(Fault::WritesPastTheEnd) {
            // SAFETY: as above.
            unsafe { room.add(payload.len()).write(0) };
        }
        self.is_closed |= !fits && !has(Fault::IgnoresLongMessages);
        self.arrived.extend(fits.then_some(match FAULT.get() {
            Fault::ReportsTheCapacity => capacity,
            Fault::ReportsTooMuch => capacity + 1,
            Fault::ReportsNothing => 0,
            _ => payload.len(),
        }));
        self.completed_sends += 1;
    }
}

struct Link {
    peer: usize,
    outward: Key,
    inward: Key,
}

/// The Unix transport, with direct links through this thread's memory.
struct InMemory {
    plain: UnixTransport,
    identity: Identity,
    links: Vec<Link>,
}

ccl_core::export_transport!(InMemory);

impl Open for InMemory {
    const NAME: &'static CStr = c"in-memory";

    fn open(setup: &Setup) -> Result<Self> {
        let identity = setup.identity().clone();
        Ok(Self { plain: UnixTransport::open(setup)?, identity, links: Vec::new() })
    }
}

impl InMemory {
    fn withdraw_receives(&self) {
        self.links.iter().for_each(|link| with_queue(&link.inward, |queue| queue.receives.clear()));
    }
}

// SAFETY: with a fault it is not, but the suite keeps guard bytes and old memory where they write.
unsafe impl Transport for InMemory {
    fn name(&self) -> &str {
        "in-memory"
    }

    fn address(&self) -> Vec<u8> {
        self.plain.address()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.plain.reach(address)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        self.plain.connect(peer, channel, address)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        self.plain.reserve(link, len)
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        of: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.plain.send(link, of, data, len) }
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        _: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        // SAFETY: there is no target.
        unsafe { self.plain.receive(link, None) }
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.plain.release(link)
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.plain.flush(link)
    }

    fn progress(&mut self) -> Result<()> {
        self.plain.progress()
    }

    unsafe fn register(&mut self, _: Region) -> Result<Option<Registration>> {
        Ok((!has(Fault::DeclinesHostMemory)).then(|| Box::new(()) as _))
    }

    fn direct(&self, _: &[u8]) -> Option<Direct> {
        let mut direct = Direct::new(if has(Fault::TinyLimit) { 64 } else { MAX_MESSAGE });
        direct.writes_whole_words = true;
        (!has(Fault::OneEndHasNoLinks) || self.identity.rank == 0).then_some(direct)
    }

    fn connect_direct(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let Identity { rank, secret, .. } = self.identity;
        let secret = if has(Fault::IgnoresTheSecret) { [0; 16] } else { secret };
        let channel = if has(Fault::MixesChannels) && rank == 2 { 7 - channel } else { channel };
        let outward = (address.to_vec(), rank, secret, channel);
        let inward = (self.address(), peer, secret, channel);
        with_queue(&inward, |queue| queue.is_receiver_connected = true);
        match FAULT.get() {
            Fault::ForgetsEarlyReceives => with_queue(&outward, |queue| queue.receives.clear()),
            Fault::LeaksADescriptor => mem::forget(File::open("/dev/null")),
            _ => {}
        }
        self.links.push(Link { peer, outward, inward });
        Ok(self.links.len() - 1)
    }

    fn is_ready(&mut self, link: LinkId) -> Result<bool> {
        let has_peer = with_queue(&self.links[link].outward, |queue| queue.is_receiver_connected);
        Ok(has_peer || !has(Fault::ReadyOnlyWithThePeer))
    }

    unsafe fn post_send(&mut self, link: LinkId, data: *const u8, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        let payload = unsafe { slice::from_raw_parts(data, len) };
        with_queue(&self.links[link].outward, |queue| {
            match (FAULT.get(), queue.receives.is_empty()) {
                _ if queue.is_closed => return Err(lost(self.links[link].peer)),
                (Fault::HoldsEarlySends, true) => queue.held.push_back(payload.to_vec()),
                (Fault::DropsEarlySends, true) if queue.sends > 0 => queue.completed_sends += 1,
                (_, true) => return Ok(false),
                (Fault::TakesFewSends, _) if queue.completed_sends == 4 => return Ok(false),
                (Fault::LosesAMessage, _) if queue.sends == 101 => queue.completed_sends += 1,
                _ => queue.deliver(payload),
            }
            queue.sends += 1;
            Ok(true)
        })
    }

    unsafe fn post_receive(
        &mut self,
        link: LinkId,
        data: *mut u8,
        capacity: usize,
    ) -> Result<bool> {
        with_queue(&self.links[link].inward, |queue| {
            if has(Fault::TakesFewReceives) && queue.receives.len() == 4 {
                return Ok(false);
            }
            queue.receives.push_back((data, capacity));
            if let Some(payload) = queue.held.pop_front() {
                queue.deliver(&payload);
            }
            Ok(true)
        })
    }

    fn test_send(&mut self, link: LinkId) -> Result<bool> {
        with_queue(&self.links[link].outward, |queue| {
            assert!(queue.sends > 0, "no send was posted");
            let is_complete = queue.completed_sends > 0;
            queue.completed_sends -= usize::from(is_complete);
            Ok(is_complete)
        })
    }

    fn test_receive(&mut self, link: LinkId) -> Result<Option<usize>> {
        with_queue(&self.links[link].inward, |queue| {
            let is_posted = queue.is_closed || queue.receives.len() + queue.arrived.len() > 0;
            assert!(is_posted || !has(Fault::None), "no receive was posted");
            match queue.arrived.pop_front() {
                None if queue.is_closed && !has(Fault::HidesErrors) => {
                    Err(lost(self.links[link].peer))
                }
                len => Ok(len),
            }
        })
    }

    fn cancel(&mut self) {
        if !has(Fault::IgnoresCancel) {
            self.withdraw_receives();
        }
    }
}

impl Drop for InMemory {
    fn drop(&mut self) {
        if !has(Fault::KeepsReceivesAfterDrop) {
            self.withdraw_receives();
        }
        for link in &self.links {
            with_queue(&link.outward, |queue| {
                queue.is_closed = true;
                if has(Fault::CloseLosesMessages) {
                    queue.arrived.pop_back();
                }
            });
        }
    }
}

fn in_rust(identity: &Identity) -> Result<Box<dyn Transport>> {
    Ok(Box::new(InMemory::open(&Setup::new(identity.clone(), []))?))
}

fn behind_the_table(identity: &Identity) -> Result<Box<dyn Transport>> {
    // SAFETY: `export_transport!` made the table, and it is part of this program.
    let plugin = unsafe { Plugin::new(ccl_transport_plugin, "in-memory.so") }?;
    plugin.open(&Setup::new(identity.clone(), []))
}

#[test]
fn a_sound_transport_passes_every_check() {
    let _alone = ALONE.lock();
    for open in [in_rust, behind_the_table] {
        let report = Suite::new(open).run_where(|check| check.starts_with("direct"));
        assert!(report.outcomes().all(|(_, outcome)| *outcome == Outcome::Passed), "{report}");
    }
}

fn expect_failure(
    open: fn(&Identity) -> Result<Box<dyn Transport>>,
    fault: Fault,
    check: &str,
    cause: &str,
) {
    FAULT.set(fault);
    QUEUES.take();
    let suite = Suite::new(open).with_patience(Duration::from_millis(300));
    let report = suite.run_where(|name| name.strip_prefix("direct ") == Some(check));
    assert!(!report.passed() && report.to_string().contains(cause), "{fault:?}: {report}");
}

#[test]
fn each_check_fails_a_broken_transport_with_the_cause() {
    let _alone = ALONE.lock();
    let cases = [
        (Fault::OneEndHasNoLinks, "description", "disagree on whether there are direct links"),
        (Fault::TinyLimit, "description", "below 4096"),
        (Fault::DeclinesHostMemory, "description", "declined host memory"),
        (Fault::LosesAMessage, "order", "message 102 arrived in place of message 101"),
        (Fault::ReportsTheCapacity, "sizes", "arrived with 65536"),
        (Fault::ReportsTooMuch, "sizes", "a receive with room for"),
        (Fault::WritesPastTheEnd, "sizes", "written outside its room"),
        (Fault::MixesChannels, "channels", "is wrong from byte"),
        (Fault::TakesFewReceives, "depth", "does not take 8 receives"),
        (Fault::TakesFewSends, "depth", "does not take 8 sends"),
        (Fault::HoldsEarlySends, "early send", "waits for its receive to be posted"),
        (Fault::DropsEarlySends, "early send", "waits for test_receive of message 1"),
        (Fault::ForgetsEarlyReceives, "late connect", "waits for post_send of message 0"),
        (Fault::ReadyOnlyWithThePeer, "readiness", "is_ready stays false"),
        (Fault::IgnoresTheSecret, "secret", "another secret took a link"),
        (Fault::IgnoresLongMessages, "overflow", "gives no error"),
        (Fault::OverflowsBeforeFailing, "overflow", "was written outside it"),
        (Fault::CloseLosesMessages, "close", "completed send 6 was lost"),
        (Fault::HidesErrors, "close", "no error after the peer has closed"),
        (Fault::NamesNoPeer, "close", "lacks `with_peer(0)`"),
        (Fault::KeepsReceivesAfterDrop, "drop", "written after the transport was dropped"),
        (Fault::IgnoresCancel, "drop", "written after cancel"),
        (Fault::LeaksADescriptor, "leaks", "descriptors behind"),
    ];
    for check in Suite::checks().filter_map(|name| name.strip_prefix("direct ")) {
        assert!(cases.iter().any(|case| case.1 == check), "nothing fails {check}");
    }
    for (fault, check, cause) in cases {
        expect_failure(in_rust, fault, check, cause);
    }
}

#[test]
fn impossible_answers_of_a_plugin_become_errors() {
    let _alone = ALONE.lock();
    for (fault, cause) in [
        (Fault::TinyLimit, "in-memory.so limits direct messages to 64 bytes"),
        (Fault::ReportsTooMuch, "bytes met a receive of"),
        (Fault::ReportsNothing, "in-memory.so completed a receive with 0 bytes"),
    ] {
        expect_failure(behind_the_table, fault, "sizes", cause);
    }
}

#[test]
fn calls_that_the_header_rules_out_do_not_reach_a_plugin() {
    let _alone = ALONE.lock();
    let mut memory = vec![0u8; MAX_MESSAGE + 1];
    let data = memory.as_mut_ptr();
    let mut transport = behind_the_table(&Identity::new(0, 2, [0; 16], [0; 16])).unwrap();
    let mut described = Direct::new(MAX_MESSAGE);
    described.writes_whole_words = true;
    assert_eq!(transport.direct(&[1]), Some(described));

    let link = transport.connect_direct(1, 0, &[1]).unwrap();
    let kind = |error: Option<Error>| error.map(|it| it.kind());
    let invalid = Some(ErrorKind::InvalidArgument);
    assert_eq!(kind(transport.connect_direct(1, 0, &[1]).err()), invalid);
    assert_eq!(kind(transport.connect(1, 0, &[1]).err()), invalid);
    assert_eq!((transport.test_send(link), transport.test_receive(link)), (Ok(false), Ok(None)));
    for len in [0, MAX_MESSAGE + 1] {
        // SAFETY: this transport needs no registration, and the memory outlives it.
        assert_eq!(kind(unsafe { transport.post_send(link, data, len) }.err()), invalid);
    }
    for posted in 0..=DIRECT_DEPTH {
        // SAFETY: as above. The receives do not overlap.
        let answer = unsafe { transport.post_receive(link, data.add(8 * posted), 8) };
        assert_eq!(answer, Ok(posted < DIRECT_DEPTH));
    }

    transport.cancel();
    assert_eq!(transport.direct(&[1]), None);
    let errors = [
        transport.connect_direct(1, 1, &[1]).err(),
        transport.is_ready(link).err(),
        transport.test_send(link).err(),
        transport.test_receive(link).err(),
    ];
    assert_eq!(errors.map(kind), [Some(ErrorKind::Aborted); 4]);
}
