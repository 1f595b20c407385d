//! Thin wrappers of the operating system, which know nothing of settings or jobs.

mod affinity;
mod clock;
mod file;
mod heap;
mod interfaces;
mod library;
mod mutex;
mod sleep;
mod thread;
mod warning;

pub(crate) use affinity::allowed_cores;
#[cfg(feature = "gpu")]
pub(crate) use affinity::bind_to_cores;
pub(crate) use clock::monotonic_nanoseconds;
pub(crate) use file::{open_log_file, read_small_file};
pub(crate) use heap::{Heap, Storage};
pub(crate) use interfaces::{LocalAddress, default_interface, interface_names, source_address};
pub(crate) use library::load_library;
pub(crate) use mutex::lock;
pub(crate) use sleep::sleep_on;
pub(crate) use thread::{LOBBY_THREAD, ONE_SIDED_THREAD, this_thread};
pub(crate) use warning::{is_first_mention, print, warn, warn_once};
