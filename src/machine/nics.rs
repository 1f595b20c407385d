//! Finds the NICs that are nearest to a rank in the PCI tree.

use std::cmp::Reverse;
use std::path::Path;

use super::cores::is_on_node;
use super::pci::{PciLocation, read};
use super::{Device, Proximity, Tree, entries};
use crate::sys::allowed_cores;

pub(super) struct Nic {
    pub device: Device,
    /// In Gb/s for a verbs device, and Mb/s for an interface. `None` if the link is down.
    speed: Option<u32>,
}

/// The names of the NICs that suit a rank: verbs devices and interfaces.
#[derive(Clone, Debug, Default)]
pub(crate) struct NearNics {
    /// A kind whose NICs are all equally near has none here.
    pub nearest: Vec<String>,
    /// Those that are close enough to the rank's GPU to use its memory.
    pub within_level: Vec<String>,
}

impl NearNics {
    /// For the GPU at `bus_id`, or without one, for the cores that this thread is bound to.
    pub fn find(bus_id: Option<&str>, level: Proximity) -> Self {
        let tree = &Tree::of_this_machine();
        match bus_id {
            Some(bus_id) => Self::of_gpu(tree, bus_id, level),
            None => Self { nearest: nearest_to_cores(tree, &allowed_cores()), ..Self::default() },
        }
    }

    pub(super) fn of_gpu(tree: &Tree, bus_id: &str, level: Proximity) -> Self {
        let gpu = Device::gpu(tree, bus_id);
        let nics = by_kind(tree).into_iter().flatten().map(|nic| nic.device);
        let within = nics.filter(|nic| gpu.location.is_known() && gpu.path_to(nic) <= level);
        Self { nearest: nearest_to(tree, &gpu), within_level: within.map(|it| it.name).collect() }
    }

    /// Takes in a plugin's `devices`, each with its name and its folder in sysfs. If any can be
    /// found there, the nearest of those replace the nearest so far.
    #[cfg(feature = "nccl-net")]
    pub fn add_by_path<'a>(
        &mut self,
        bus_id: &str,
        level: Proximity,
        devices: impl Iterator<Item = (&'a str, Option<&'a Path>)>,
    ) {
        let tree = &Tree::of_this_machine();
        self.add_near(tree, &Device::gpu(tree, bus_id), level, devices);
    }

    #[cfg(any(test, feature = "nccl-net"))]
    pub(super) fn add_near<'a>(
        &mut self,
        tree: &Tree,
        gpu: &Device,
        level: Proximity,
        devices: impl Iterator<Item = (&'a str, Option<&'a Path>)>,
    ) {
        let locate = |(name, folder): (&str, Option<&Path>)| {
            Some((distance(gpu, &tree.locate(folder?)?), name.to_owned()))
        };
        let located: Vec<_> = devices.filter_map(locate).collect();
        let least = located.iter().map(|(distance, _)| *distance).min();
        let Some(least) = least.filter(|_| gpu.location.is_known()) else { return };
        self.nearest.clear();
        for (distance, name) in located {
            self.within_level.retain(|other| *other != name);
            self.within_level.extend((distance.0 <= level).then(|| name.clone()));
            self.nearest.extend((distance == least).then_some(name));
        }
    }
}

/// Of two NICs behind PCIe switches, the one that shares more of them with the GPU is nearer.
fn distance(gpu: &Device, nic: &PciLocation) -> (Proximity, Reverse<usize>) {
    (gpu.location.path_to(nic), Reverse(gpu.location.shared_bridges(nic)))
}

pub(super) fn nearest_to(tree: &Tree, gpu: &Device) -> Vec<String> {
    nearest(tree, |nic| distance(gpu, nic))
}

pub(super) fn nearest_to_cores(tree: &Tree, cores: &[usize]) -> Vec<String> {
    let has_all_cores = |node| cores.iter().all(|&core| is_on_node(tree.sysfs, core, node));
    nearest(tree, |nic| !nic.numa_node.is_some_and(has_all_cores))
}

fn nearest<D: Ord>(tree: &Tree, distance: impl Fn(&PciLocation) -> D) -> Vec<String> {
    let of_kind = |mut nics: Vec<Nic>| {
        // A slow management NIC must not win by being close.
        let fastest = |nics: &[Nic]| nics.iter().filter_map(|nic| nic.speed).max();
        let least_speed = fastest(&nics).unwrap_or(0).div_ceil(2);
        nics.retain(|nic| nic.speed >= Some(least_speed));
        let (usable, least) =
            (nics.len(), nics.iter().map(|it| distance(&it.device.location)).min());
        nics.retain(|nic| Some(distance(&nic.device.location)) == least);
        if nics.len() == usable {
            return Vec::new();
        }
        let speed = fastest(&nics);
        nics.retain(|nic| nic.speed == speed);
        nics
    };
    by_kind(tree).into_iter().flat_map(of_kind).map(|nic| nic.device.name).collect()
}

/// The verbs devices, and the interfaces.
pub(super) fn by_kind(tree: &Tree) -> [Vec<Nic>; 2] {
    let list = |class: &str, speed: fn(&Path) -> Option<u32>| {
        let nic = |(name, folder): (String, std::path::PathBuf)| {
            let location = tree.locate(&folder.join("device"))?;
            Some(Nic {
                device: Device { name, location, nvlinks: Vec::new() },
                speed: speed(&folder),
            })
        };
        entries(&tree.sysfs.join("class").join(class)).into_iter().filter_map(nic).collect()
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
