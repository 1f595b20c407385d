//! Errors from the operating system.

use std::fmt::Display;
use std::io;

use ccl_core::{Error, ErrorKind};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use crate::tcp::PortsExhausted;

/// Descriptors that cover a communicator of any size, until it talks to many peers directly.
const FILES_PER_COMMUNICATOR: u64 = 128;

/// The error for a failed system call. `action` completes "cannot ...".
#[cold]
pub fn system_error(action: impl Display, cause: impl Into<io::Error>) -> Error {
    system_error_with(action, cause, "check this process's permissions and limits")
}

/// [`system_error`], with the `remedy` for causes other than a lack of descriptors or memory.
#[cold]
pub fn system_error_with(action: impl Display, cause: impl Into<io::Error>, remedy: &str) -> Error {
    let cause = cause.into();
    let errno = cause.raw_os_error().map(Errno::from_raw);
    if let (Some(Errno::EMFILE), Ok((limit, _))) = (errno, getrlimit(Resource::RLIMIT_NOFILE)) {
        return Error::new(
            ErrorKind::System,
            format_args!("cannot {action}: the limit of {limit} open files is used up"),
            format_args!("raise it with `ulimit -n {}` or more", limit + FILES_PER_COMMUNICATOR),
        );
    }
    let remedy = match errno {
        Some(Errno::ENOMEM) => "free some memory, or raise `ulimit -v`",
        Some(Errno::ETOOMANYREFS) => {
            "raise `ulimit -n`, which also limits the descriptors that all of this user's \
             processes have sent and not yet received"
        }
        _ if PortsExhausted::caused(&cause) => PortsExhausted::REMEDY,
        _ => remedy,
    };
    Error::new(ErrorKind::System, format_args!("cannot {action}: {cause}"), remedy)
}
