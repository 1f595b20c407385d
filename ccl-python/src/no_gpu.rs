//! Takes the place of `gpu` in a build without CUDA.

use std::sync::Arc;

use ccl::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::error::Result;

#[pyclass(frozen, module = "ccl._native")]
pub struct GpuCommunicator;

impl GpuCommunicator {
    pub fn beside(_: Python<'_>, host: Arc<ccl::Communicator>, _: usize, _: bool) -> Result<Self> {
        let remedy = "install it again where nvcc is on the PATH";
        let error =
            Error::new(ErrorKind::Unavailable, "this build of ccl is for CPUs only", remedy);
        Err(error.on_rank(host.rank()).into())
    }
}
