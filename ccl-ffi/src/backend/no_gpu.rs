//! The GPU back end of a build without CUDA.

use std::ffi::c_int;

use ccl::Builder;

use super::{Backend, Resource};
use crate::status::Result;

/// Uninhabited: no GPU can be opened.
pub enum Device {}

impl Device {
    pub fn current() -> Result<Self> {
        Err(super::no_gpu("this build of ccl has no GPU support; build it with the feature `cuda`"))
    }

    pub fn numbered(_: usize) -> Result<Self> {
        Self::current()
    }

    pub fn ordinal(&self) -> c_int {
        match *self {}
    }

    pub fn build(&self, _: Builder) -> ccl::Result<Box<dyn Backend>> {
        match *self {}
    }

    pub fn allocate(&self, _: usize) -> Result<(*mut u8, Resource)> {
        match *self {}
    }
}
