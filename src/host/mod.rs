//! Communicators over host memory.

mod background;
mod buffer;
mod calls;
mod completion;
mod driver;
mod element;
mod handle;
mod interruptible;
mod one_sided;
mod owned;
mod pending;
mod probe;
mod progress_thread;
mod recovery;
mod request;
mod scope;
mod vectors;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

pub use buffer::HostBuffer;
use ccl_core::plan::Planner;
use ccl_core::{Call, Element, Error, RawBuffers, Result, Statistics, executor};
use driver::Driver;
pub use element::HostElement;
pub use handle::Handle;
use one_sided::OneSided;
pub use one_sided::{RawWindow, Window};
pub use pending::Pending;
use progress_thread::ProgressThread;
pub use request::{Buffers, Request};
pub use scope::{Scope, ScopedHandle};

use crate::bootstrap::Job;
use crate::machine::cores;
use crate::sys::Heap;
use crate::{Builder, Connecting, planning, transports};

/// One rank of a job, whose calls work on host memory and run on the calling thread.
///
/// A call that fails with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) has written
/// nothing, and the communicator stays usable. Any other error is final: it reaches all ranks,
/// every later call returns it, and the outputs of the failed call hold unspecified values.
#[doc(alias("ncclComm_t", "MPI_Comm", "ProcessGroup"))]
pub struct Communicator {
    // Dropped first, so that peers learn of a clean exit before they see links close.
    job: Job,
    progress_thread: OnceLock<Result<ProgressThread>>,
    one_sided: OneSided,
    driver: Arc<Driver>,
    heap: Heap,
    planner: Planner,
    transport_names: Arc<[Option<Arc<str>>]>,
}

/// The parts of a communicator that are built after bootstrap.
struct Parts {
    driver: Driver,
    heap: Heap,
    planner: Planner,
    transport_names: Arc<[Option<Arc<str>>]>,
}

impl Builder {
    /// Waits for all ranks, and makes a communicator over host memory.
    #[doc(alias("ncclCommInitRank", "ncclCommInitRankConfig"))]
    pub fn build(self) -> Result<Communicator> {
        let (job, parts) = self.join(Communicator::connect)?;
        Ok(Communicator::assemble(job, parts))
    }

    /// Like [`build`](Self::build), without blocking the caller or its executor.
    pub fn start(self) -> Connecting<Communicator> {
        Connecting::spawn(self.canceller(), || self.build())
    }
}

impl Communicator {
    /// Joins the job that the launcher or the `CCL_*` variables describe.
    #[doc(alias("MPI_Init", "init_process_group"))]
    pub fn from_env() -> Result<Self> {
        Builder::new().build()
    }

    /// Chooses ranks, rendezvous address and settings in code.
    pub fn builder() -> Builder {
        Builder::new()
    }

    fn assemble(job: Job, parts: Parts) -> Self {
        let Parts { driver, heap, planner, transport_names } = parts;
        let driver = Arc::new(driver);
        let weak = Arc::downgrade(&driver);
        job.set_maintenance(move || weak.upgrade().is_some_and(|driver| driver.maintain()));
        let one_sided = OneSided::new(&job, transport_names.clone(), !driver.is_oversubscribed);
        Self {
            job,
            progress_thread: OnceLock::new(),
            one_sided,
            driver,
            heap,
            planner,
            transport_names,
        }
    }

    fn connect(job: &Job) -> Result<Parts> {
        let heap = Heap::default();
        let (router, topology) = transports::connect(job, &heap, None)?;
        let mut names = HashMap::<_, Arc<str>>::new();
        let mut shared = |name| names.entry(name).or_insert_with(|| Arc::from(name)).clone();
        let transport_names =
            (0..job.size()).map(|peer| router.transport_name(peer).map(&mut shared)).collect();

        let ranks_per_core = cores::ranks_per_core(&mut job.exchange())?;
        let settings = job.settings().with_common_blocks(&mut job.exchange())?;
        let planner =
            planning::host_planner(topology.with_ranks_per_core(ranks_per_core), &settings);
        let core =
            executor::Communicator::new(job.rank(), router, planner.clone(), job.health().clone());
        let core = core.with_journal(job.journal().clone());
        let driver = Driver::new(core, job.health(), ranks_per_core > 1, job.settings().timeout)?;
        Ok(Parts { driver, heap, planner, transport_names })
    }

