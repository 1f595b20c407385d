//! Connects the GPU's relay to the thread that carries puts and signals over the transports.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use ccl_core::{Error, Result};
use ccl_cuda::{Executor, Relay, Status};

use crate::bootstrap::Job;
use crate::one_sided::{Driver, Endpoint, Piece};
use crate::transports::OnDemand;

/// A kernel cannot wake the thread, so that polls while these say that a put may come.
#[derive(Default)]
struct Expected {
    /// The calls that are launching now. A launch blocks if the driver's queue is full.
    callers: AtomicUsize,
    /// The number of the last launch with a relayed put.
    launch: AtomicU64,
    is_in_graph: AtomicBool,
}

pub(super) struct GpuEndpoint {
    relay: Arc<Relay>,
    status: Arc<Status>,
    expected: Arc<Expected>,
}

impl Endpoint for GpuEndpoint {
    fn next_piece(&mut self) -> Option<Piece<'_>> {
        // SAFETY: only this endpoint pops pieces, and the data borrows it.
        unsafe { self.relay.next_piece() }
    }

    fn pop_piece(&mut self) {
        self.relay.pop_piece();
    }

    fn is_expecting(&mut self) -> bool {
        self.expected.callers.load(Acquire) > 0
            || self.expected.launch.load(Relaxed) > self.status.ended()
            || self.expected.is_in_graph.load(Relaxed) && self.status.has_graphs()
    }

    fn write(&mut self, window: u32, offset: usize, data: &[u8]) -> Result<()> {
        self.relay.write(window, offset, data)
    }

    fn signal(&mut self, origin: usize, index: u8) -> Result<()> {
        self.relay.signal(origin, index);
        Ok(())
    }

    fn peer_left(&mut self, peer: usize, _: Error) -> Result<()> {
        self.status.mark_relay_closed(peer);
        Ok(())
    }
}

pub(super) struct RelayDriver {
    pub driver: Driver<GpuEndpoint>,
    expected: Arc<Expected>,
}

impl RelayDriver {
    /// `None` if all ranks can map each other's windows.
    pub fn new(job: &Job, executor: &Executor) -> Option<Self> {
        let (relay, status) = (executor.relay()?.clone(), executor.status().clone());
        let (shm, tcp) = (Arc::<str>::from("shm"), Arc::<str>::from("tcp"));
        let transport = |peer| match executor.path_to(peer)? {
            "shm" => Some(shm.clone()),
            // The hosts of an NVLink fabric have chosen no transport.
            "p2p" => Some(tcp.clone()),
            name => Some(name.into()),
        };
        let routes = OnDemand::new(job, (0..job.size()).map(transport).collect());
        let expected = Arc::<Expected>::default();
        let endpoint = GpuEndpoint { relay, status, expected: expected.clone() };
        let init_thread = super::network::thread_setup(executor.device());
        let driver = Driver::new(job, routes, init_thread, endpoint);
        Some(Self { driver, expected })
    }

    /// Runs `enqueue`, which launches or captures puts or signals for it.
    pub fn expect_pieces(
        &self,
        status: &Status,
        is_captured: bool,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.expected.callers.fetch_add(1, Relaxed);
        let enqueued = self.driver.wake().and_then(|()| enqueue());
        self.expected.launch.fetch_max(status.issued(), Relaxed);
        self.expected.is_in_graph.fetch_or(is_captured, Relaxed);
        self.expected.callers.fetch_sub(1, Release);
        enqueued
    }
}
