//! Finds out whether ranks have to share processor cores.

use std::collections::{BTreeMap, BTreeSet};

use ccl_core::{Exchange, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

const MACHINE_BYTES: usize = 36;

/// The most ranks per core on any machine of the job, rounded up. All ranks call this together.
pub(crate) fn ranks_per_core(exchange: &mut dyn Exchange) -> Result<usize> {
    Ok(most_per_core(&reports(exchange)?))
}

/// The fewest cores per rank on any machine of the job, rounded down. All ranks call this together.
#[cfg(feature = "cuda")]
pub(crate) fn cores_per_rank(exchange: &mut dyn Exchange) -> Result<usize> {
    Ok(machines(&reports(exchange)?).map(|(ranks, cores)| cores / ranks).min().unwrap_or(1))
}

/// Launchers often bind each rank to a core, so a machine's cores are those that any of its ranks
/// may use. Containers on one machine share its cores, whatever host they count as.
fn reports(exchange: &mut dyn Exchange) -> Result<Vec<Vec<u8>>> {
    let mut mine = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    mine.resize(MACHINE_BYTES, 0);
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    for core in (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)) {
        mine.resize(MACHINE_BYTES + core / 8 + 1, 0);
        mine[MACHINE_BYTES + core / 8] |= 1 << (core % 8);
    }
    exchange.all_gather(&mine)
}

fn most_per_core(reports: &[Vec<u8>]) -> usize {
    machines(reports).map(|(ranks, cores)| ranks.div_ceil(cores)).max().unwrap_or(1)
}

/// The ranks and cores of each machine whose cores are known.
fn machines(reports: &[Vec<u8>]) -> impl Iterator<Item = (usize, usize)> {
    let mut machines = BTreeMap::<&[u8], (usize, BTreeSet<usize>)>::new();
    for (machine, mask) in reports.iter().filter_map(|it| it.split_at_checked(MACHINE_BYTES)) {
        let (ranks, cores) = machines.entry(machine).or_default();
        *ranks += 1;
        cores.extend((0..8 * mask.len()).filter(|core| mask[core / 8] >> (core % 8) & 1 != 0));
    }
    machines
        .into_values()
        .map(|(ranks, cores)| (ranks, cores.len()))
        .filter(|(_, cores)| *cores > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(machine: u8, mask: u8) -> Vec<u8> {
        [vec![machine; MACHINE_BYTES], vec![mask]].concat()
    }

    #[test]
    fn ranks_bound_to_cores_of_their_own_are_not_crowded() {
        assert_eq!(most_per_core(&[report(1, 0b01), report(1, 0b10), report(2, 0b01)]), 1);
    }

    #[test]
    fn the_most_crowded_machine_counts() {
        let crowded = [report(1, 0b11), report(1, 0b01), report(1, 0b10), report(2, 0xff)];
        assert_eq!(most_per_core(&crowded), 2);
    }
}