    /// This rank's number, from 0.
    #[doc(alias("ncclCommUserRank", "MPI_Comm_rank"))]
    #[inline]
    pub fn rank(&self) -> usize {
        self.job.rank()
    }

    /// The number of ranks.
    #[doc(alias("ncclCommCount", "MPI_Comm_size", "world_size"))]
    #[inline]
    pub fn size(&self) -> usize {
        self.job.size()
    }

    /// The name of the transport that reaches `peer`, or `None` if that is not another rank.
    pub fn transport_to(&self, peer: usize) -> Option<&str> {
        self.transport_names.get(peer)?.as_deref()
    }

    /// The planner, which picks the algorithm for each call. It can report its choice and its time
    /// estimate.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// This rank's calls, bytes, time and waits so far. Any thread may ask, at any time.
    pub fn statistics(&self) -> Statistics {
        self.job.meter().statistics()
    }

    /// A number that all ranks share, and that no other communicator has.
    #[doc(hidden)]
    pub fn hash(&self) -> u64 {
        self.job.hash()
    }

    /// The settings that this was made with.
    #[doc(hidden)]
    pub fn settings(&self) -> &crate::Settings {
        self.job.settings()
    }

    /// Sets the name that `ccl status` and `ccl trace` show. It is cut to 256 bytes.
    pub fn set_name(&self, name: &str) {
        self.job.meter().set_name(name);
    }

    /// Allocates `len` zeroed elements that the ranks on this host read without a copy, in this
    /// communicator's calls. Each buffer holds a file descriptor, so allocate few and large ones.
    /// Each whole 2 MiB is a huge page where the system has one, and is committed at once.
    #[doc(alias("ncclMemAlloc", "MPI_Alloc_mem"))]
    pub fn allocate<T: Element>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::new(&self.heap, len)
            .map_err(|error| error.in_call("allocate").on_rank(self.rank()))
    }

    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank here. All ranks call this; those that pass `None` get none.
    #[doc(alias("ncclCommSplit", "MPI_Comm_split"))]
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.child().split(color, key)
    }

    /// Runs a group of calls on raw pointers.
    ///
    /// # Safety
    ///
    /// Each buffer that its call uses is host memory of the length that the call needs. Until
    /// this returns, nothing else writes to an input or uses an output, and that includes the
    /// group's sends and receives.
    pub unsafe fn run_raw(&self, calls: &[(Call, RawBuffers)]) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.driver.run(calls, None) }.map(drop).map_err(|error| self.report(error))
    }

    fn check_rank(&self, rank: usize, call: &str) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        let remedy = format_args!("name a rank below {}", self.size());
        let error = Error::invalid(format_args!("there is no rank {rank}"), remedy);
        Err(error.in_call(call).on_rank(self.rank()))
    }

    /// Ends all calls, on all ranks, for an error that the executor has not seen.
    #[cold]
    fn fail(&self, error: Error) -> Error {
        self.report(self.driver.enter(|mut state| state.core.stop(error)))
    }

    #[cold]
    fn report(&self, error: Error) -> Error {
        let has_failed = self.driver.lock().core.is_cancelled();
        if has_failed { self.job.fail(error) } else { error }.on_rank(self.rank())
    }

    /// Ends this communicator's work on all ranks. It returns at once, and so do calls that other
    /// threads are blocked in, with [`Aborted`](crate::ErrorKind::Aborted).
    #[doc(alias("ncclCommAbort", "MPI_Abort"))]
    pub fn abort(&self) {
        self.job.abort();
    }

    /// Like [`abort`](Self::abort), and on return no buffer is in use.
    fn abort_and_release(&self) {
        self.abort();
        self.driver.enter(|mut state| state.core.cancel());
    }

    /// Returns the asynchronous error that has ended this communicator, on this or any other rank.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        self.job.health().check().map_err(|error| error.on_rank(self.rank()))
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
