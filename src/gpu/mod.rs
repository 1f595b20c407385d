//! Communicators over GPU memory.
//!
//! ```no_run
//! use ccl::gpu::{Device, GpuBuffer, Stream};
//! use ccl::{Builder, Op};
//!
//! let device = Device::new(Builder::local_rank().unwrap_or(0))?;
//! let comm = Builder::new().build_gpu(&device)?;
//! let stream = Stream::new(&device)?;
//! let data = GpuBuffer::from_slice(&device, &[1.0_f32; 1024])?;
//! let data = comm.all_reduce(data, Op::Sum, &stream)?.wait()?;
//! assert_eq!(data.to_vec()?[0], comm.size() as f32);
//! # Ok::<(), ccl::Error>(())
//! ```

mod call_end;
mod calls;
mod connect;
mod crowding;
mod device_api;
mod dropped;
mod monitor;
mod network;
mod one_sided;
mod pending;
mod poller;
mod recovery;
mod relay;
mod replays;
mod statistics;
mod suspension;
mod variables;
mod warning;
mod window;

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

pub use calls::GpuBuffers;
use ccl_core::plan::Planner;
use ccl_core::{Call, ErrorKind, OneSidedCall, RawBuffers, Result};
#[doc(hidden)]
pub use ccl_cuda::DeviceApi;
#[cfg(feature = "cuda")]
pub use ccl_cuda::cust;
pub use ccl_cuda::{
    ARCHITECTURES, AsStream, Device, DeviceMemory, Entered, GpuBuffer, MemoryUsage, RawStream,
    Registration, Stream, device_count,
};
use ccl_cuda::{DirectAccess, Event, Executor, PeerWrites, Policy, Recorder};
use dropped::DroppedCalls;
use monitor::FaultMonitor;
pub use pending::{Pending, Refused};
use poller::{Backoff, EventPoller};
use relay::RelayDriver;
pub use window::{RawWindow, Window};

use crate::bootstrap::Job;
use crate::{Builder, Connecting, Error};

/// One rank of a job, whose calls work on GPU memory and are ordered on the caller's streams.
///
/// A call returns once it is on its stream, and never waits for a peer's call. Calls run in the order in
/// which they were made, even on different streams.
///
/// A call that is refused, with [`ErrorKind::InvalidArgument`], has launched nothing and leaves the
/// communicator as it was. Any other error is final: it reaches all ranks, their streams drain, and
/// the outputs of unfinished calls hold unspecified values.
///
/// Dropping it waits for no peer. Its calls go on, and its memory is freed once they have ended and
/// every graph that captured one has been destroyed.
#[doc(alias = "ncclComm_t")]
pub struct GpuCommunicator {
    // Dropped first, so that the fault monitor is the one to free it.
    shared: Arc<Shared>,
    monitor: FaultMonitor,
}

struct Shared {
    // Dropped first, which sends the last puts.
    relay: Option<RelayDriver>,
    // Dropped next, so that peers hear of a clean exit before they see links close.
    job: Job,
    executor: Executor,
    poller: EventPoller,
    dropped: DroppedCalls,
    /// Numbers the calls that own their buffers.
    calls_started: AtomicU64,
    /// Held while statistics are read and published, so that older ones never replace newer.
    reading: Mutex<()>,
    /// Held while a window is registered, so that peers hear of windows in order.
    registering: Mutex<()>,
    /// Held during a suspension or a resumption.
    suspending: Mutex<()>,
    process: u32,
}

impl Shared {
    /// Passes a kernel's fault on to all ranks, and returns the communicator's first failure.
    fn report_fault(&self) -> Result<()> {
        self.executor.status().fault().map_or(Ok(()), |error| Err(self.fail(error)))
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        let known = self.job.health().check().err();
        known.unwrap_or_else(|| self.job.fail(error)).on_rank(self.job.rank())
    }

    #[inline]
    fn check(&self) -> Result<()> {
        if self.executor.status().has_fault() {
            return self.report_fault();
        }
        self.job.health().check().map_err(|error| error.on_rank(self.job.rank()))
    }

    #[inline]
    fn after_launch(&self, launched: Result<()>) -> Result<()> {
        if self.executor.status().has_graphs() {
            self.job.journal().note_graph();
        }
        launched.map_err(|error| self.refuse_or_fail(error))
    }

    #[cold]
    fn refuse_or_fail(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::InvalidArgument => error.on_rank(self.job.rank()),
            _ => self.fail(error),
        }
    }
}

impl Recorder for Job {
    #[inline]
    fn record<'a>(&self, calls: impl Iterator<Item = &'a Call>, stream: u64) -> u64 {
        self.record_launch(calls, stream)
    }

    fn record_one_sided(&self, calls: &[OneSidedCall], stream: u64) -> u64 {
        self.record_one_sided(calls, stream)
    }
}

