//! Errors from the operating system.

use std::io;

use ccl_core::Error;
use ccl_socket::system_error_with;

/// The error for a failed system call. `action` completes "cannot ...".
#[cold]
pub fn system_error(action: &str, cause: impl Into<io::Error>) -> Error {
    let remedy = "set NCCL_SHM_DISABLE=1 to do without shared memory";
    system_error_with(format_args!("{action} in the shared-memory transport"), cause, remedy)
}
