//! Finds the NICs that are nearest to a rank in the PCI tree.

use std::cmp::Reverse;
use std::path::Path;

use super::cores::is_on_node;
use super::pci::{PciLocation, read};
use super::{Device, Proximity, SYSFS, entries};
use crate::sys::allowed_cores;

pub(super) struct Nic {
    pub device: Device,
    /// In Gb/s for a verbs device, and Mb/s for an interface. `None` if the link is down.
    speed: Option<u32>,
}

/// The verbs devices and the interfaces that are nearest to the GPU at `bus_id`, or without one,
/// to the cores that this thread is bound to. A kind whose NICs are all equally near has none.
pub(crate) fn nearest_nics(bus_id: Option<&str>) -> Vec<String> {
    let sysfs = Path::new(SYSFS);
    match bus_id {
        Some(bus_id) => nearest_to(sysfs, &Device::gpu(sysfs, bus_id)),
        None => nearest_to_cores(sysfs, &allowed_cores()),
    }
}

/// The verbs devices and the interfaces that are no farther than `level` from the GPU at `bus_id`.
pub(crate) fn nics_within(bus_id: &str, level: Proximity) -> Vec<String> {
    within(Path::new(SYSFS), bus_id, level)
}

pub(super) fn within(sysfs: &Path, bus_id: &str, level: Proximity) -> Vec<String> {
    let gpu = Device::gpu(sysfs, bus_id);
    let nics = by_kind(sysfs).into_iter().flatten().map(|nic| nic.device);
    nics.filter(|nic| gpu.path_to(nic) <= level).map(|nic| nic.name).collect()
}

pub(super) fn nearest_to(sysfs: &Path, gpu: &Device) -> Vec<String> {
    nearest(sysfs, |nic| (gpu.location.path_to(nic), Reverse(gpu.location.shared_bridges(nic))))
}

pub(super) fn nearest_to_cores(sysfs: &Path, cores: &[usize]) -> Vec<String> {
    let has_all_cores = |node| cores.iter().all(|&core| is_on_node(sysfs, core, node));
    nearest(sysfs, |nic| !nic.numa_node.is_some_and(has_all_cores))
}

fn nearest<D: Ord>(sysfs: &Path, distance: impl Fn(&PciLocation) -> D) -> Vec<String> {
    let of_kind = |mut nics: Vec<Nic>| {
        // A slow management NIC must not win by being close.
        let fastest = nics.iter().map(|nic| nic.speed).max().flatten();
        nics.retain(|nic| nic.speed.is_some() && nic.speed == fastest);
        let (usable, least) =
            (nics.len(), nics.iter().map(|it| distance(&it.device.location)).min());
        nics.retain(|nic| Some(distance(&nic.device.location)) == least);
        if nics.len() == usable { Vec::new() } else { nics }
    };
    by_kind(sysfs).into_iter().flat_map(of_kind).map(|nic| nic.device.name).collect()
}

/// The verbs devices, and the interfaces.
pub(super) fn by_kind(sysfs: &Path) -> [Vec<Nic>; 2] {
    let list = |class: &str, speed: fn(&Path) -> Option<u32>| {
        let nic = |(name, folder): (String, std::path::PathBuf)| {
            let location = PciLocation::of(&folder.join("device"))?;
            Some(Nic {
                device: Device { name, location, nvlinks: Vec::new() },
                speed: speed(&folder),
            })
        };
        entries(&sysfs.join("class").join(class)).into_iter().filter_map(nic).collect()
    };
    [list("infiniband", verbs_speed), list("net", interface_speed)]
}

fn verbs_speed(device: &Path) -> Option<u32> {
    let ports = entries(&device.join("ports")).into_iter().map(|(_, port)| port);
    let active = ports.filter(|it| read(&it.join("state")).is_some_and(|it| it == "4: ACTIVE"));
    active.map(|port| leading_number(&port.join("rate"))).max()
}

fn interface_speed(interface: &Path) -> Option<u32> {
    (read(&interface.join("operstate"))? == "up").then(|| leading_number(&interface.join("speed")))
}

/// Virtual NICs report no speed, which counts as 0.
fn leading_number(file: &Path) -> u32 {
    read(file).and_then(|text| text.split([' ', '.']).next()?.parse().ok()).unwrap_or(0)
}
