//! What the operating system says of this host and process.

use std::fs;

use ccl_core::Result;
use ccl_socket::system_error;
use ccl_socket::tcp::Key;

use super::control_thread::THREAD_NAME;
use crate::Settings;
use crate::sys::{LOBBY_THREAD, ONE_SIDED_THREAD};

/// Equal for processes that share a kernel and a network namespace, and so can pass descriptors
/// over abstract Unix sockets. Host names prove neither.
pub fn host_identity(settings: &Settings) -> Result<[u8; 16]> {
    const BOOT: &str = "/proc/sys/kernel/random/boot_id";
    const NETWORK: &str = "/proc/self/ns/net";
    let unreadable = |path| move |cause| system_error(format_args!("read {path}"), cause);
    let boot = fs::read(BOOT).map_err(unreadable(BOOT))?;
    let network = fs::read_link(NETWORK).map_err(unreadable(NETWORK))?;
    let named = settings.host_id.as_deref().unwrap_or_default();
    let parts = [&boot, network.as_os_str().as_encoded_bytes(), named.as_bytes()];
    Ok(Key::PUBLIC.derive("host", &parts).0)
}

/// Whether the process has just one thread beside those of ccl's that make no calls.
pub fn has_one_thread() -> bool {
    let is_ours = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm"))
            .is_ok_and(|name| [THREAD_NAME, LOBBY_THREAD, ONE_SIDED_THREAD].contains(&name.trim()))
    };
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads.filter(|thread| !is_ours(thread)).take(2).count() == 1
}

/// The host name and process id, for messages.
pub fn label() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    format!("{}, pid {}", host.display(), std::process::id())
}
