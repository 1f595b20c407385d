//! Thin wrappers of the operating system, which know nothing of settings or jobs.

mod affinity;
mod heap;
mod interfaces;
mod library;
mod mutex;
mod thread;

pub(crate) use affinity::allowed_cores;
#[cfg(feature = "gpu")]
pub(crate) use affinity::bind_to_cores;
pub(crate) use heap::{Heap, Storage};
pub(crate) use interfaces::LocalAddress;
pub(crate) use library::load_library;
pub(crate) use mutex::lock;
pub(crate) use thread::this_thread;
