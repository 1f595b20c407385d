//! The conformance suite passes a sound transport, and says what is wrong with broken ones.

#[path = "../../examples/unix-transport/src/transport.rs"]
mod unix;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;
use std::{io, mem, thread};

use ccl_core::conformance::{Outcome, Suite};
use ccl_core::plugin::{Open, Setup};
use ccl_core::transport::{Arrival, Borrow, Identity, LinkCost, LinkId, Transport};
use ccl_core::{Error, Result, Signature};
use unix::UnixTransport;

/// One test leaks descriptors on purpose, and the other counts them.
static ALONE: Mutex<()> = Mutex::new(());

fn sound(identity: &Identity) -> Result<Box<dyn Transport>> {
    Ok(Box::new(UnixTransport::open(&Setup::new(identity.clone(), []))?))
}

#[test]
fn a_sound_transport_passes_every_check_that_applies() {
    let _alone = ALONE.lock();
    // SAFETY: the transport takes no lock.
    let report = unsafe { Suite::new(sound).with_fork() }.run();
    let skipped = Outcome::Skipped("the transport has no direct links".into());
    for (check, outcome) in report.outcomes() {
        let expected = if check.starts_with("direct") { &skipped } else { &Outcome::Passed };
        assert_eq!(outcome, expected, "{report}");
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LosesAMessage,
    CutsLongMessages,
    FlipsAByte,
    NeverFull,
    MixesChannels,
    KeepsBorrowedMemory,
    OverrunsTargets,
    IgnoresTheSecret,
    NeverWakes,
    AlwaysWakes,
    FlushesEarly,
    HidesErrors,
    NamesNoPeer,
    WritesAfterCancel,
    LeaksADescriptor,
    LeaksAThread,
}

#[test]
fn broken_transports_fail_with_the_cause() {
    let _alone = ALONE.lock();
    for (fault, check, cause) in [
        (Fault::LosesAMessage, "order", "message 101 arrived in place of message 100"),
        (Fault::CutsLongMessages, "sizes", "of 65536 bytes arrived with 65535"),
        (Fault::FlipsAByte, "sizes", "is wrong from byte 5000"),
        (Fault::NeverFull, "back-pressure", "reserve must answer None"),
        (Fault::MixesChannels, "channels", "from another link"),
        (Fault::KeepsBorrowedMemory, "caller's memory", "after the borrow had ended"),
        (Fault::OverrunsTargets, "caller's memory", "outside its target"),
        (Fault::IgnoresTheSecret, "secret", "another secret took a link"),
        (Fault::NeverWakes, "wake-ups", "no descriptor became readable"),
        (Fault::AlwaysWakes, "rest", "stays readable"),
        (Fault::FlushesEarly, "flush", "waits for message 0"),
        (Fault::HidesErrors, "close", "no error after the peer has closed"),
        (Fault::HidesErrors, "peer death", "no error after the peer has died"),
        (Fault::NamesNoPeer, "close", "lacks `with_peer(0)`"),
        (Fault::WritesAfterCancel, "cancel", "written after cancel"),
        (Fault::LeaksADescriptor, "leaks", "descriptors behind"),
        (Fault::LeaksAThread, "leaks", "threads behind"),
    ] {
        let suite = Suite::new(|identity| Broken::open(identity, fault));
        // SAFETY: the transport takes no lock.
        let suite = unsafe { suite.with_fork() }.with_patience(Duration::from_secs(1));
        let report = suite.run_where(|name| name == check);
        assert!(!report.passed() && report.to_string().contains(cause), "{fault:?}: {report}");
    }
}

/// The Unix transport behind a queue of its own, with one fault.
struct Broken {
    inner: Box<dyn Transport>,
    fault: Fault,
    rank: usize,
    slot: Vec<u8>,
    queue: VecDeque<(LinkId, Signature, Vec<u8>)>,
    sends: usize,
    /// Memory of the caller's that the transport should not have kept, by address and length.
    kept: (usize, usize),
    silent: (io::PipeReader, io::PipeWriter),
    readable: File,
}

impl Broken {
    fn open(identity: &Identity, fault: Fault) -> Result<Box<dyn Transport>> {
        let mut identity = identity.clone();
        match fault {
            Fault::IgnoresTheSecret => identity.secret = [0; 16],
            Fault::LeaksADescriptor => mem::forget(File::open("/dev/null")),
            Fault::LeaksAThread => drop(thread::spawn(|| thread::sleep(Duration::MAX))),
            _ => {}
        }
        Ok(Box::new(Self {
            inner: sound(&identity)?,
            fault,
            rank: identity.rank,
            slot: vec![0; 64 << 10],
            queue: VecDeque::new(),
            sends: 0,
            kept: (0, 0),
            silent: io::pipe().unwrap(),
            readable: File::open("/dev/null").unwrap(),
        }))
    }

    fn drain(&mut self) -> Result<()> {
        if let (address @ 1.., len) = self.kept
            && let Some((_, _, payload)) = self.queue.back_mut()
        {
            // SAFETY: the suite keeps reclaimed memory allocated.
            *payload = unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec();
        }
        while let Some((link, signature, payload)) = self.queue.front() {
            let Some(slot) = self.inner.reserve(*link, payload.len())? else { break };
            // SAFETY: the slot was reserved for this length.
            unsafe {
                slot.as_ptr().copy_from(payload.as_ptr(), payload.len());
                self.inner.send(*link, *signature, slot.as_ptr(), payload.len())?;
            }
            self.queue.pop_front();
        }
        Ok(())
    }
}

// SAFETY: it is not, but the suite keeps guard bytes and old buffers where the faults write.
unsafe impl Transport for Broken {
    fn name(&self) -> &str {
        "broken"
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.inner.reach(address)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        let swap = self.fault == Fault::MixesChannels && self.rank == 2 && channel < 2;
        self.inner.connect(peer, channel ^ u8::from(swap), address)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        self.drain()?;
        let room = self.fault == Fault::NeverFull || self.inner.reserve(link, len)?.is_some();
        Ok(NonNull::new(self.slot.as_mut_ptr()).filter(|_| room))
    }

    fn borrows(&self, _: LinkId, _: *const u8, _: usize) -> Borrow {
        Borrow::Briefly
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller passes `len` readable bytes.
        let mut payload = unsafe { std::slice::from_raw_parts(data, len) }.to_vec();
        self.sends += 1;
        match self.fault {
            Fault::LosesAMessage if self.sends == 101 => return Ok(()),
            Fault::CutsLongMessages => payload.truncate(65535),
            Fault::FlipsAByte if len > 5000 => payload[5000] ^= 1,
            Fault::KeepsBorrowedMemory => self.kept = (data as usize, len),
            _ => {}
        }
        self.queue.push_back((link, signature, payload));
        Ok(())
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        match (self.fault, target) {
            // SAFETY: the suite's guard bytes follow the target.
            (Fault::OverrunsTargets, Some(t)) => unsafe { t.cast::<u8>().add(t.len()).write(0) },
            (Fault::WritesAfterCancel, Some(t)) => self.kept = (t.addr().get(), t.len()),
            _ => {}
        }
        // SAFETY: there is no target.
        match (self.fault, unsafe { self.inner.receive(link, None) }) {
            (Fault::HidesErrors, Err(_)) => Ok(None),
            (Fault::NamesNoPeer, Err(e)) => Err(Error::new(e.kind(), e.problem(), e.remedy())),
            (_, received) => received,
        }
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.inner.release(link)
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        if self.fault == Fault::FlushesEarly {
            return Ok(true);
        }
        self.drain()?;
        Ok(self.queue.is_empty() && self.inner.flush(link)?)
    }

    fn progress(&mut self) -> Result<()> {
        if self.fault != Fault::FlushesEarly {
            // A link's failure is reported by the next call on that link.
            let _ = self.drain();
        }
        self.inner.progress()
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        match self.fault {
            Fault::NeverWakes => Ok(Some(self.silent.0.as_raw_fd())),
            Fault::AlwaysWakes => Ok(Some(self.readable.as_raw_fd())),
            _ => self.inner.arm(),
        }
    }
}

impl Drop for Broken {
    fn drop(&mut self) {
        if let (Fault::WritesAfterCancel, (address @ 1.., _)) = (self.fault, self.kept) {
            // SAFETY: the suite keeps a target allocated until the transport is gone.
            unsafe { (address as *mut u8).write(0) };
        }
    }
}
