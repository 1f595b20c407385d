//! `ccl._native`, on which the Python code in `../python` builds. `_native.pyi` has its types.

mod array;
mod call;
mod communicator;
mod completions;
mod error;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
mod interrupt;
mod op;
mod setup;
mod work;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    ccl::init_logger();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::RawArray>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<completions::Completions>()?;
    module.add_class::<gpu::GpuCommunicator>()?;
    module.add_class::<work::Work>()?;
    module.add_function(wrap_pyfunction!(setup::connect, module)?)?;
    module.add_function(wrap_pyfunction!(setup::unique_id, module)?)?;
    module.add_function(wrap_pyfunction!(setup::local_rank, module)?)
}

/// No lock here is held across a call into Python, or while its data is half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
