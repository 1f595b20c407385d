//! The proxy's half of GPUDirect, with a transport whose "network GPU" is the driver's copy.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ccl::gpu::RawStream;
use ccl::machine::Proximity;
use ccl::transports::{Arrival, Borrow, LinkCost, LinkId, Region, Registration, Transport};
use ccl::{Result, Settings};
use ccl_core::Signature;
use ccl_net_tcp::{Interface, TcpTransport};

use crate::driver::{self, Kind};
use crate::fixture::{GpuJob, sized};

static SENT_FROM_DEVICE: AtomicUsize = AtomicUsize::new(0);
static RECEIVED_ON_DEVICE: AtomicUsize = AtomicUsize::new(0);

struct Direct {
    tcp: TcpTransport,
    device_memory: Range<usize>,
    stream: usize,
}

impl Direct {
    fn copy(&self, to: *mut u8, from: *const u8, len: usize, counter: &AtomicUsize) {
        let mut context = 0_usize;
        cuda!(cuStreamGetCtx(self.stream, &raw mut context));
        cuda!(cuCtxSetCurrent(context));
        cuda!(cuMemcpyAsync(to, from, len, self.stream));
        driver::synchronize(self.stream as RawStream);
        counter.fetch_add(len, Relaxed);
    }
}

unsafe impl Transport for Direct {
    fn name(&self) -> &str {
        "direct"
    }

    fn address(&self) -> Vec<u8> {
        self.tcp.address()
    }

    fn reach(&self, address: &[u8]) -> Option<LinkCost> {
        self.tcp.reach(address)
    }

    fn connect(&mut self, peer: usize, channel: u8, address: &[u8]) -> Result<LinkId> {
        self.tcp.connect(peer, channel, address)
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Option<NonNull<u8>>> {
        self.tcp.reserve(link, len)
    }

    fn borrows(&self, _: LinkId, data: *const u8, _: usize) -> Borrow {
        if self.device_memory.contains(&data.addr()) { Borrow::UntilFlushed } else { Borrow::No }
    }

    unsafe fn send(
        &mut self,
        link: LinkId,
        signature: Signature,
        data: *const u8,
        len: usize,
    ) -> Result<()> {
        let slot = self.tcp.reserve(link, len)?.unwrap().as_ptr();
        if self.device_memory.contains(&data.addr()) {
            self.copy(slot, data, len, &SENT_FROM_DEVICE);
        }
        unsafe { self.tcp.send(link, signature, slot, len) }
    }

    unsafe fn receive(
        &mut self,
        link: LinkId,
        target: Option<NonNull<[u8]>>,
    ) -> Result<Option<Arrival>> {
        let Some(mut arrival) = (unsafe { self.tcp.receive(link, None) })? else { return Ok(None) };
        let fits = |it: &NonNull<[u8]>| {
            it.len() == arrival.len && self.device_memory.contains(&it.addr().get())
        };
        if let Some(target) = target.filter(fits) {
            self.copy(target.as_ptr().cast(), arrival.data, arrival.len, &RECEIVED_ON_DEVICE);
            arrival.data = target.as_ptr().cast();
        }
        Ok(Some(arrival))
    }

    fn release(&mut self, link: LinkId) -> Result<()> {
        self.tcp.release(link)
    }

    fn flush(&mut self, link: LinkId) -> Result<bool> {
        self.tcp.flush(link)
    }

    fn progress(&mut self) -> Result<()> {
        self.tcp.progress()
    }

    unsafe fn register(&mut self, region: Region) -> Result<Option<Registration>> {
        if !region.on_device {
            return Ok(None);
        }
        self.device_memory = region.data.addr()..region.data.addr() + region.len;
        Ok(Some(Box::new(())))
    }
}

fn use_direct(settings: &mut Settings, level: Proximity) {
    settings.gpudirect_level = level;
    settings.transports = Some(vec!["direct".into()]);
    settings.add_transport("direct", |setup| {
        let loopback = [Interface::new("lo", Ipv4Addr::LOCALHOST.into(), 8)];
        let tcp = TcpTransport::new(setup.identity(), &loopback)?;
        Ok(Box::new(Direct { tcp, device_memory: 0..0, stream: driver::new_stream() as usize }))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_transport_that_accepts_device_memory_gets_long_messages_there() {
    GpuJob::new(3).run(|parent| {
        for (level, is_direct) in [(Proximity::SameCard, false), (Proximity::OtherNode, true)] {
            let rank = parent.with(|settings| use_direct(settings, level));
            if is_direct {
                crate::network::sweep(&rank);
            }
            rank.check(&[rank.all_reduce(1, sized(16 << 20, 4 << 20))], Kind::Plain);
            let used =
                [&SENT_FROM_DEVICE, &RECEIVED_ON_DEVICE].map(|bytes| bytes.load(Relaxed) > 0);
            assert_eq!(used, [is_direct; 2]);
            parent.barrier();
        }
    });
}