impl Builder {
    /// Waits for all ranks, and makes a communicator on `device`.
    #[doc(alias = "ncclCommInitRank")]
    pub fn build_gpu(self, device: &Device) -> Result<GpuCommunicator> {
        let (job, parts) = self.join(|job| connect::connect(job, device, false))?;
        Ok(GpuCommunicator::assemble(job, parts))
    }

    /// Like [`Builder::build_gpu`], as a future that blocks no executor.
    pub fn start_gpu(self, device: &Device) -> Connecting<GpuCommunicator> {
        let device = device.clone();
        Connecting::spawn(self.canceller(), move || self.build_gpu(&device))
    }
}

impl GpuCommunicator {
    fn assemble(job: Job, (executor, monitor): (Executor, FaultMonitor)) -> Self {
        let shared = Arc::new(Shared {
            relay: RelayDriver::new(&job, &executor),
            job,
            executor,
            poller: EventPoller::default(),
            dropped: DroppedCalls::default(),
            calls_started: AtomicU64::new(0),
            reading: Mutex::default(),
            registering: Mutex::default(),
            suspending: Mutex::default(),
            process: std::process::id(),
        });
        monitor.watch(shared.clone());
        Self { shared, monitor }
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.job.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.shared.job.size()
    }

    /// The GPU.
    pub fn device(&self) -> &Device {
        self.shared.executor.device()
    }

    /// The most thread blocks in one launch.
    pub fn blocks(&self) -> usize {
        self.shared.executor.blocks()
    }

    /// How data reaches `peer`: `p2p` through its device memory, `shm` through pinned host memory,
    /// or the name of a transport. `None` if that is not another rank.
    pub fn transport_to(&self, peer: usize) -> Option<&str> {
        self.shared.executor.path_to(peer)
    }

    /// The planner, which also predicts how long calls take.
    pub fn planner(&self) -> &Planner {
        self.shared.executor.planner()
    }

