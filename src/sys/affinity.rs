//! CPU affinity.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// The cores that this thread may run on, in ascending order. Empty if the kernel does not say.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
}
