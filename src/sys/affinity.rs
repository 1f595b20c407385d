//! CPU affinity.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The cores that this thread may run on, in ascending order. Empty if the kernel does not say.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
}

/// Binds this thread to `cores`. It stays as it was if the list is empty or the kernel refuses.
#[cfg_attr(not(feature = "gpu"), expect(dead_code))]
pub(crate) fn bind_to_cores(cores: &[usize]) {
    let mut set = CpuSet::new();
    let bound = (cores.iter().try_for_each(|&core| set.set(core)))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    if let (Err(cause), false) = (bound, cores.is_empty()) {
        log::debug!("cannot bind a thread to the cores {cores:?}: {cause}");
    }
}
