//! `libnccl.so.2`: the calls of `include/nccl.h` and `include/ccl.h`, on top of the `ccl` crate.
//!
//! The functions in `api` check their arguments. Communication and set-up then go through `group`,
//! which runs them on the `backend` of a `comm`, at once or when the thread's group ends.

mod api;
mod backend;
mod boundary;
mod call_config;
mod comm;
mod config;
mod device_api;
mod group;
mod handles;
mod logger;
mod pointers;
mod selection;
mod signals;
mod status;
mod task;
