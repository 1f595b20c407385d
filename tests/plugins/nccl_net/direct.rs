//! Direct links over the test plugin. Each test runs in a process of its own, since the plugin's
//! options and counters belong to the process.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use ccl::transports::{Catalog, DIRECT_DEPTH, Identity, LinkId, Region, Registration, Transport};
use ccl::{Communicator, Error, ErrorKind, Result, Settings};
use libloading::Library;

use super::{Warnings, failing_in, mock, working};
use crate::support::Ranks;

const SLOT: usize = 64 << 10;
/// The plugin sends this many bytes without a posted receive.
const SHORT: usize = 100;

/// One rank's transport, and a pool of [`DIRECT_DEPTH`] slots. The fields drop in a GPU's order.
struct End {
    transport: Box<dyn Transport>,
    registration: Option<Registration>,
    pool: Vec<u8>,
    rank: usize,
}

impl End {
    fn unregistered(rank: usize) -> Self {
        Self::with_settings(rank, &Settings::from_env().unwrap())
    }

    fn with_settings(rank: usize, settings: &Settings) -> Self {
        let catalog = Catalog::load(settings).unwrap();
        let identity = Identity::new(rank, 3, [rank as u8; 16], [7; 16]);
        let transport = catalog.open("nccl-net", &identity).unwrap();
        Self { transport, registration: None, pool: vec![0; DIRECT_DEPTH * SLOT], rank }
    }

    fn new(rank: usize) -> Self {
        let mut end = Self::unregistered(rank);
        assert!(end.register(Region::host));
        end
    }

    fn register(&mut self, region: impl Fn(*mut u8, usize) -> Region) -> bool {
        let region = region(self.pool.as_mut_ptr(), self.pool.len());
        // SAFETY: the pool is dropped last.
        self.registration = unsafe { self.transport.register(region) }.unwrap();
        self.registration.is_some()
    }

    fn wait<T>(
        &mut self,
        mut poll: impl FnMut(&mut dyn Transport) -> Result<Option<T>>,
    ) -> Result<T> {
        until(|| self.transport.progress().and_then(|()| poll(&mut *self.transport)).transpose())
    }

    fn try_open(&mut self, channel: u8, address: &[u8]) -> Result<LinkId> {
        let link = self.transport.connect_direct(1 - self.rank, channel, address)?;
        self.wait(|it| Ok(it.is_ready(link)?.then_some(link)))
    }

    fn open(&mut self, channel: u8, peer: &Self) -> LinkId {
        self.try_open(channel, &peer.transport.address()).unwrap()
    }

    fn slot(&mut self, slot: usize) -> *mut u8 {
        self.pool.as_mut_ptr().wrapping_add(slot * SLOT)
    }

    /// Sends `len` bytes of the value `slot + 1`.
    fn post_send(&mut self, link: LinkId, slot: usize, len: usize) -> Result<()> {
        let data = self.slot(slot);
        // SAFETY: the slot is in the pool, and has no other transfer.
        unsafe { data.write_bytes(slot as u8 + 1, len) };
        // SAFETY: as above.
        self.wait(|it| Ok(unsafe { it.post_send(link, data, len) }?.then_some(())))
    }

    fn post_receive(&mut self, link: LinkId, slot: usize, capacity: usize) {
        let data = self.slot(slot);
        // SAFETY: the slot is in the pool, and has no other transfer.
        self.wait(|it| Ok(unsafe { it.post_receive(link, data, capacity) }?.then_some(())))
            .unwrap();
    }

    fn finish_send(&mut self, link: LinkId) {
        self.wait(|it| Ok(it.test_send(link)?.then_some(()))).unwrap();
    }

    #[track_caller]
    fn expect_message(&mut self, link: LinkId, slot: usize, len: usize) {
        assert_eq!(self.wait(|it| it.test_receive(link)), Ok(len));
        assert!(self.pool[slot * SLOT..][..len].iter().all(|&byte| byte == slot as u8 + 1));
    }

    #[track_caller]
    fn expect_loss(&mut self, link: LinkId) -> Error {
        let error = self.wait(|it| it.test_receive(link)).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(1 - self.rank)));
        error
    }
}

#[track_caller]
fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = poll() {
            return outcome;
        }
        assert!(start.elapsed() < Duration::from_secs(20), "it never happened");
        thread::yield_now();
    }
}

/// Opens channel 0, which is link 0 at both ends.
fn linked([mut a, mut b]: [End; 2]) -> [End; 2] {
    assert_eq!([a.open(0, &b), b.open(0, &a)], [0, 0]);
    [a, b]
}

fn pair() -> [End; 2] {
    linked([0, 1].map(End::new))
}

