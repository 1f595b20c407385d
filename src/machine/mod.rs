//! The GPUs and NICs of this machine, and the paths between them.

pub(crate) mod cores;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod layout;
mod nics;
mod nvlink;
mod pci;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod report;
#[cfg(test)]
mod tests;
mod topology_file;
mod tree;

use std::path::{Path, PathBuf};
use std::{fmt, fs};

pub use ccl_core::Proximity;
#[cfg(feature = "gpu")]
pub(crate) use cores::cores_near;
#[cfg(feature = "gpu")]
pub(crate) use layout::Layout;
pub(crate) use nics::NearNics;
#[cfg(feature = "gpu")]
pub(crate) use nvlink::nvml_index;
use pci::{PciLocation, read};
#[cfg(feature = "gpu")]
pub(crate) use report::{GpuReport, PeerLevel};
use tree::Tree;

const SYSFS: &str = "/sys";
const NVIDIA: &str = "0x10de";
/// The class of graphics and 3D controllers.
const DISPLAY_CLASS: &str = "0x03";

/// A GPU or a NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    name: String,
    location: PciLocation,
    /// The bus id at the remote end of each NVLink.
    nvlinks: Vec<String>,
}

impl Device {
    /// `GPU0` and so on in the order of bus ids, or the name of a verbs device or an interface.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The PCI address, such as `0000:3b:00.0`.
    pub fn bus_id(&self) -> &str {
        self.location.bus_id()
    }

    /// The NUMA node, if the machine says.
    pub fn numa_node(&self) -> Option<u32> {
        self.location.numa_node
    }

    /// The fastest path to another device of the same machine.
    pub fn path_to(&self, other: &Self) -> Proximity {
        let links_to = |from: &Self, end| from.nvlinks.iter().filter(|it| *it == end).count();
        let switched = links_to(self, nvlink::SWITCH).min(links_to(other, nvlink::SWITCH));
        match switched + links_to(self, other.bus_id()) {
            links if links == 0 || self.location == other.location => {
                self.location.path_to(&other.location)
            }
            links => Proximity::NvLink(links.try_into().unwrap_or(u8::MAX)),
        }
    }

    /// The GPU at `bus_id`, without its NVLinks.
    fn gpu(tree: &Tree, bus_id: &str) -> Self {
        let name = pci::sysfs_name(bus_id);
        Self { location: tree.locate_by_id(&name), name, nvlinks: vec![] }
    }
}

/// A machine's topology, from sysfs, `NCCL_TOPO_FILE` and the NVIDIA driver. It prints as a table
/// of paths, like `nvidia-smi topo -m`.
#[doc(alias("topology", "ncclTopoSystem"))]
#[derive(Clone, Debug)]
pub struct Machine {
    gpus: Vec<Device>,
    nics: Vec<Device>,
}

impl Machine {
    /// Reads this machine's topology. Whatever cannot be read is left out.
    pub fn discover() -> Self {
        Self::read(&Tree::of_this_machine(), nvlink::ends)
    }

    fn read(tree: &Tree, nvlinks: impl Fn(&str) -> Vec<String>) -> Self {
        let is_gpu = |(_, folder): &(String, PathBuf)| {
            read(&folder.join("vendor")).is_some_and(|vendor| vendor == NVIDIA)
                && read(&folder.join("class")).is_some_and(|it| it.starts_with(DISPLAY_CLASS))
        };
        let gpu = |(index, (bus_id, _)): (usize, (String, _))| Device {
            name: format!("GPU{index}"),
            nvlinks: nvlinks(&bus_id),
            ..Device::gpu(tree, &bus_id)
        };
        let devices = entries(&tree.sysfs.join("bus/pci/devices")).into_iter();
        let gpus = devices.filter(is_gpu).enumerate().map(gpu).collect();
        let nics = nics::by_kind(tree).into_iter().flatten().map(|nic| nic.device).collect();
        Self { gpus, nics }
    }

    /// NVIDIA's GPUs, whether or not this process may use them.
    pub fn gpus(&self) -> &[Device] {
        &self.gpus
    }

    /// The verbs devices and then the network interfaces that are on a PCI bus.
    pub fn nics(&self) -> &[Device] {
        &self.nics
    }
}

/// A row for each device and a column for each GPU, with a legend.
impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = || self.gpus.iter().chain(&self.nics);
        let width = devices().map(|device| device.name.len()).max().unwrap_or(0);
        write!(f, "{:width$}  {:12}  NUMA", "", "bus id")?;
        self.gpus.iter().try_for_each(|gpu| write!(f, " {:>6}", gpu.name))?;
        for device in devices() {
            let node = device.numa_node().map_or("-".into(), |node| node.to_string());
            write!(f, "\n{:width$}  {:12}  {node:>4}", device.name, device.bus_id())?;
            self.gpus
                .iter()
                .try_for_each(|gpu| write!(f, " {:>6}", abbreviation(device.path_to(gpu))))?;
        }
        if !self.gpus.is_empty() {
            f.write_str(
                "\nNV#: that many NVLinks; switch: PCIe switches; bridge: one host bridge;",
            )?;
            f.write_str("\nnode: within a NUMA node; far: between NUMA nodes")?;
        }
        Ok(())
    }
}

fn abbreviation(path: Proximity) -> String {
    match path {
        Proximity::SameCard => "-".into(),
        Proximity::NvLink(links) => format!("NV{links}"),
        Proximity::PcieSwitch => "switch".into(),
        Proximity::HostBridge => "bridge".into(),
        Proximity::NumaNode => "node".into(),
        _ => "far".into(),
    }
}

/// The names and paths of what is in `folder`, sorted.
fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        entries.filter_map(|it| Some((it.file_name().into_string().ok()?, it.path()))).collect();
    entries.sort();
    entries
}
