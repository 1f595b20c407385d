//! The processor cores: which are near a GPU, and whether ranks oversubscribe them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ccl_core::{Exchange, Result};

use crate::sys::allowed_cores;

const BOOT_ID_BYTES: usize = 36;

/// The cores that this thread may use on the NUMA node of the GPU at `bus_id`. Empty if that node
/// is unknown, or has all of them.
#[cfg(feature = "gpu")]
pub(crate) fn cores_near(bus_id: &str) -> Vec<usize> {
    near(&super::Tree::of_this_machine(), bus_id, &allowed_cores())
}

#[cfg(any(feature = "gpu", test))]
pub(super) fn near(tree: &super::Tree, bus_id: &str, allowed: &[usize]) -> Vec<usize> {
    let Some(node) = super::Device::gpu(tree, bus_id).numa_node() else { return Vec::new() };
    let near: Vec<_> =
        allowed.iter().copied().filter(|&it| is_on_node(tree.sysfs, it, node)).collect();
    if near.len() == allowed.len() { Vec::new() } else { near }
}

pub(super) fn is_on_node(sysfs: &Path, core: usize, node: u32) -> bool {
    sysfs.join(format!("devices/system/cpu/cpu{core}/node{node}")).exists()
}

/// The most ranks per core on any machine of the job, rounded up. All ranks call this together.
pub(crate) fn ranks_per_core(exchange: &mut dyn Exchange) -> Result<usize> {
    Ok(most_per_core(&gather_affinities(exchange)?))
}

/// The fewest cores per rank on any machine of the job, rounded down. All ranks call this together.
#[cfg(feature = "gpu")]
pub(crate) fn cores_per_rank(exchange: &mut dyn Exchange) -> Result<usize> {
    let affinities = gather_affinities(exchange)?;
    Ok(machines(&affinities).map(|(ranks, cores)| cores / ranks).min().unwrap_or(1))
}

/// Every rank's boot id and affinity mask. Launchers often bind each rank to a core, so a machine's
/// cores are those that any of its ranks may use. Containers on one machine share its cores, even
/// if they count as different hosts.
fn gather_affinities(exchange: &mut dyn Exchange) -> Result<Vec<Vec<u8>>> {
    let mut mine = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    mine.resize(BOOT_ID_BYTES, 0);
    for core in allowed_cores() {
        mine.resize(BOOT_ID_BYTES + core / 8 + 1, 0);
        mine[BOOT_ID_BYTES + core / 8] |= 1 << (core % 8);
    }
    exchange.all_gather(&mine)
}

fn most_per_core(affinities: &[Vec<u8>]) -> usize {
    machines(affinities).map(|(ranks, cores)| ranks.div_ceil(cores)).max().unwrap_or(1)
}

/// The ranks and cores of each machine whose cores are known.
fn machines(affinities: &[Vec<u8>]) -> impl Iterator<Item = (usize, usize)> {
    let mut machines = BTreeMap::<&[u8], (usize, BTreeSet<usize>)>::new();
    for (machine, mask) in affinities.iter().filter_map(|it| it.split_at_checked(BOOT_ID_BYTES)) {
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

    fn affinity(machine: u8, mask: u8) -> Vec<u8> {
        [vec![machine; BOOT_ID_BYTES], vec![mask]].concat()
    }

    #[test]
    fn ranks_bound_to_cores_of_their_own_are_not_oversubscribed() {
        assert_eq!(most_per_core(&[affinity(1, 0b01), affinity(1, 0b10), affinity(2, 0b01)]), 1);
    }

    #[test]
    fn the_most_oversubscribed_machine_counts() {
        let affinities =
            [affinity(1, 0b11), affinity(1, 0b01), affinity(1, 0b10), affinity(2, 0xff)];
        assert_eq!(most_per_core(&affinities), 2);
    }
}
