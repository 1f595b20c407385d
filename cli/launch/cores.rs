//! Which core each rank runs on.

use std::fs;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// The CPUs that we may use, one to a set. A core's first hardware thread comes before any
/// core's second.
pub fn in_order() -> nix::Result<Vec<CpuSet>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cpus: Vec<_> =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    cpus.sort_by_cached_key(|&cpu| first_thread_of_core(cpu).is_some_and(|first| first != cpu));
    let alone = |cpu| {
        let mut set = CpuSet::new();
        set.set(cpu).map(|()| set)
    };
    cpus.into_iter().map(alone).collect()
}

fn first_thread_of_core(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
}
