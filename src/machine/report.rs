//! What one rank finds out about its own GPU, and how that travels to the others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Mutex;

use super::nvlink::{self, NvLinks};
use super::pci::{PciLocation, read};
use super::{Device, NVIDIA, SYSFS, Tree, entries, nics};
use crate::sys::lock;

const NVSWITCH_CLASS: &str = "0x0680";

/// How far apart two GPUs are, as `NCCL_P2P_LEVEL` counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PeerLevel {
    Never,
    NvLink,
    OneSwitch,
    Switches,
    NumaNode,
    Any,
}

impl PeerLevel {
    const ALL: [Self; 6] =
        [Self::Never, Self::NvLink, Self::OneSwitch, Self::Switches, Self::NumaNode, Self::Any];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GpuReport {
    /// Without a name.
    pub(super) gpu: Device,
    /// The nearest.
    pub(super) nic: String,
    pub(super) clique: Option<[u8; 20]>,
    /// `NCCL_P2P_LEVEL`.
    pub(super) level: Option<PeerLevel>,
    pub(super) has_amd_cpu: bool,
    /// Why NVML could not list the links. The fields after this are used only then.
    pub(super) problem: Option<String>,
    /// Whether that has also left the clique unknown.
    pub(super) lacks_clique: bool,
    pub(super) has_nvswitch: bool,
    /// The ranks whose GPUs CUDA shows to this one, and whether NVLink leads to each.
    pub(super) visible: Vec<(usize, bool)>,
}

impl GpuReport {
    /// The GPU at `bus_id`, without its NVLinks.
    pub fn new(bus_id: &str, level: Option<PeerLevel>) -> Self {
        Self { has_amd_cpu: has_amd_cpu(), ..Self::read(&Tree::of_this_machine(), bus_id, level) }
    }

    pub(super) fn read(tree: &Tree, bus_id: &str, level: Option<PeerLevel>) -> Self {
        let gpu = Device { name: String::new(), ..Device::gpu(tree, bus_id) };
        Self {
            nic: nics::nearest_to(tree, &gpu).into_iter().next().unwrap_or_default(),
            gpu,
            clique: None,
            level,
            has_amd_cpu: false,
            problem: None,
            lacks_clique: false,
            has_nvswitch: false,
            visible: Vec::new(),
        }
    }

    /// Adds the NVLinks. Where NVML fails, sysfs and `visible` say what they can.
    pub fn probe(&mut self, needs_clique: bool, visible: &dyn Fn() -> Vec<(usize, bool)>) {
        // NVML is slow to start, and a process makes many communicators.
        static KNOWN: Mutex<BTreeMap<String, Result<NvLinks, String>>> =
            Mutex::new(BTreeMap::new());
        let bus_id = self.gpu.bus_id();
        let query = || nvlink::query(Path::new(nvlink::NVML), bus_id);
        let links = lock(&KNOWN).entry(bus_id.into()).or_insert_with(query).clone();
        match links {
            Ok(NvLinks { ends, clique }) => {
                (self.gpu.nvlinks, self.clique) = (ends, clique.filter(|_| needs_clique));
            }
            Err(problem) => {
                (self.problem, self.lacks_clique) = (Some(problem), needs_clique);
                (self.has_nvswitch, self.visible) = (has_nvswitch(Path::new(SYSFS)), visible());
            }
        }
    }

    /// A line for each field. The items of lists are sysfs names or numbers, so slashes part them.
    pub(super) fn encode(&self) -> String {
        let numbers =
            |all: &[usize]| all.iter().map(usize::to_string).collect::<Vec<_>>().join("/");
        let flags = [self.has_amd_cpu, self.lacks_clique, self.has_nvswitch].map(usize::from);
        let visible =
            self.visible.iter().map(|(rank, has_nvlink)| 2 * rank + usize::from(*has_nvlink));
        let lines = [
            numbers(&flags),
            numbers(self.gpu.numa_node().map(|node| node as usize).as_slice()),
            numbers(self.level.map(|level| level as usize).as_slice()),
            numbers(&self.clique.into_iter().flatten().map(usize::from).collect::<Vec<_>>()),
            numbers(&visible.collect::<Vec<_>>()),
            self.gpu.location.pci_path.join("/"),
            self.gpu.nvlinks.join("/"),
            self.nic.clone(),
            self.problem.clone().unwrap_or_default(),
        ];
        lines.join("\n")
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        fn list<T: std::str::FromStr>(line: &str) -> Option<Vec<T>> {
            line.split_terminator('/').map(|item| item.parse().ok()).collect()
        }
        let lines: Vec<_> = str::from_utf8(bytes).ok()?.splitn(9, '\n').collect();
        let [flags, node, level, clique, visible, pci_path, nvlinks, nic, problem] = lines[..]
        else {
            return None;
        };
        let flags: [u8; 3] = list(flags)?.try_into().ok()?;
        let [has_amd_cpu, lacks_clique, has_nvswitch] = flags.map(|flag| flag != 0);
        let location = PciLocation { pci_path: list(pci_path)?, numa_node: node.parse().ok() };
        Some(Self {
            gpu: Device { name: String::new(), location, nvlinks: list(nvlinks)? },
            nic: nic.into(),
            clique: list(clique)?.try_into().ok(),
            level: level.parse().ok().and_then(|index: usize| PeerLevel::ALL.get(index).copied()),
            has_amd_cpu,
            problem: (!problem.is_empty()).then(|| problem.into()),
            lacks_clique,
            has_nvswitch,
            visible: list::<usize>(visible)?.iter().map(|it| (it / 2, it % 2 != 0)).collect(),
        })
    }
}

fn has_nvswitch(sysfs: &Path) -> bool {
    entries(&sysfs.join("bus/pci/devices")).iter().any(|(_, folder)| {
        read(&folder.join("vendor")).is_some_and(|vendor| vendor == NVIDIA)
            && read(&folder.join("class")).is_some_and(|class| class.starts_with(NVSWITCH_CLASS))
    })
}

/// The first core is enough, and the whole file is slow to make.
fn has_amd_cpu() -> bool {
    let start = File::open("/proc/cpuinfo").and_then(|file| io::read_to_string(file.take(128)));
    start.is_ok_and(|text| text.contains("AuthenticAMD"))
}
