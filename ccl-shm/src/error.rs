//! Errors from the operating system.

use std::io;

use ccl_core::Error;
use ccl_socket::system_error_with;

/// [`ccl_socket::system_error`], with this transport's name and remedy.
#[cold]
pub fn shm_error(action: &str, cause: impl Into<io::Error>) -> Error {
    let remedy = "set NCCL_SHM_DISABLE=1 to do without shared memory";
    system_error_with(format_args!("{action} in the shared-memory transport"), cause, remedy)
}
