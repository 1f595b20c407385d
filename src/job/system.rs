//! Errors from the operating system, and what it says of this host and process.

use std::fmt::Display;
use std::{fs, io};

use ccl_core::{Error, ErrorKind, Result};
use nix::libc::EMFILE;
use nix::sys::resource::{Resource, getrlimit};

use super::key::Key;
use super::service::THREAD_NAME;
use crate::Settings;

/// Descriptors that cover a communicator of any size, until it talks to many peers directly.
const FILES_PER_COMMUNICATOR: u64 = 128;

/// `action` completes "cannot ...".
pub(crate) fn system_error(action: impl Display, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((limit, _)) if cause.raw_os_error() == Some(EMFILE) => Error::new(
            ErrorKind::System,
            format_args!("cannot {action}: the limit of {limit} open files is used up"),
            format_args!("raise it with `ulimit -n {}` or more", limit + FILES_PER_COMMUNICATOR),
        ),
        _ => Error::new(
            ErrorKind::System,
            format_args!("cannot {action}: {cause}"),
            "check this process's permissions and limits",
        ),
    }
}

/// Equal for processes that share a kernel and a network namespace, and so can pass descriptors
/// over abstract Unix sockets. Host names prove neither.
pub(super) fn host_identity(settings: &Settings) -> Result<[u8; 16]> {
    const BOOT: &str = "/proc/sys/kernel/random/boot_id";
    const NETWORK: &str = "/proc/self/ns/net";
    let unreadable = |path| move |cause| system_error(format_args!("read {path}"), cause);
    let boot = fs::read(BOOT).map_err(unreadable(BOOT))?;
    let network = fs::read_link(NETWORK).map_err(unreadable(NETWORK))?;
    let named = settings.host_id.as_deref().unwrap_or_default();
    let parts = [&boot, network.as_os_str().as_encoded_bytes(), named.as_bytes()];
    Ok(Key::PUBLIC.derive("host", &parts).0)
}

/// Whether the process has just one thread beside the control thread.
pub(super) fn has_one_thread() -> bool {
    let is_ours = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name.trim() == THREAD_NAME)
    };
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads.filter(|thread| !is_ours(thread)).take(2).count() == 1
}

/// Tells people where this process runs.
pub(super) fn label() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    format!("{}, pid {}", host.display(), std::process::id())
}