    /// Puts a group of calls on `stream`, which may be being captured into a graph. Its collectives
    /// run in order, and then its sends and receives together. If one is refused, none starts.
    ///
    /// # Safety
    ///
    /// `stream` is live. Until the calls have ended, and in every replay, each buffer stays
    /// allocated, nothing else writes to an input, and nothing else uses an output.
    ///
    /// After a failed call, a peer that was in the middle of it may write to an output in a
    /// [`GpuBuffer`] until that peer's kernel ends. Dropping the buffer is harmless.
    #[inline]
    #[doc(alias("ncclGroupStart", "ncclGroupEnd"))]
    pub unsafe fn enqueue_raw(
        &self,
        calls: &[(Call, RawBuffers)],
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.enqueue_raw_with_scalars(calls, &[], stream) }
    }

    /// Like [`enqueue_raw`](Self::enqueue_raw), and keeps `owner` until the calls have ended.
    ///
    /// # Safety
    ///
    /// As for [`enqueue_raw`](Self::enqueue_raw).
    #[doc(hidden)]
    pub unsafe fn start_raw<B: Send + 'static>(
        &self,
        calls: &[(Call, RawBuffers)],
        owner: B,
        stream: &impl AsStream,
    ) -> Result<Pending<B>, Refused<B>> {
        // SAFETY: passed on from the caller.
        let enqueue = || unsafe { self.enqueue_raw(calls, stream.as_raw()) }.map(|()| 0..0);
        self.start_owning(owner, Default::default(), stream, enqueue)
    }

    /// Like [`enqueue_raw`](Self::enqueue_raw). Unless it is null or missing, `scalars[i]` is the
    /// device address of the scalar of call `i`, a pre-multiplied sum. It is read when the call runs.
    ///
    /// # Safety
    ///
    /// As for [`enqueue_raw`](Self::enqueue_raw), with each scalar as an input.
    pub unsafe fn enqueue_raw_with_scalars(
        &self,
        calls: &[(Call, RawBuffers)],
        scalars: &[*const u8],
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.enqueue_raw_by(calls, scalars, stream, false) }
    }

    /// With `prefers_copies`, collectives on windows hold no multiprocessor, as under
    /// `NCCL_CTA_POLICY_ZERO`. That is for the C library, whose streams are held on failure.
    ///
    /// # Safety
    ///
    /// As for [`enqueue_raw_with_scalars`](Self::enqueue_raw_with_scalars).
    #[doc(hidden)]
    #[inline]
    pub unsafe fn enqueue_raw_by(
        &self,
        calls: &[(Call, RawBuffers)],
        scalars: &[*const u8],
        stream: RawStream,
        prefers_copies: bool,
    ) -> Result<()> {
        let policy = Policy { peer_writes: PeerWrites::Shared, prefers_copies };
        // SAFETY: passed on from the caller.
        unsafe { self.enqueue(calls, scalars, stream, policy) }
    }

    /// # Safety
    ///
    /// As for [`enqueue_raw_with_scalars`](Self::enqueue_raw_with_scalars).
    #[inline]
    unsafe fn enqueue(
        &self,
        calls: &[(Call, RawBuffers)],
        scalars: &[*const u8],
        stream: RawStream,
        policy: Policy,
    ) -> Result<()> {
        let Shared { job, executor, .. } = &*self.shared;
        self.shared.check()?;
        // SAFETY: passed on from the caller. The fault monitor keeps the executor until it is unused.
        self.shared.after_launch(unsafe { executor.enqueue(calls, scalars, stream, policy, job) })
    }

    /// Checks a group and opens its links, but launches nothing. A thread that drives several ranks
    /// does this for all of them before it enqueues for the first.
    pub fn prepare_raw(&self, calls: &[(Call, RawBuffers)]) -> Result<()> {
        self.prepare_raw_by(calls, false)
    }

    /// The same for [`enqueue_raw_by`](Self::enqueue_raw_by).
    #[doc(hidden)]
    pub fn prepare_raw_by(&self, calls: &[(Call, RawBuffers)], prefers_copies: bool) -> Result<()> {
        self.shared.check()?;
        let prepared = self.shared.executor.prepare(calls, prefers_copies);
        prepared.map_err(|error| self.shared.refuse_or_fail(error))
    }

    /// Makes later work on `then` wait for what is on `first` now, also in a graph.
    ///
    /// # Safety
    ///
    /// Both streams are live, and `first` is of this communicator's context.
    pub unsafe fn order_streams(&self, first: RawStream, then: RawStream) -> Result<()> {
        let event = Event::new(self.device())?;
        // SAFETY: passed on from the caller.
        unsafe { event.record(first).and_then(|()| event.precede(then)) }
    }

    /// Records a `CUevent` where a call on `stream` could start. It is for ccl's C library, and may
    /// change.
    ///
    /// # Safety
    ///
    /// `event` and `stream` are live.
    #[doc(hidden)]
    pub unsafe fn record_next_launch(&self, event: *mut c_void, stream: RawStream) -> Result<()> {
        self.shared.check()?;
        // SAFETY: passed on from the caller.
        let recorded = unsafe { self.shared.executor.record_next_launch(event, stream) };
        recorded.map_err(|error| self.shared.refuse_or_fail(error))
    }

    /// Whether `stream` is being captured into a graph.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: passed on from the caller.
        unsafe { self.shared.executor.is_capturing(stream) }
    }

    /// Lets the ranks on this host read and write `len` bytes at `data` directly, in large calls.
    /// Other ranks take no part in this, but a call gains only if all have buffers that they share.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until the registration is dropped. After a failed call, a peer that
    /// was in the middle of it may write to its output until that peer's kernel ends.
    #[doc(alias = "ncclCommRegister")]
    pub unsafe fn register(&self, data: *mut u8, len: usize) -> Result<Registration> {
        let registration = self.shared.executor.register(data as u64, len);
        registration.map_err(|error| error.in_call("register").on_rank(self.rank()))
    }

    /// Counts the calls that needed no staging. It is for ccl's tests, and may change.
    #[doc(hidden)]
    pub fn direct_access(&self) -> Result<DirectAccess> {
        self.shared.executor.direct_access()
    }

    /// Whether every call and replay so far has ended, well or not.
    pub fn is_idle(&self) -> Result<bool> {
        self.shared.executor.is_idle().map_err(|error| self.shared.fail(error))
    }

    /// Waits until every call and replay so far has ended, or the communicator has failed.
    pub fn synchronize(&self) -> Result<()> {
        let mut backoff = Backoff::new();
        while !self.is_idle()? {
            if self.shared.executor.status().is_holding() {
                self.check()?;
            }
            backoff.pause();
        }
        self.shared.relay.iter().for_each(|relay| relay.driver.flush());
        self.shared.executor.free_retired_windows();
        self.check()
    }

    /// From now on, a call that fails keeps its stream busy until [`abort`](Self::abort),
    /// [`revoke`](Self::revoke), [`shrink`](Self::shrink) or drop. That is for programs that take a
    /// finished stream for success. Children inherit it. Long puts to local peers then use the driver's
    /// copies, which land even after an abort.
    pub fn hold_streams_on_failure(&self) {
        self.shared.executor.status().set_holding(true);
    }

    /// The failure that has ended this communicator, on this or any other rank. It makes no CUDA
    /// call.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        self.shared.check()
    }
}

impl Drop for GpuCommunicator {
    fn drop(&mut self) {
        self.monitor.prepare_drop(&self.shared.executor);
    }
}

impl fmt::Debug for GpuCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuCommunicator(rank {} of {}, {:?})", self.rank(), self.size(), self.device())
    }
}
