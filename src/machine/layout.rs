//! Exchanges the ranks' GPU locations, so that all ranks build the same rings and trees.

use std::collections::BTreeSet;
use std::path::Path;

use ccl_core::{Error, Exchange, Result, Topology};

use super::pci::PciLocation;
use super::{Device, SYSFS, nics, nvlink};

/// Orders `topology` along the fastest links between GPUs, and counts the NICs that a host's ranks
/// use. All ranks call this together, each with its own GPU's `bus_id`.
pub(crate) fn lay_out(
    topology: Topology,
    bus_id: &str,
    may_use_nvlink: bool,
    exchange: &mut dyn Exchange,
) -> Result<Topology> {
    let nvlinks = |bus_id: &str| if may_use_nvlink { nvlink::ends(bus_id) } else { Vec::new() };
    lay_out_on(Path::new(SYSFS), nvlinks, topology, bus_id, exchange)
}

pub(super) fn lay_out_on(
    sysfs: &Path,
    nvlinks: impl Fn(&str) -> Vec<String>,
    topology: Topology,
    bus_id: &str,
    exchange: &mut dyn Exchange,
) -> Result<Topology> {
    let gpu = Device::gpu(sysfs, bus_id);
    let node = gpu.numa_node().map(|node| node.to_string()).unwrap_or_default();
    let nic = nics::nearest_to(sysfs, &gpu).into_iter().next().unwrap_or_default();
    let reports = gather(exchange, &[&[node, nic][..], &gpu.location.pci_path].concat())?;

    let mut hosts = vec![(BTreeSet::new(), BTreeSet::new()); topology.hosts()];
    let mut gpus = Vec::with_capacity(reports.len());
    for (rank, report) in reports.iter().enumerate() {
        let [node, nic, pci_path @ ..] = &report[..] else {
            return Err(Error::garbled(rank, "the PCI location of a GPU"));
        };
        let (host_gpus, nics) = &mut hosts[topology.host_of(rank)];
        host_gpus.insert(pci_path);
        nics.insert(nic);
        let location = PciLocation { pci_path: pci_path.to_vec(), numa_node: node.parse().ok() };
        gpus.push(Device { name: String::new(), location, nvlinks: Vec::new() });
    }
    // NVML is slow to start, and has nothing to add where each host has one GPU.
    if hosts.iter().all(|(host_gpus, _)| host_gpus.len() == 1) {
        return Ok(topology);
    }
    let ends = gather(exchange, &nvlinks(gpu.bus_id()))?;
    gpus.iter_mut().zip(ends).for_each(|(gpu, ends)| gpu.nvlinks = ends);
    let fewest_nics = hosts.iter().map(|(_, nics)| nics.len()).min().unwrap_or(1);
    Ok(topology.with_nics_per_host(fewest_nics).with_proximity(|a, b| gpus[a].path_to(&gpus[b])))
}

/// All-gathers `names`. They are sysfs file names, so a slash can separate them.
fn gather(exchange: &mut dyn Exchange, names: &[String]) -> Result<Vec<Vec<String>>> {
    let all = exchange.all_gather(names.join("/").as_bytes())?;
    let split = |it: &Vec<u8>| String::from_utf8_lossy(it).split('/').map(Into::into).collect();
    Ok(all.iter().map(split).collect())
}