/// Moves [`DIRECT_DEPTH`] messages of `len` bytes that are all in flight at once.
fn exchange(from: &mut End, to: &mut End, len: usize) {
    (0..DIRECT_DEPTH).for_each(|slot| to.post_receive(0, slot, SLOT));
    (0..DIRECT_DEPTH).for_each(|slot| from.post_send(0, slot, len).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| (0..DIRECT_DEPTH).for_each(|_| from.finish_send(0)));
        (0..DIRECT_DEPTH).for_each(|slot| to.expect_message(0, slot, len));
    });
}

/// # Safety
///
/// `F` is the type of the plugin's function `name`.
unsafe fn plugin_function<F: Copy>(name: &str) -> F {
    // SAFETY: it is the test plugin, which ccl has loaded for good, and the caller's promise.
    unsafe {
        *Library::new(env::var("NCCL_NET_PLUGIN").unwrap()).unwrap().get(name.as_bytes()).unwrap()
    }
}

fn count(name: &CStr) -> usize {
    type Count = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: that is its type, and it takes a C string.
    unsafe { plugin_function::<Count>("mock_net_count")(name.as_ptr()) as usize }
}

fn block_listen(blocks: bool) {
    // SAFETY: that is its type.
    unsafe { plugin_function::<extern "C" fn(c_int)>("mock_net_block_listen")(blocks.into()) }
}

fn with_options(options: &str) -> Ranks {
    let ranks = Ranks::new(1).env("NCCL_NET_PLUGIN", working());
    ranks.env("MOCK_NET", options).env("NCCL_NET_GDR_LEVEL", "SYS")
}

/// A GPU's region with a dma-buf, whose descriptor is closed as soon as it is registered.
fn register_on_gpu(end: &mut End, needs_flush: bool) -> bool {
    let file = File::open("/dev/null").unwrap();
    end.register(|data, len| {
        let mut region = Region::device(data, len, Some((file.as_raw_fd(), 0)));
        region.needs_flush = needs_flush;
        region
    })
}

fn pair_on_gpus(needs_flush: bool) -> [End; 2] {
    let mut ends = [0, 1].map(End::unregistered);
    ends.iter_mut().for_each(|end| assert!(register_on_gpu(end, needs_flush)));
    linked(ends)
}

#[test]
fn every_version_carries_many_messages_at_once() {
    for version in 8..=12 {
        let file = mock(&[&format!("-DVERSION={version}"), "-DSTRICT_CLOSE=1"], "mock.so");
        with_options("fake-gpu").env("NCCL_NET_PLUGIN", file).run(|_| {
            let [mut a, mut b] = pair_on_gpus(true);
            let direct = a.transport.direct(&b.transport.address()).unwrap();
            assert_eq!(direct.max_message, if version == 8 { 1 << 30 } else { 100_000 });
            assert!(direct.on_device && direct.writes_whole_words);
            assert_eq!(a.transport.reach(&b.transport.address()).unwrap().bytes_per_us, 2500);
            exchange(&mut a, &mut b, SLOT - 3);
            assert_eq!(count(c"version"), version);
            assert_eq!(count(c"gpu_bytes_received"), DIRECT_DEPTH * (SLOT - 3));
            assert_eq!(count(c"flushes"), DIRECT_DEPTH);
            assert!(count(c"most_sends_in_flight") > 2);
        });
    }
}

#[test]
fn the_newest_version_is_chosen() {
    let older = "-Wl,--defsym=ncclNetPlugin_v9=ncclNetPlugin_v12";
    let file = mock(&["-DVERSION=12", older], "mock.so");
    Ranks::new(1).env("NCCL_NET_PLUGIN", file).run(|_| {
        let [mut a, mut b] = pair();
        exchange(&mut a, &mut b, SHORT);
    });
}

#[test]
fn a_link_opens_while_the_peer_does_nothing() {
    with_options("").run(|_| {
        let [mut a, mut b] = [0, 1].map(End::new);
        let link = a.open(0, &b);
        assert_eq!([count(c"listens"), count(c"listens_on_device_1")], [2, 0]);
        assert_eq!(count(c"memory_handles"), 4);
        a.post_send(link, 0, SHORT).unwrap();
        a.finish_send(link);
        // A region that comes after the peer has opened the link is registered with it too.
        let old = (b.registration.take(), std::mem::replace(&mut b.pool, vec![0; SLOT]));
        assert!(b.register(Region::host));
        drop(old);
        let link = b.open(0, &a);
        b.post_receive(link, 0, SLOT);
        b.expect_message(link, 0, SHORT);
        assert_eq!([count(c"listens"), count(c"memory_handles")], [2, 4]);
        // Both ends of the next channel take the next device.
        b.open(1, &a);
        assert_eq!([count(c"listens"), count(c"listens_on_device_1")], [4, 2]);
    });
}

