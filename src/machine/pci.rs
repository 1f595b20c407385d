//! Where a device sits in the PCI tree.

use std::fs;
use std::path::Path;

use ccl_core::Proximity;

/// A device's position in the PCI tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PciLocation {
    /// The host bridge, then the address of each bridge below it, and last the device's own.
    pub pci_path: Vec<String>,
    pub numa_node: Option<u32>,
}

impl PciLocation {
    /// `device` is a folder in sysfs, or a link to one. `None` if it is not on a PCI bus.
    pub fn of(device: &Path) -> Option<Self> {
        let device = device.canonicalize().ok()?;
        let name = |folder: &Path| Some(folder.file_name()?.to_str()?.to_owned());
        // Virtio puts folders of its own below the PCI device, and Hyper-V above the host bridge.
        let mut folders = device.ancestors().skip_while(|it| !name(it).is_some_and(is_address));
        let own = folders.next()?;
        let mut pci_path = vec![name(own)?];
        while is_address(pci_path.last()?) {
            pci_path.push(name(folders.next()?)?);
        }
        pci_path.reverse();
        Some(Self {
            pci_path,
            numa_node: read(&own.join("numa_node")).and_then(|it| it.parse().ok()),
        })
    }

    /// For a device that sysfs does not show, as in some sandboxes.
    pub fn unknown(bus_id: String) -> Self {
        Self { pci_path: vec![bus_id], numa_node: None }
    }

    pub fn is_known(&self) -> bool {
        self.pci_path.len() > 1
    }

    pub fn bus_id(&self) -> &str {
        self.pci_path.last().map_or("", String::as_str)
    }

    pub fn shared_bridges(&self, other: &Self) -> usize {
        self.pci_path
            .iter()
            .zip(&other.pci_path)
            .take_while(|(ours, theirs)| ours == theirs)
            .count()
    }

    pub fn path_to(&self, other: &Self) -> Proximity {
        match self.shared_bridges(other) {
            _ if self.pci_path == other.pci_path => Proximity::SameCard,
            // Below one root port, only a switch can join two devices.
            2.. => Proximity::PcieSwitch,
            _ if self.numa_node != other.numa_node => Proximity::OtherNode,
            1 => Proximity::HostBridge,
            0 => Proximity::NumaNode,
        }
    }
}

/// Whether `name` is like `0000:3b:00.0`.
fn is_address(name: impl AsRef<str>) -> bool {
    let fields = name.as_ref().split([':', '.']);
    fields.clone().count() == 4 && fields.into_iter().all(|it| u32::from_str_radix(it, 16).is_ok())
}

/// CUDA's and NVML's spelling of a bus id, as sysfs has it: in lower case, with a short domain.
pub(super) fn sysfs_name(bus_id: &str) -> String {
    let (domain, rest) = bus_id.split_once(':').unwrap_or_default();
    format!("{:0>4}:{rest}", domain.trim_start_matches('0')).to_lowercase()
}

pub(super) fn read(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}
