//! Collective communication between GPUs and CPUs, on one host or a cluster.

#[allow(dead_code, unused_imports)]
mod job;
mod settings;

pub use ccl_core::{DataType, Element, Error, ErrorKind, Op, Result, Scalar};
pub use ccl_core::{F8E4M3, F8E5M2, bf16, f16};
pub use job::{Builder, Canceller, UniqueId};
pub use settings::{Family, NameFilter, Secret, Settings};