#[test]
fn data_moves_while_the_plugin_blocks_in_listen() {
    with_options("").run(|_| {
        let [mut a, mut b] = pair();
        block_listen(true);
        let link = a.transport.connect_direct(1, 1, &b.transport.address()).unwrap();
        b.transport.connect_direct(0, 1, &a.transport.address()).unwrap();
        until(|| (count(c"listens") == 4).then_some(()));
        exchange(&mut a, &mut b, SLOT);
        assert_eq!(a.transport.is_ready(link), Ok(false));
        block_listen(false);
        a.wait(|it| Ok(it.is_ready(link)?.then_some(()))).unwrap();
    });
}

#[test]
fn posted_receives_are_completed_before_their_connections_close() {
    let drops: [fn([End; 2]); 4] = [
        drop,
        |[a, b]| thread::scope(|scope| _ = [a, b].map(|end| scope.spawn(|| drop(end)))),
        |[a, mut b]| {
            drop(a);
            thread::sleep(Duration::from_millis(300));
            b.post_receive(0, 4, SLOT);
        },
        |mut ends| ends.iter_mut().for_each(|end| end.registration = None),
    ];
    with_options("").run(|_| {
        for drop_both in drops {
            let mut ends = pair();
            ends.iter_mut().for_each(|end| (0..4).for_each(|it| end.post_receive(0, it, SLOT)));
            drop_both(ends);
            let left = [c"abandoned_requests", c"connections", c"memory_handles"].map(count);
            assert_eq!(left, [0; 3]);
        }
    });
}

#[test]
fn links_still_close_gracefully_after_another_peer_has_left() {
    with_options("").run(|_| {
        let ([mut a, mut b], third) = (pair(), End::new(2));
        let link = a.transport.connect_direct(2, 0, &third.transport.address()).unwrap();
        a.wait(|it| Ok(it.is_ready(link)?.then_some(()))).unwrap();
        drop(third);
        assert_eq!(a.wait(|it| it.test_receive(link)).unwrap_err().peer(), Some(2));
        a.post_receive(0, 0, SLOT);
        b.post_receive(0, 0, SLOT);
        drop([a, b]);
        assert_eq!([c"abandoned_requests", c"connections"].map(count), [0; 2]);
    });
}

#[test]
fn a_cancelled_transport_lets_go_of_memory_without_its_peer() {
    with_options("").run(|_| {
        let [mut a, mut b] = pair();
        a.post_receive(0, 0, SLOT);
        b.post_receive(0, 0, SLOT);
        a.transport.cancel();
        assert_eq!([count(c"abandoned_requests"), count(c"memory_handles")], [1, 2]);
        b.expect_loss(0);
    });
}

#[test]
fn what_a_peer_sent_is_received_after_it_has_closed() {
    with_options("").run(|_| {
        let [mut a, mut b] = pair();
        b.post_receive(0, 0, SLOT);
        (0..3).for_each(|slot| a.post_send(0, slot, SHORT).unwrap());
        (0..3).for_each(|_| a.finish_send(0));
        drop(a);
        (1..5).for_each(|slot| b.post_receive(0, slot, SLOT));
        (0..3).for_each(|slot| b.expect_message(0, slot, SHORT));
        b.expect_loss(0);
        assert_eq!(b.post_send(0, 7, SHORT).unwrap_err().peer(), Some(0));
    });
}

#[test]
fn a_dead_peer_is_named_after_its_last_message() {
    Ranks::new(2).env("NCCL_NET_PLUGIN", working()).run(|rank| {
        let (comm, mut end) = (Communicator::from_env().unwrap(), End::new(rank));
        let own = end.transport.address();
        let mut both = vec![0; 2 * own.len()];
        comm.all_gather((&own, &mut both)).unwrap();
        let address = both.chunks(own.len()).nth(1 - rank).unwrap();
        let link = end.try_open(0, address).unwrap();
        if rank == 1 {
            end.post_send(link, 0, SHORT).unwrap();
            end.finish_send(link);
            process::exit(0);
        }
        comm.barrier().unwrap_err();
        assert_eq!(end.try_open(1, address).unwrap_err().peer(), Some(1));
        (0..2).for_each(|slot| end.post_receive(link, slot, SLOT));
        end.expect_message(link, 0, SHORT);
        end.expect_loss(link);
    });
}

#[test]
fn a_message_that_is_too_long_fails_the_link() {
    with_options("").run(|_| {
        let [mut a, mut b] = pair();
        assert!(a.post_send(0, 0, 100_001).unwrap_err().problem().contains("100001 bytes"));
        b.post_receive(0, 0, SHORT - 1);
        a.post_send(0, 0, SHORT).unwrap();
        a.finish_send(0);
        let error = b.wait(|it| it.test_receive(0)).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(0)));
        assert!(error.problem().contains("message truncated"), "{error}");
        assert_eq!(b.pool[SHORT - 1], 0);
    });
}

