//! The exported functions. The headers document them.

#![allow(non_snake_case)]

mod children;
mod collectives;
mod groups;
mod init;
mod library;
mod lifecycle;
mod memory;
mod one_sided;
mod operators;
mod parameters;
mod statistics;
mod unsupported;
mod windows;

use std::ffi::c_int;

use ccl::DataType;

use crate::status::{Failure, Result};

/// `ncclNumTypes`. ccl's first types have NCCL's numbers.
const DATA_TYPES: usize = 12;

#[inline]
fn data_type(number: c_int) -> Result<DataType> {
    DataType::ALL[..DATA_TYPES].get(number as usize).copied().ok_or_else(|| {
        Failure::argument(format_args!("{number} is no data type"), "pass an ncclDataType_t")
    })
}

/// An argument that C passes as `int`, and that must not be negative.
#[inline]
fn non_negative(name: &str, value: c_int) -> Result<usize> {
    let invalid = |_| Failure::argument(format_args!("`{name}` is {value}"), "pass 0 or more");
    usize::try_from(value).map_err(invalid)
}
