//! The exported functions. The headers document them.

#![allow(non_snake_case)]

mod children;
mod collectives;
mod device_comm;
mod groups;
mod init;
mod library;
mod lifecycle;
mod memory;
mod one_sided;
mod operators;
mod parameters;
mod statistics;
mod suspension;
mod teams;
mod unsupported;
mod windows;

use std::ffi::c_int;

use ccl::DataType;

use crate::status::{Failure, Result, non_negative};

/// `ncclNumTypes`. ccl's first types have NCCL's numbers.
const DATA_TYPES: usize = 12;

#[inline]
fn data_type(number: c_int) -> Result<DataType> {
    DataType::ALL[..DATA_TYPES].get(number as usize).copied().ok_or_else(|| {
        Failure::argument(format_args!("{number} is no data type"), "pass an ncclDataType_t")
    })
}
