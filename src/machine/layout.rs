//! The links between all ranks' GPUs, from which all choose the same paths, rings and trees.

use std::collections::{BTreeMap, BTreeSet};

use ccl_core::transport::LinkClass;
use ccl_core::{Error, Exchange, Proximity, Result, Topology};

use super::nvlink::SWITCH;
use super::report::{GpuReport, PeerLevel};

const NVML_REMEDY: &str = "check that nvidia-smi works there; a container needs `utility` in \
    NVIDIA_DRIVER_CAPABILITIES";

pub(crate) struct Layout {
    reports: Vec<GpuReport>,
    hosts: Vec<usize>,
    /// By host, a rank on each of its GPUs.
    gpus: BTreeMap<usize, Vec<usize>>,
}

impl Layout {
    /// `hosts` names each rank's. All ranks call this together.
    pub fn gather(own: &GpuReport, hosts: &[usize], exchange: &mut dyn Exchange) -> Result<Self> {
        let decode = |(rank, bytes): (usize, &Vec<u8>)| {
            GpuReport::decode(bytes).ok_or_else(|| Error::garbled(rank, "the links of a GPU"))
        };
        let all = exchange.all_gather(own.encode().as_bytes())?;
        Ok(Self::new(all.iter().enumerate().map(decode).collect::<Result<_>>()?, hosts))
    }

    pub(super) fn new(reports: Vec<GpuReport>, hosts: &[usize]) -> Self {
        let mut gpus = BTreeMap::<_, Vec<usize>>::new();
        for (rank, host) in hosts.iter().enumerate() {
            let known = gpus.entry(*host).or_default();
            if known.iter().all(|it| reports[*it].gpu.location != reports[rank].gpu.location) {
                known.push(rank);
            }
        }
        Self { reports, hosts: hosts.into(), gpus }
    }

    pub fn clique(&self, rank: usize) -> Option<[u8; 20]> {
        self.reports[rank].clique
    }

    /// For two ranks of a host, the link over which they should use peer access, if they should.
    pub fn peer_link(&self, a: usize, b: usize) -> Option<LinkClass> {
        let nvlinks = self.nvlinks(a, b);
        if nvlinks.is_some_and(|links| links > 0) {
            return Some(LinkClass::NvLink);
        }
        let distance = self.pcie_distance(a, b);
        let allows = |rank: usize| match self.reports[rank].level {
            Some(level) => distance.unwrap_or(PeerLevel::OneSwitch) <= level,
            // Peer access is tried where a failed probe may hide a fast link.
            None => nvlinks.and(distance).is_none_or(|it| it <= self.usual_level(rank)),
        };
        (allows(a) && allows(b)).then_some(LinkClass::Pcie)
    }

    /// Through a CPU, peer access is often slower than host memory. AMD's carry it well for a pair.
    fn usual_level(&self, rank: usize) -> PeerLevel {
        let is_pair = self.gpus[&self.hosts[rank]].len() <= 2;
        if is_pair && self.reports[rank].has_amd_cpu { PeerLevel::Any } else { PeerLevel::Switches }
    }

    /// How many NVLinks join two ranks of a host, if that is known.
    fn nvlinks(&self, a: usize, b: usize) -> Option<u8> {
        let (ours, theirs) = (&self.reports[a], &self.reports[b]);
        let from_one_end = |from: &GpuReport, to: &GpuReport| {
            let ends = from.gpu.nvlinks.iter().filter(|it| *it == SWITCH || *it == to.gpu.bus_id());
            ends.count().try_into().unwrap_or(u8::MAX)
        };
        let by_cuda =
            |from: &GpuReport, to| from.visible.iter().find(|it| it.0 == to).map(|it| it.1);
        match (&ours.problem, &theirs.problem) {
            (None, None) => match ours.gpu.path_to(&theirs.gpu) {
                Proximity::NvLink(links) => Some(links),
                _ => Some(0),
            },
            (None, Some(_)) => Some(from_one_end(ours, theirs)),
            (Some(_), None) => Some(from_one_end(theirs, ours)),
            (Some(_), Some(_)) => {
                let by_sysfs = (ours.has_nvswitch && theirs.has_nvswitch).then_some(true);
                by_cuda(ours, b).or(by_cuda(theirs, a)).or(by_sysfs).map(u8::from)
            }
        }
    }

