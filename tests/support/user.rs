//! Runs a rank as an ordinary user, for whom the kernel enforces limits that root does not meet.

use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{getuid, setgid, setuid};

/// Limits this process to `files` descriptors, and gives up root for the user `id`. Descriptors in
/// transit count for each user, so tests that run side by side pass different ones.
pub fn become_ordinary(id: u32, files: u64) {
    setrlimit(Resource::RLIMIT_NOFILE, files, files).unwrap();
    if getuid().is_root() {
        if let Some(file) = std::env::var("CCL_ROOT").unwrap().strip_prefix("file:") {
            let folder = std::path::Path::new(file).parent().unwrap();
            std::os::unix::fs::chown(folder, Some(id), Some(id)).unwrap();
        }
        setgid(id.into()).unwrap();
        setuid(id.into()).unwrap();
    }
}
