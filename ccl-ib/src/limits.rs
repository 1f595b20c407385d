//! Errors that name the resource limit behind a failure, and a value that would be enough.

use std::fmt::Display;
use std::io;

use ccl_core::{Error, ErrorKind};
use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::link::RINGS_BYTES;
use crate::transport::MAX_STRIPES;

/// Room for queues, and for payloads that are pinned while they travel.
const SPARE_LOCKED_BYTES: usize = 8 << 20;
/// Room for devices, listeners and connections that are still being tried.
const SPARE_FILES: usize = 128;

/// The most resources that one rank needs in a job of `ranks`.
#[derive(Clone, Copy)]
pub struct ResourceNeeds {
    pub ranks: usize,
    /// Whether the caller registers memory or opens direct links. Its needs are then unknown here.
    pub is_open_ended: bool,
}

impl ResourceNeeds {
    fn locked_bytes(self) -> u64 {
        let links = (self.ranks - 1) * (1 + MAX_STRIPES);
        (links * RINGS_BYTES + SPARE_LOCKED_BYTES) as u64
    }

    /// The error for a failure to do `action`.
    pub fn explain(self, action: impl Display, cause: io::Error) -> Error {
        let problem = format!("verbs cannot {action}: {cause}");
        let errno = Errno::from_raw(cause.raw_os_error().unwrap_or(0));
        let limits = (limit(Resource::RLIMIT_MEMLOCK), limit(Resource::RLIMIT_NOFILE));
        match (errno, limits) {
            (Errno::ENOMEM | Errno::EPERM, (Some(limit), _)) => {
                // Where the limit covers this communicator, other communicators have used it up.
                let ours = self.locked_bytes();
                let needed = if limit < ours { ours } else { limit + ours }.div_ceil(1024);
                let remedy = match self.is_open_ended {
                    true => "raise it with `ulimit -l unlimited`".into(),
                    false => format!("raise it with `ulimit -l {needed}`, or to unlimited"),
                };
                Error::new(
                    ErrorKind::System,
                    format_args!("{problem}, as locked memory is limited to {} KiB", limit >> 10),
                    remedy,
                )
            }
            (Errno::EMFILE, (_, Some(limit))) => Error::new(
                ErrorKind::System,
                format_args!("{problem}, as open files are limited to {limit}"),
                format_args!(
                    "raise it with `ulimit -n {}`",
                    limit + (2 * self.ranks + SPARE_FILES) as u64
                ),
            ),
            _ => Error::new(
                ErrorKind::System,
                problem,
                ccl_side_channel::remedy_for(&cause).unwrap_or(
                    "check the device with ibv_devinfo and dmesg, or set NCCL_IB_DISABLE=1",
                ),
            ),
        }
    }
}

fn limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|soft| *soft != RLIM_INFINITY)
}
