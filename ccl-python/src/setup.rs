//! Making a process's first communicator.

use ccl::{Builder, UniqueId};
use pyo3::prelude::*;

use crate::communicator::Communicator;
use crate::error::{Failure, Result};
use crate::interrupt::{self, duration};

/// `place` is an id, a rank and a size. Without it, the launcher gives them.
#[pyfunction]
pub fn connect(
    py: Python<'_>,
    place: Option<(Vec<u8>, usize, usize)>,
    timeout: Option<f64>,
    setup_timeout: Option<f64>,
    elastic: bool,
) -> Result<Communicator> {
    let (timeout, setup_timeout) = (duration(timeout)?, duration(setup_timeout)?);
    let mut builder = Builder::new().configure(|settings| {
        // First, so that it does not default to the program's timeout for calls.
        settings.setup_timeout = setup_timeout.or(Some(settings.setup_timeout()));
        settings.timeout = timeout.or(settings.timeout);
    });
    if let Some((id, rank, size)) = place {
        let id = id.try_into().map_err(|id: Vec<u8>| {
            let problem = format_args!("the id has {} bytes", id.len());
            Failure::invalid(problem, "pass what unique_id() has returned")
        })?;
        builder = builder.unique_id(UniqueId::from_bytes(id)).rank(rank, size);
    }
    if elastic {
        builder = builder.elastic();
    }
    let canceller = builder.canceller();
    interrupt::run(py, || canceller.cancel(), || builder.build()).map(Communicator::new)
}

#[pyfunction]
pub fn unique_id(py: Python<'_>) -> Result<Vec<u8>> {
    Ok(py.detach(UniqueId::new)?.to_bytes().into())
}

#[pyfunction]
pub fn local_rank() -> Option<usize> {
    Builder::local_rank()
}
