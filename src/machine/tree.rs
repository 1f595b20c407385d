//! Locates devices by sysfs, and by NCCL's topology file where that lists them.

use std::path::Path;

use super::SYSFS;
use super::pci::PciLocation;
use super::topology_file::TopologyFile;

pub(super) struct Tree<'a> {
    pub sysfs: &'a Path,
    pub file: TopologyFile,
}

impl Tree<'_> {
    pub fn of_this_machine() -> Self {
        Self { sysfs: Path::new(SYSFS), file: TopologyFile::of_process() }
    }

    /// `device` is a folder in sysfs, or a link to one. `None` if it is not on a PCI bus.
    pub fn locate(&self, device: &Path) -> Option<PciLocation> {
        let found = PciLocation::of(device)?;
        Some(self.file.find(found.bus_id()).unwrap_or(found))
    }

    /// `bus_id` is spelt as in sysfs, which need not show the device.
    pub fn locate_by_id(&self, bus_id: &str) -> PciLocation {
        let found = self.locate(&self.sysfs.join("bus/pci/devices").join(bus_id));
        found.or_else(|| self.file.find(bus_id)).unwrap_or(PciLocation::unknown(bus_id.into()))
    }
}
