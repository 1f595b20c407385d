//! Collective communication between GPUs and CPUs, on one host or a cluster.

pub use ccl_core::{DataType, Element, Error, ErrorKind, Op, Result, Scalar};
pub use ccl_core::{F8E4M3, F8E5M2, bf16, f16};
