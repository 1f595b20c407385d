//! Safe calls on a plugin's transport cannot break the order that `ccl_transport.h` promises.

use std::cell::RefCell;
use std::ffi::CStr;
use std::ptr::NonNull;

use ccl_core::plugin::{Open, Plugin, Setup};
use ccl_core::transport::{Arrival, Borrow, Identity, LinkClass, LinkCost, LinkId, Transport};
use ccl_core::{ErrorKind, Result, Signature};

/// Messages arrive on the link with this channel, and never on another.
const BUSY_CHANNEL: u8 = 1;

thread_local! {
    /// The functions of the table that have been called.
    static CALLS: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) };
}

fn record<T>(function: &'static str, result: T) -> T {
    CALLS.with_borrow_mut(|calls| calls.push(function));
    result
}

/// A transport that records its calls, and whose messages are empty.
struct Recorder;

ccl_core::export_transport!(Recorder);

impl Open for Recorder {
    const NAME: &'static CStr = c"recorder";

    fn open(_: &Setup) -> Result<Self> {
        Ok(Self)
    }
}

// SAFETY: it gives out no slot and no payload, and never touches the caller's memory.
unsafe impl Transport for Recorder {
    fn name(&self) -> &str {
        "recorder"
    }

    fn address(&self) -> Vec<u8> {
        record("address", vec![1])
    }

    fn reach(&self, _: &[u8]) -> Option<LinkCost> {
        record("reach", Some(LinkCost::typical(LinkClass::Network)))
    }

    fn connect(&mut self, _: usize, channel: u8, _: &[u8]) -> Result<LinkId> {
        record("connect", Ok(channel.into()))
    }

    fn reserve(&mut self, _: LinkId, _: usize) -> Result<Option<NonNull<u8>>> {
        record("reserve", Ok(None))
    }

    fn borrows(&self, _: LinkId, _: *const u8, _: usize) -> Borrow {
        record("borrows", Borrow::Briefly)
    }

    unsafe fn send(&mut self, _: LinkId, _: Signature, _: *const u8, _: usize) -> Result<()> {
        record("send", Ok(()))
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        _: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let arrival = Arrival { signature: Signature::default(), data: [].as_ptr(), len: 0 };
        record("receive", Ok((link == BUSY_CHANNEL.into()).then_some(arrival)))
    }

    fn release(&mut self, _: LinkId) -> Result<()> {
        record("release", Ok(()))
    }

    fn flush(&mut self, _: LinkId) -> Result<bool> {
        record("flush", Ok(true))
    }

    fn progress(&mut self) -> Result<()> {
        record("progress", Ok(()))
    }

    fn arm(&mut self) -> Result<Option<i32>> {
        record("arm", Ok(None))
    }

    fn cancel(&mut self) {
        record("cancel", ());
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        record("close", ());
    }
}

/// The recorder behind the C table, with a link on which messages arrive and an idle one.
fn open() -> (Box<dyn Transport>, [LinkId; 2]) {
    // SAFETY: `export_transport!` made the table, and it is part of this program.
    let plugin = unsafe { Plugin::new(ccl_transport_plugin, "recorder") }.unwrap();
    let identity = Identity::new(0, 2, [0; 16], [0; 16]);
    let mut transport = plugin.open(&Setup::new(identity, [])).unwrap();
    let links = [BUSY_CHANNEL, 0].map(|channel| transport.connect(1, channel, &[1]).unwrap());
    CALLS.take();
    (transport, links)
}

fn receive(transport: &mut dyn Transport, link: LinkId) -> Result<bool> {
    // SAFETY: there is no target.
    unsafe { transport.receive(link, None) }.map(|arrival| arrival.is_some())
}

#[test]
fn only_a_received_message_can_be_released() {
    let (mut transport, [busy, idle]) = open();
    let rejected = Err(ErrorKind::InvalidArgument);
    assert_eq!(transport.release(busy).map_err(|error| error.kind()), rejected);

    // Until it is released, `receive` returns the same message.
    assert_eq!(receive(&mut *transport, busy), Ok(true));
    assert_eq!(receive(&mut *transport, busy), Ok(true));
    assert_eq!(receive(&mut *transport, idle), Ok(false));
    assert_eq!(transport.release(idle).map_err(|error| error.kind()), rejected);
    assert_eq!(transport.release(busy), Ok(()));
    assert_eq!(transport.release(busy).map_err(|error| error.kind()), rejected);
    assert_eq!(CALLS.take(), ["receive", "receive", "receive", "release"]);
}

#[test]
fn each_link_to_a_rank_is_connected_once() {
    let (mut transport, _) = open();
    for (peer, channel) in [(1, 0), (2, 5)] {
        let error = transport.connect(peer, channel, &[1]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
    assert!(CALLS.take().is_empty());
}

#[test]
fn only_close_follows_cancel() {
    let (mut transport, [link, _]) = open();
    assert_eq!(receive(&mut *transport, link), Ok(true));
    transport.cancel();

    transport.cancel();
    assert_eq!(transport.address(), []);
    assert_eq!(transport.reach(&[1]), None);
    assert_eq!(transport.borrows(link, [].as_ptr(), 0), Borrow::No);
    let errors = [
        transport.connect(1, 2, &[1]).err(),
        transport.reserve(link, 0).err(),
        receive(&mut *transport, link).err(),
        transport.release(link).err(),
        transport.flush(link).err(),
        transport.progress().err(),
        transport.arm().err(),
    ];
    assert_eq!(errors.map(|error| error.map(|it| it.kind())), [Some(ErrorKind::Aborted); 7]);

    drop(transport);
    assert_eq!(CALLS.take(), ["receive", "cancel", "close"]);
}