    fn pcie_distance(&self, a: usize, b: usize) -> Option<PeerLevel> {
        let [ours, theirs] = [a, b].map(|rank| &self.reports[rank].gpu.location);
        // Below the switch that they share, each has only its port and itself.
        let longest = ours.pci_path.len().max(theirs.pci_path.len());
        let has_one_switch = longest - ours.shared_bridges(theirs) <= 2;
        (ours.is_known() && theirs.is_known()).then(|| match ours.path_to(theirs) {
            Proximity::SameCard | Proximity::PcieSwitch if has_one_switch => PeerLevel::OneSwitch,
            Proximity::PcieSwitch => PeerLevel::Switches,
            Proximity::HostBridge | Proximity::NumaNode => PeerLevel::NumaNode,
            _ => PeerLevel::Any,
        })
    }

    /// What a failed probe may cost, if no other source has made up for it.
    pub fn warning(&self) -> Option<String> {
        let pairs = || {
            self.gpus.values().flat_map(|ranks| {
                (0..ranks.len())
                    .flat_map(move |high| (0..high).map(move |low| (ranks[low], ranks[high])))
            })
        };
        let problem = |rank: usize| self.reports[rank].problem.as_deref().unwrap_or_default();
        if let Some((a, b)) = pairs().find(|(a, b)| self.nvlinks(*a, *b).is_none()) {
            return Some(format!(
                "the NVLinks of rank {a} are unknown ({}), so its link to rank {b} counts as PCIe, \
                 which would cost most of NVLink's speed; {NVML_REMEDY}",
                problem(a)
            ));
        }
        if let Some(rank) = self.reports.iter().position(|report| report.lacks_clique) {
            return Some(format!(
                "the NVLink fabric of rank {rank} is unknown ({}), so it reaches other hosts \
                 through the slower network; {NVML_REMEDY}; without such a fabric, set \
                 NCCL_MNNVL_ENABLE=0",
                problem(rank)
            ));
        }
        let is_guessed = |&(a, b): &(usize, usize)| {
            self.nvlinks(a, b) == Some(0)
                && self.pcie_distance(a, b).is_none()
                && self.reports[a].level.is_none()
        };
        pairs().find(is_guessed).map(|(a, b)| {
            format!(
                "sysfs does not show how far apart the GPUs of ranks {a} and {b} are, so they try \
                 peer access, which is slow between sockets; mount /sys, or set NCCL_P2P_LEVEL to \
                 SYS for peer access or to NVL for host memory"
            )
        })
    }

    /// Orders `topology` along the fastest links, and counts the NICs that the ranks of each of its
    /// hosts use. `link` gives the path that two ranks of one have got.
    pub fn apply(&self, topology: Topology, link: &dyn Fn(usize, usize) -> LinkClass) -> Topology {
        let mut domains = vec![(BTreeSet::new(), BTreeSet::new()); topology.hosts()];
        for (rank, (report, host)) in self.reports.iter().zip(&self.hosts).enumerate() {
            let (gpus, nics) = &mut domains[topology.host_of(rank)];
            gpus.insert((host, &report.gpu.location.pci_path));
            nics.insert((host, &report.nic));
        }
        if domains.iter().all(|(gpus, _)| gpus.len() == 1) {
            return topology;
        }
        let fewest_nics = domains.iter().map(|(_, nics)| nics.len()).min().unwrap_or(1);
        topology.with_nics_per_host(fewest_nics).with_proximity(|a, b| self.path(a, b, link(a, b)))
    }

    fn path(&self, a: usize, b: usize, link: LinkClass) -> Proximity {
        let [ours, theirs] = [a, b].map(|rank| &self.reports[rank].gpu);
        match link {
            LinkClass::NvLink if self.hosts[a] != self.hosts[b] => {
                Proximity::NvLink(ours.nvlinks.len().min(theirs.nvlinks.len()).clamp(1, 255) as u8)
            }
            LinkClass::NvLink => Proximity::NvLink(self.nvlinks(a, b).unwrap_or(1)),
            // Host memory is as far away as the CPU, however near the GPUs are.
            LinkClass::HostMemory => {
                ours.location.path_to(&theirs.location).max(Proximity::HostBridge)
            }
            _ => ours.location.path_to(&theirs.location),
        }
    }
}
