//! Communicators over host memory.

mod background;
mod buffer;
mod calls;
mod driver;
mod element;
mod pending;
mod recovery;
mod request;

use std::fmt;
use std::sync::{Arc, OnceLock};

use background::Background;
pub use buffer::HostBuffer;
use ccl_core::plan::Planner;
use ccl_core::{Call, Element, Error, RawBuffers, Result, Router, executor};
use driver::Driver;
pub use element::HostElement;
pub use pending::Pending;
pub use request::{Buffers, Request};

use crate::bootstrap::Job;
use crate::machine::cores;
use crate::sys::Heap;
use crate::{Builder, Connecting, planning, transports};

/// One rank of a job, whose calls work on host memory and run on the calling thread.
///
/// A call that is refused, with [`InvalidArgument`](crate::ErrorKind::InvalidArgument), has written
/// nothing and leaves the communicator as it was. Any other error is final: it reaches all ranks,
/// every later call returns it, and the outputs of the failed call hold unspecified values.
pub struct Communicator {
    // Dropped first, so that peers hear of a clean exit before they see links close.
    job: Job,
    background: OnceLock<Result<Background>>,
    driver: Arc<Driver>,
    heap: Heap,
    planner: Planner,
    transport_names: Vec<Option<Arc<str>>>,
}

/// What a communicator has beside its job.
struct Parts {
    driver: Driver,
    heap: Heap,
    planner: Planner,
    transport_names: Vec<Option<Arc<str>>>,
}

impl Builder {
    /// Waits for all ranks, and makes a communicator over host memory.
    pub fn build(self) -> Result<Communicator> {
        let job = self.join()?;
        let parts = job.connect(Communicator::connect)?;
        Ok(Communicator::assemble(job, parts))
    }

    /// Like [`build`](Self::build), without blocking the caller or its executor.
    pub fn start(self) -> Connecting<Communicator> {
        Connecting::spawn(self.canceller(), || self.build())
    }
}

impl Communicator {
    /// Joins the job that the launcher or the `CCL_*` variables describe.
    pub fn from_env() -> Result<Self> {
        Builder::new().build()
    }

    /// Chooses ranks, meeting place and settings in code.
    pub fn builder() -> Builder {
        Builder::new()
    }

    fn assemble(job: Job, parts: Parts) -> Self {
        let Parts { driver, heap, planner, transport_names } = parts;
        Self {
            job,
            background: OnceLock::new(),
            driver: Arc::new(driver),
            heap,
            planner,
            transport_names,
        }
    }

    fn connect(job: &Job) -> Result<Parts> {
        let heap = Heap::default();
        let transports = transports::open(job, &heap)?;
        let names: Vec<Arc<str>> = transports.iter().map(|it| it.name().into()).collect();
        let mut exchange = job.exchange();
        let (router, topology) = Router::connect(transports, job.identity(), &mut exchange)?;
        let name = |peer| names.iter().find(|name| router.transport_name(peer) == Some(name));
        let transport_names = (0..job.size()).map(|peer| name(peer).cloned()).collect();

        let ranks_per_core = cores::ranks_per_core(&mut exchange)?;
        let planner =
            planning::host_planner(topology.with_ranks_per_core(ranks_per_core), job.settings());
        let core =
            executor::Communicator::new(job.rank(), router, planner.clone(), job.health().clone());
        let core = core.with_journal(job.journal().clone());
        let driver = Driver::new(core, job.health(), ranks_per_core > 1, job.settings().timeout)?;
        Ok(Parts { driver, heap, planner, transport_names })
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.job.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.job.size()
    }

    /// The name of the transport that reaches `peer`, or `None` if that is not another rank.
    pub fn transport_to(&self, peer: usize) -> Option<&str> {
        self.transport_names.get(peer)?.as_deref()
    }

    /// What picks the algorithm for each call. It can say what it would pick, and how long that
    /// should take.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// Allocates `len` zeroed elements that the ranks on this host read without a copy, in this
    /// communicator's calls. Each buffer holds a file descriptor, so allocate few and large ones.
    /// Each whole 2 MiB is a huge page where the system has one, and takes its memory at once.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::new(&self.heap, len)
            .map_err(|error| error.in_call("allocate").on_rank(self.rank()))
    }

    /// Makes a communicator of the ranks that pass the same `color`, ordered by `key` and then by
    /// their rank here. All ranks call this; those that pass `None` get none.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.child().split(color, key)
    }

    /// Runs a group of calls on memory that Rust does not know about.
    ///
    /// # Safety
    ///
    /// Each buffer that its call uses is host memory of the length that the call needs. Until
    /// this returns, nothing else writes to an input or uses an output, and that includes the
    /// group's sends and receives.
    pub unsafe fn run_raw(&self, calls: &[(Call, RawBuffers)]) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.driver.run(calls) }.map_err(|error| self.report(error))
    }

    #[cold]
    fn report(&self, error: Error) -> Error {
        let has_failed = self.driver.lock().core.is_cancelled();
        if has_failed { self.job.fail(error) } else { error }.on_rank(self.rank())
    }

    /// Ends this communicator's work on all ranks. It returns at once, and so do calls that other
    /// threads are blocked in, with [`Aborted`](crate::ErrorKind::Aborted).
    pub fn abort(&self) {
        self.job.abort();
    }

    /// The failure that has ended this communicator, on this or any other rank.
    pub fn check(&self) -> Result<()> {
        self.job.health().check().map_err(|error| error.on_rank(self.rank()))
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
