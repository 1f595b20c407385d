//! RAII wrappers of libibverbs' objects. Each keeps alive the object that it was created from.

mod completion;
mod counters;
mod device;
mod events;
mod memory;
mod port_attributes;
mod queue_pair;
mod sys;

use std::io;
use std::ptr::NonNull;

pub use completion::{Completion, CompletionChannel, CompletionQueue};
pub use counters::Counter;
pub use device::{Device, ports};
pub use memory::{Access, Buffer, BufferPart, Keys, MemoryRegion, Span};
pub use queue_pair::{Ece, LOOPBACK, Path, QueuePair, Queues};

/// For functions that return an object, or null with `errno` set.
fn check_object<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// For functions that return 0 or an error number, which some providers negate.
fn check_status(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}
