//! Collective communication between GPUs and CPUs, on one host or a cluster.

pub use ccl_core::{DataType, Element, Error, ErrorKind, Op, Result, Scalar};