#[test]
fn a_link_that_cannot_open_says_why() {
    for function in ["listen", "connect"] {
        Ranks::new(1).env("NCCL_NET_PLUGIN", failing_in(function, "mock.so")).run(|_| {
            let [mut a, b] = [0, 1].map(End::new);
            let error = a.try_open(0, &b.transport.address()).unwrap_err();
            assert!(error.problem().contains(&format!("`{function}`: cable 7 is cut")), "{error}");
        });
    }
}

#[test]
fn gpu_memory_is_registered_by_its_dma_buf_where_that_works() {
    for (options, uses_dma_buf) in
        [("", false), ("dma-buf no-gpu-mr", true), ("dma-buf no-dma-buf-mr", false)]
    {
        with_options(&format!("fake-gpu {options}")).run(|_| {
            let [mut a, mut b] = pair_on_gpus(false);
            exchange(&mut a, &mut b, SHORT);
            assert_eq!(count(c"dma_buf_registrations") > 0, uses_dma_buf);
            assert_eq!([count(c"gpu_bytes_sent"), count(c"flushes")], [DIRECT_DEPTH * SHORT, 0]);
        });
    }
}

#[test]
fn gpu_memory_that_the_plugin_refuses_is_found_at_set_up() {
    with_options("fake-gpu no-gpu-mr").run(|_| {
        let (warnings, mut ends) = (Warnings::collect(), [0, 1].map(End::unregistered));
        for end in &mut ends {
            assert!(!register_on_gpu(end, true) && end.register(Region::host));
        }
        warnings.expect_one("going on without GPUDirect");
        let [mut a, mut b] = linked(ends);
        exchange(&mut a, &mut b, SHORT);
    });
}

#[test]
fn gpudirect_needs_support_and_near_devices() {
    for (options, near, within, expected) in [
        ("", "", "*", false),
        ("fake-gpu", "", "", false),
        ("fake-gpu", "", "mock1", false),
        ("fake-gpu", "mock1", "mock1", true),
    ] {
        let ranks = with_options(options).env("NCCL_NET_GDR_LEVEL", "PXB");
        ranks.env("CCL_NEAR_NICS", near).env("CCL_GPUDIRECT_NICS", within).run(|_| {
            let mut end = End::unregistered(0);
            let direct = end.transport.direct(&end.transport.address()).unwrap();
            assert_eq!([direct.on_device, register_on_gpu(&mut end, true)], [expected; 2]);
        });
    }
}

#[test]
fn a_device_that_forces_flushes_gets_one_for_each_message() {
    with_options("fake-gpu force-flush").run(|_| {
        let [mut a, mut b] = pair_on_gpus(false);
        assert!(!a.transport.direct(&b.transport.address()).unwrap().writes_whole_words);
        exchange(&mut a, &mut b, SHORT);
        assert_eq!(count(c"flushes"), DIRECT_DEPTH);
    });
}

#[test]
fn the_traffic_class_reaches_the_plugin() {
    for version in ["-DVERSION=10", "-DVERSION=11"] {
        let ranks = crate::on_hosts(&[0, 1]).env("NCCL_NET_PLUGIN", mock(&[version], "mock.so"));
        ranks.env("CCL_TRAFFIC_CLASS", "5").run(|_| {
            Communicator::from_env().unwrap().barrier().unwrap();
            assert_eq!(count(c"traffic_class"), 5);
        });
    }
}

#[test]
fn without_cross_nic_both_ends_use_the_lower_ranks_device() {
    for (cross_nic, listens_on_device_1, on_device) in
        [("2", 1, [true; 2]), ("0", 0, [true, false])]
    {
        with_options("fake-gpu").env("NCCL_CROSS_NIC", cross_nic).run(|_| {
            let [mut a, mut b] = [0, 1].map(|rank| {
                let mut settings = Settings::from_env().unwrap();
                settings.transport_variables.insert("CCL_NEAR_NICS".into(), format!("mock{rank}"));
                End::with_settings(rank, &settings)
            });
            let is_on_device = |end: &End, peer: &End| {
                end.transport.direct(&peer.transport.address()).unwrap().on_device
            };
            assert_eq!([is_on_device(&a, &b), is_on_device(&b, &a)], on_device);
            assert!(a.register(Region::host) && b.register(Region::host));
            let [mut a, mut b] = linked([a, b]);
            exchange(&mut a, &mut b, SHORT);
            assert_eq!(
                [count(c"listens"), count(c"listens_on_device_1")],
                [2, listens_on_device_1]
            );

            // Probing takes two handles and gives them back. The link keeps two, if it may.
            let (handles, _host) = (count(c"memory_handles"), b.registration.take());
            assert!(register_on_gpu(&mut b, false));
            assert_eq!(count(c"memory_handles") - handles, 2 * usize::from(on_device[1]));
        });
    }
}
