//! A communicator over host memory.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::array::Memory;
use crate::call::Caller;
use crate::error::{Failure, Result};
use crate::gpu::GpuCommunicator;
use crate::work::Work;
use crate::{interrupt, lock};

#[pyclass(frozen, module = "ccl._native")]
pub struct Communicator {
    /// Until it is closed. A call holds a reference of its own.
    open: Mutex<Option<Arc<ccl::Communicator>>>,
    caller: Caller,
}

impl Communicator {
    pub fn new(comm: ccl::Communicator) -> Self {
        let caller = Caller { rank: comm.rank(), size: comm.size(), memory: Memory::Host };
        Self { open: Mutex::new(Some(Arc::new(comm))), caller }
    }

    fn get(&self) -> Result<Arc<ccl::Communicator>> {
        lock(&self.open).clone().ok_or_else(|| {
            let closed = Failure::invalid("the communicator is closed", "make a new one");
            closed.map(|error| error.on_rank(self.caller.rank))
        })
    }

    fn child<T: Send>(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&ccl::Communicator) -> ccl::Result<T> + Send,
    ) -> Result<T> {
        let comm = self.get()?;
        interrupt::run(py, || comm.abort(), || make(&comm))
    }
}

#[pymethods]
impl Communicator {
    #[getter]
    fn rank(&self) -> usize {
        self.caller.rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.caller.size
    }

    fn run(&self, py: Python<'_>, calls: &Bound<'_, PyList>) -> Result<()> {
        let (comm, (calls, _owners)) = (self.get()?, self.caller.resolve(calls)?);
        let mut raised = None;
        let outcome = py.detach(|| {
            let mut should_stop = || {
                raised = interrupt::check_signals().err();
                raised.is_some()
            };
            // SAFETY: the owners keep the buffers in place. As with any extension that releases
            // the GIL, it is for the program to keep its other threads off them.
            unsafe { comm.run_raw_interruptible(calls.as_slice(), &mut should_stop) }
        });
        raised.map_or_else(|| Ok(outcome?), |raised| Err(raised.into()))
    }

    fn start(&self, py: Python<'_>, calls: &Bound<'_, PyList>) -> Result<Work> {
        let (comm, (calls, owners)) = (self.get()?, self.caller.resolve(calls)?);
        // SAFETY: as in `run`. The handle has the owners until the calls have ended.
        py.detach(|| Work::new(unsafe { comm.start_raw(calls.as_slice(), owners) }.detach()))
    }

    fn probe(&self, py: Python<'_>, peer: usize) -> Result<bool> {
        let comm = self.get()?;
        Ok(py.detach(|| comm.probe(peer))?)
    }

    fn on_gpu(
        &self,
        py: Python<'_>,
        ordinal: usize,
        failure_is_fatal: bool,
    ) -> Result<GpuCommunicator> {
        GpuCommunicator::beside(py, self.get()?, ordinal, failure_is_fatal)
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        Ok(self.child(py, |comm| comm.split(color, key))?.map(Self::new))
    }

    fn shrink(&self, py: Python<'_>) -> Result<Self> {
        self.child(py, ccl::Communicator::shrink).map(Self::new)
    }

    fn admit(&self, py: Python<'_>) -> Result<Self> {
        self.child(py, ccl::Communicator::admit).map(Self::new)
    }

    fn waiting_ranks(&self) -> Result<usize> {
        Ok(self.get()?.waiting_ranks())
    }

    fn parent_ranks(&self) -> Result<Vec<usize>> {
        Ok(self.get()?.parent_ranks().into())
    }

    fn transport_to(&self, peer: usize) -> Result<Option<String>> {
        Ok(self.get()?.transport_to(peer).map(String::from))
    }

    fn set_name(&self, name: &str) -> Result<()> {
        self.get().map(|comm| comm.set_name(name))
    }

    fn check(&self) -> Result<()> {
        Ok(self.get()?.check()?)
    }

    fn revoke(&self) -> Result<()> {
        self.get().map(|comm| comm.revoke())
    }

    fn abort(&self) {
        _ = self.get().map(|comm| comm.abort());
    }

    fn close(&self, py: Python<'_>) {
        let comm = lock(&self.open).take();
        py.detach(|| drop(comm));
    }
}
