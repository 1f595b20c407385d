//! The PCI tree as NCCL's topology file gives it.
//!
//! A virtual machine's sysfs often hides which GPU and NIC share a switch, so clouds supply a file.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use roxmltree::{Document, Node};

use super::pci::{PciLocation, sysfs_name};
use crate::Settings;
use crate::sys::{read_small_file, warn_once};

/// Where NVIDIA's topology daemon writes the file in a virtual machine.
const DEFAULT_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
const MAX_FILE_BYTES: u64 = 4 << 20;
/// Far more switches than any device has above it.
const MAX_DEPTH: usize = 32;

/// The location of each device in the file, by bus id.
#[derive(Default)]
pub(super) struct TopologyFile(HashMap<String, PciLocation>);

impl TopologyFile {
    /// The file that `NCCL_TOPO_FILE` names. One that cannot be used gives a warning, and is empty.
    pub fn of_process() -> Self {
        let named = Settings::variable("NCCL_TOPO_FILE");
        let path = named.as_deref().unwrap_or(DEFAULT_FILE);
        Self::read(path.as_ref()).unwrap_or_else(|cause| {
            if named.is_some() || cause.kind() == io::ErrorKind::InvalidData {
                warn_once(&format!(
                    "the topology in {path} is ignored: {cause}; correct the file or \
                     NCCL_TOPO_FILE, or GPUs may use distant NICs"
                ));
            }
            Self::default()
        })
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let bytes = read_small_file(path, MAX_FILE_BYTES)?;
        Self::parse(&String::from_utf8_lossy(&bytes))
            .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let text = without_comments(text);
        let document = Document::parse(text.trim_start()).map_err(|error| error.to_string())?;
        let cpus = document.descendants().filter(|node| node.has_tag_name("cpu"));
        let cpus: HashMap<_, _> = cpus.map(|cpu| cpu.id()).zip(0..).collect();
        let mut locations = HashMap::new();
        for device in document.descendants().filter(|node| node.has_tag_name("pci")) {
            let cpu = device.ancestors().take(MAX_DEPTH).find(|node| node.has_tag_name("cpu"));
            let (Some(own), Some(cpu)) = (bus_id(device), cpu) else { continue };
            let numa_node = cpu.attribute("numaid").and_then(|id| id.trim().parse().ok());
            let nesting = device.ancestors().take_while(|node| *node != cpu);
            let mut pci_path: Vec<_> = nesting.filter_map(bus_id).collect();
            // What is directly below a CPU is a device or a switch: root ports are left out.
            pci_path.push(format!("cpu{}", cpus[&cpu.id()]));
            pci_path.reverse();
            locations.insert(own, PciLocation { pci_path, numa_node });
        }
        match locations.is_empty() {
            true => Err("it has no <pci busid> within a <cpu>".into()),
            false => Ok(Self(locations)),
        }
    }

    pub fn find(&self, bus_id: &str) -> Option<PciLocation> {
        // NCCL lists the functions of one NIC under the first.
        let first_function = || {
            let mut location = self.0.get(&format!("{}.0", bus_id.split_once('.')?.0))?.clone();
            *location.pci_path.last_mut()? = bus_id.into();
            Some(location)
        };
        self.0.get(bus_id).cloned().or_else(first_function)
    }
}

/// NCCL allows `--` within a comment, and XML does not. Lines keep their numbers, for errors.
fn without_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, rest)) = text.split_once("<!--")
        && let Some((comment, after)) = rest.split_once("-->")
    {
        kept.push_str(before);
        kept.extend(comment.matches('\n'));
        text = after;
    }
    kept + text
}

fn bus_id(node: Node) -> Option<String> {
    Some(sysfs_name(node.attribute("busid")?.trim())).filter(|it| !it.contains('/'))
}
