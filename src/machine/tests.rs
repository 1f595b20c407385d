//! Discovery on sysfs trees that are built from descriptions of common servers.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use ccl_core::algorithm::Algorithm;
use ccl_core::plan::Planner;
use ccl_core::schedule::Operand;
use ccl_core::transport::{LinkClass, LinkCost};
use ccl_core::{Call, Collective, Counts, DataType, Topology};
use tempfile::TempDir;

use super::Proximity::*;
use super::layout::Layout;
use super::report::{GpuReport, PeerLevel};
use super::topology_file::TopologyFile;
use super::*;
use crate::Builder;

/// A line for each device: its name, NUMA node, speed and PCI path from the host bridge.
/// Two sockets, each with two switches of two GPUs, and a fast NIC on one of them.
const PCIE_SERVER: &str = "
    gpu    0 -     pci0000:17 0000:17:00.0 0000:18:00.0 0000:19:08.0 0000:1a:00.0
    gpu    0 -     pci0000:17 0000:17:00.0 0000:18:00.0 0000:19:10.0 0000:1b:00.0
    gpu    0 -     pci0000:3a 0000:3a:00.0 0000:3b:00.0 0000:3c:08.0 0000:3d:00.0
    gpu    0 -     pci0000:3a 0000:3a:00.0 0000:3b:00.0 0000:3c:10.0 0000:3e:00.0
    gpu    1 -     pci0000:85 0000:85:00.0 0000:86:00.0 0000:87:08.0 0000:88:00.0
    gpu    1 -     pci0000:85 0000:85:00.0 0000:86:00.0 0000:87:10.0 0000:89:00.0
    gpu    1 -     pci0000:ae 0000:ae:00.0 0000:af:00.0 0000:b0:08.0 0000:b1:00.0
    gpu    1 -     pci0000:ae 0000:ae:00.0 0000:af:00.0 0000:b0:10.0 0000:b2:00.0
    mlx5_0 0 100   pci0000:17 0000:17:00.0 0000:18:00.0 0000:19:04.0 0000:1c:00.0
    mlx5_1 1 100   pci0000:85 0000:85:00.0 0000:86:00.0 0000:87:04.0 0000:8a:00.0
    mlx5_2 1 down  pci0000:ae 0000:ae:00.0 0000:af:00.0 0000:b0:04.0 0000:b3:00.0
    eno1   0 1000  pci0000:3a 0000:3a:00.0 0000:3b:00.0 0000:3c:04.0 0000:3f:00.0
    ens1   0 25000 pci0000:00 0000:00:02.0 0000:01:00.0
    ens2   1 25000 pci0000:80 0000:80:02.0 0000:81:00.0";

/// Each GPU shares a small switch with its own NIC, and each two such a larger one.
fn nvswitch_node() -> String {
    let pair = |index: usize| {
        let (node, top, bus) =
            (index / 4, 0x20 * (index / 2), 0x20 * (index / 2) + 8 * (index % 2));
        let pci_path = format!(
            "pci0000:{top:02x} 0000:{top:02x}:01.1 0000:{:02x}:00.0 0000:{:02x}:0{}.0 0000:{:02x}:00.0",
            top + 1,
            top + 2,
            index % 2,
            bus + 3,
        );
        let below =
            |port| format!("0000:{:02x}:0{port}.0 0000:{:02x}:00.0", bus + 4, bus + 5 + port);
        format!(
            "gpu {node} - {pci_path} {}\nmlx5_{index} {node} 400 {pci_path} {}\n",
            below(0),
            below(1)
        )
    };
    (0..8).map(pair).collect()
}

fn write(file: PathBuf, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, format!("{text}\n")).unwrap();
}

fn link(from: PathBuf, to: &Path) {
    fs::create_dir_all(from.parent().unwrap()).unwrap();
    symlink(to, from).unwrap();
}

fn sysfs(description: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    for line in description.lines().filter(|line| !line.trim().is_empty()) {
        let words: Vec<_> = line.split_whitespace().collect();
        let [name, node, speed, ref pci_path @ ..] = words[..] else { panic!("{line}") };
        let folder = root.path().join("devices").join(pci_path.join("/"));
        write(folder.join("numa_node"), node);
        write(folder.join("vendor"), if name == "gpu" { NVIDIA } else { "0x15b3" });
        write(folder.join("class"), if name == "gpu" { "0x030200" } else { "0x020700" });
        link(root.path().join("bus/pci/devices").join(pci_path[pci_path.len() - 1]), &folder);
        if name.starts_with("mlx") {
            let class = root.path().join("class/infiniband").join(name);
            write(
                class.join("ports/1/state"),
                if speed == "down" { "1: DOWN" } else { "4: ACTIVE" },
            );
            write(class.join("ports/1/rate"), &format!("{speed} Gb/sec (4X EDR)"));
            link(class.join("device"), &folder);
        } else if name != "gpu" {
            let class = root.path().join("class/net").join(name);
            write(class.join("operstate"), "up");
            write(class.join("speed"), speed);
            link(class.join("device"), &folder);
        }
    }
    for core in 0..4 {
        write(root.path().join(format!("devices/system/cpu/cpu{core}/node{}", core / 2)), "");
    }
    root
}

fn tree(sysfs: &TempDir) -> Tree<'_> {
    Tree { sysfs: sysfs.path(), file: TopologyFile::default() }
}

fn bus_ids(sysfs: &TempDir) -> Vec<String> {
    let machine = Machine::read(&tree(sysfs), |_| Vec::new());
    machine.gpus().iter().map(|gpu| gpu.bus_id().to_owned()).collect()
}

/// `links(a, b)` NVLinks join GPUs number `a` and `b`.
fn wired(sysfs: &TempDir, links: fn(usize, usize) -> usize) -> impl Fn(&str) -> Vec<String> + Sync {
    let all = bus_ids(sysfs);
    move |bus_id| {
        let own = all.iter().position(|it| it == bus_id).unwrap();
        (0..all.len()).flat_map(|other| vec![all[other].clone(); links(own, other)]).collect()
    }
}

/// Eight ranks take the GPUs in an order that follows no link.
const GPUS: [usize; 8] = [3, 6, 0, 5, 2, 7, 1, 4];

/// The topology that eight ranks agree on, over a real exchange.
fn laid_out(
    sysfs: &TempDir,
    nvlinks: impl Fn(&str) -> Vec<String> + Sync,
    slowest: LinkClass,
) -> Topology {
    let cost = LinkCost::typical(slowest);
    let (plain, bus_ids) = (Topology::new(&[[0; 16]; 8], cost, cost), bus_ids(sysfs));
    let rank = |builder: Builder| {
        let (job, ()) = builder.join(|_| Ok(())).unwrap();
        let as_cuda_spells_it = bus_ids[GPUS[job.rank()]].to_uppercase();
        let mut report = GpuReport::read(&tree(sysfs), &as_cuda_spells_it, Some(PeerLevel::Any));
        report.gpu.nvlinks = nvlinks(report.gpu.bus_id());
        let layout = Layout::gather(&report, &[0; 8], &mut job.exchange()).unwrap();
        layout.apply(plain.clone(), &|a, b| layout.peer_link(a, b).unwrap())
    };
    let all: Vec<_> = thread::scope(|scope| {
        let start = |builder| scope.spawn(|| rank(builder));
        let ranks: Vec<_> = Builder::local(8).unwrap().into_iter().map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    assert!(all.iter().all(|topology| *topology == all[0]));
    all[0].clone()
}

/// The path from each rank to the next in the ring, fastest first.
fn ring(machine: &Machine, topology: &Topology) -> Vec<Proximity> {
    let onward = |rank| {
        let schedule = Algorithm::Ring.schedule(Collective::AllGather, 0, topology, rank).unwrap();
        let step = schedule.lanes[0].steps().next().unwrap();
        let Some(&Operand::Link { peer, .. }) = step.destinations.last() else { panic!("{step}") };
        machine.gpus[GPUS[rank]].path_to(&machine.gpus[GPUS[peer as usize]])
    };
    let mut paths: Vec<_> = (0..8).map(onward).collect();
    paths.sort();
    paths
}

fn large_all_reduce(topology: Topology) -> Algorithm {
    let call = Call::new(Collective::AllReduce, DataType::F32, Counts::Even(64 << 20));
    Planner::new(Arc::new(topology)).plan(&call).algorithm
}

#[test]
fn a_pcie_server_gets_a_ring_that_crosses_between_sockets_twice() {
    let sysfs = sysfs(PCIE_SERVER);
    let machine = Machine::read(&tree(&sysfs), |_| Vec::new());
    let topology = laid_out(&sysfs, |_| Vec::new(), LinkClass::Pcie);
    let expected = [&[PcieSwitch; 4][..], &[NumaNode; 2], &[OtherNode; 2]].concat();
    assert_eq!(ring(&machine, &topology), expected);
    assert_eq!(topology.nics_per_host(), 2);
    assert_eq!(large_all_reduce(topology), Algorithm::Ring);
    let row = "GPU1    0000:1b:00.0     0 switch      -   node   node    far    far    far    far";
    assert!(machine.to_string().lines().any(|line| line == row), "{machine}");
}

#[test]
fn a_ring_uses_every_nvlink_pair_even_between_switches() {
    let sysfs = sysfs(PCIE_SERVER);
    let nvlinks = wired(&sysfs, |a, b| if a ^ b == 2 { 12 } else { 0 });
    let machine = Machine::read(&tree(&sysfs), &nvlinks);
    let paths = ring(&machine, &laid_out(&sysfs, nvlinks, LinkClass::Pcie));
    assert_eq!(paths, [&[NvLink(12); 4][..], &[PcieSwitch; 2], &[OtherNode; 2]].concat());
}

#[test]
fn a_ring_stays_on_nvlink_in_a_partial_mesh() {
    let sysfs = sysfs(PCIE_SERVER);
    let nvlinks = wired(&sysfs, |a, b| usize::from((1..=4).contains(&(a ^ b))));
    let machine = Machine::read(&tree(&sysfs), &nvlinks);
    let topology = laid_out(&sysfs, nvlinks, LinkClass::Pcie);
    assert_eq!(ring(&machine, &topology), [NvLink(1); 8]);
}

#[test]
fn an_nvswitch_node_goes_direct_and_gives_each_gpu_its_own_nic() {
    let sysfs = sysfs(&nvswitch_node());
    let nvlinks = |_: &str| vec![nvlink::SWITCH.to_owned(); 18];
    let machine = Machine::read(&tree(&sysfs), nvlinks);
    assert_eq!(machine.gpus[0].path_to(&machine.gpus[7]), NvLink(18));
    assert_eq!(machine.gpus[3].path_to(&machine.gpus[3]), SameCard);
    for (index, gpu) in machine.gpus().iter().enumerate() {
        assert_eq!(nics::nearest_to(&tree(&sysfs), gpu), [format!("mlx5_{index}")]);
    }
    let topology = laid_out(&sysfs, nvlinks, LinkClass::NvLink);
    assert_eq!(topology.nics_per_host(), 8);
    assert_eq!(large_all_reduce(topology), Algorithm::TwoShot);
}

#[test]
fn the_nearest_nic_is_one_that_is_up_and_fast() {
    let sysfs = sysfs(PCIE_SERVER);
    let machine = Machine::read(&tree(&sysfs), |_| Vec::new());
    let nearest = |gpu: usize| nics::nearest_to(&tree(&sysfs), &machine.gpus[gpu]);
    assert_eq!([nearest(2), nearest(7)], [["mlx5_0", "ens1"], ["mlx5_1", "ens2"]]);
    assert_eq!(nics::nearest_to_cores(&tree(&sysfs), &[2, 3]), ["mlx5_1", "ens2"]);
    assert!(nics::nearest_to_cores(&tree(&sysfs), &[1, 2]).is_empty());
}

#[test]
fn a_gpu_keeps_its_own_nic_unless_that_has_less_than_half_the_speed_of_another() {
    let nearest = |gigabits: u32| {
        let sysfs = sysfs(&PCIE_SERVER.replace("mlx5_1 1 100", &format!("mlx5_1 1 {gigabits}")));
        NearNics::of_gpu(&tree(&sysfs), "0000:1a:00.0", PcieSwitch).nearest
    };
    assert_eq!(nearest(200), ["mlx5_0", "ens1"]);
    assert!(!nearest(400).contains(&"mlx5_0".into()));
}

#[test]
fn a_virtual_machine_has_a_flat_tree_and_may_hide_its_gpus() {
    let sysfs = sysfs("gpu -1 - VMBUS:01 47505500 pci0001:00 0001:00:00.0");
    let nic = sysfs.path().join("devices/pci0000:00/0000:00:03.0/virtio1");
    fs::create_dir_all(&nic).unwrap();
    link(sysfs.path().join("class/net/eth0/device"), &nic);
    let machine = Machine::read(&tree(&sysfs), |_| Vec::new());
    let (gpu, nic) = (&machine.gpus()[0], &machine.nics()[0]);
    assert_eq!((gpu.numa_node(), nic.bus_id(), gpu.path_to(nic)), (None, "0000:00:03.0", NumaNode));
    let hidden = Device::gpu(&tree(&sysfs), "00000002:0A:00.0");
    assert_eq!((hidden.bus_id(), hidden.path_to(gpu)), ("0002:0a:00.0", NumaNode));
}

#[test]
fn the_driver_is_asked_about_each_working_link() {
    const NVML: &str = r#"
        #include <string.h>
        typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
        int nvmlInit_v2(void) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** gpu) {
            return strcmp(id, "0000:1a:00.0") ? 6 : 0;
        }
        int nvmlDeviceGetNvLinkState(void* gpu, unsigned link, int* up) {
            *up = link != 1;
            return link < 5 ? 0 : 2;
        }
        int nvmlDeviceGetNvLinkRemoteDeviceType(void* gpu, unsigned link, int* type) {
            *type = link < 2 ? 0 : link == 4 ? 255 : link - 1;
            return 0;
        }
        int nvmlDeviceGetNvLinkRemotePciInfo_v2(void* gpu, unsigned link, Pci* pci) {
            strcpy(pci->bus_id, link == 4 ? "" : "00000000:B1:00.0");
            return 0;
        }"#;
    let folder = TempDir::new().unwrap();
    write(folder.path().join("nvml.c"), NVML);
    let mut build = Command::new("cc");
    build.current_dir(&folder).args(["-shared", "-fPIC", "nvml.c", "-o", "nvml.so"]);
    assert!(build.status().unwrap().success());
    let ends = |bus_id| nvlink::query(&folder.path().join("nvml.so"), bus_id).map(|it| it.ends);
    assert_eq!(ends("0000:1a:00.0").unwrap(), ["0000:b1:00.0", nvlink::SWITCH, nvlink::SWITCH]);
    assert_eq!(ends("0000:1b:00.0").unwrap_err(), "NVML cannot find the GPU: error 6");
}

/// The ranks with which the first of `gpus` uses peer access.
fn peers_of_first(sysfs: &TempDir, gpus: &[usize], change: impl Fn(&mut GpuReport)) -> Vec<usize> {
    let report = |gpu: &usize| {
        let mut report = GpuReport::read(&tree(sysfs), &bus_ids(sysfs)[*gpu], None);
        change(&mut report);
        GpuReport::decode(report.encode().as_bytes()).filter(|it| *it == report).unwrap()
    };
    let layout = Layout::new(gpus.iter().map(report).collect(), &vec![0; gpus.len()]);
    (1..gpus.len()).filter(|peer| layout.peer_link(0, *peer).is_some()).collect()
}

#[test]
fn the_peer_level_bounds_the_distance() {
    let (sysfs, all) = (sysfs(&nvswitch_node()), [0, 1, 2, 3, 4, 5, 6, 7]);
    let within = |level| peers_of_first(&sysfs, &all, |report| report.level = level).len();
    use PeerLevel::{Any, OneSwitch, Switches};
    let levels = [PeerLevel::NvLink, OneSwitch, Switches, PeerLevel::NumaNode, Any];
    assert_eq!((levels.map(Some).map(within), within(None)), ([0, 0, 1, 3, 7], 1));
    let one_switch = |report: &mut GpuReport| report.level = Some(OneSwitch);
    assert_eq!(peers_of_first(&self::sysfs(PCIE_SERVER), &all, one_switch), [1]);
}

#[test]
fn beside_an_amd_cpu_two_gpus_use_peer_access_at_any_distance() {
    let sysfs = sysfs(PCIE_SERVER);
    let peers = |gpus, is_amd| peers_of_first(&sysfs, gpus, |it| it.has_amd_cpu = is_amd).len();
    assert_eq!([peers(&[0, 7], true), peers(&[0, 7], false), peers(&[0, 6, 7], true)], [1, 0, 0]);
}

#[test]
fn the_gpudirect_level_bounds_the_nics() {
    let sysfs = sysfs(PCIE_SERVER);
    let within = |level| NearNics::of_gpu(&tree(&sysfs), "0000:1A:00.0", level).within_level;
    assert_eq!(within(SameCard), [""; 0]);
    assert_eq!(within(PcieSwitch), ["mlx5_0"]);
    assert_eq!(within(NumaNode), ["mlx5_0", "eno1", "ens1"]);
}

#[test]
fn the_cores_near_a_gpu_are_the_allowed_ones_of_its_node() {
    let sysfs = sysfs(PCIE_SERVER);
    let near = |bus_id, allowed: &[usize]| cores::near(&tree(&sysfs), bus_id, allowed);
    assert_eq!(near("0000:88:00.0", &[0, 1, 2, 3]), [2, 3]);
    assert_eq!(near("0000:1a:00.0", &[1, 2]), [1]);
    assert_eq!(near("0000:1a:00.0", &[0, 1]), [0; 0]);
    assert_eq!(near("0000:ff:00.0", &[0, 1, 2, 3]), [0; 0]);
}

#[test]
fn a_plugins_devices_are_matched_by_their_pci_paths() {
    let sysfs = sysfs(PCIE_SERVER);
    let folders = ["1c", "3f", "8a"].map(|bus| format!("bus/pci/devices/0000:{bus}:00.0"));
    let folders = folders.map(|folder| sysfs.path().join(folder));
    let near = |bus_id, has_paths: bool| {
        let paths = folders.iter().map(|folder| has_paths.then_some(folder.as_path()));
        let mut nics = NearNics { nearest: vec!["named".into()], within_level: Vec::new() };
        let devices = ["cxi0", "cxi1", "cxi2"].into_iter().zip(paths);
        nics.add_near(&tree(&sysfs), &Device::gpu(&tree(&sysfs), bus_id), PcieSwitch, devices);
        [nics.nearest.join(","), nics.within_level.join(",")]
    };
    assert_eq!(near("0000:3d:00.0", true), ["cxi1", "cxi1"]);
    assert_eq!(near("0000:b1:00.0", true), ["cxi2", ""]);
    assert_eq!(near("0000:3d:00.0", false), ["named", ""]);
    assert_eq!(near("0000:ff:00.0", true), ["named", ""]);
}

/// Each device has a PCI domain of its own, as under Hyper-V.
const FLAT_GUEST: &str = "
    gpu    0 -   pci0001:00 0001:00:00.0
    gpu    0 -   pci0002:00 0002:00:00.0
    gpu    0 -   pci000a:00 000a:00:00.0
    mlx5_0 0 400 pci0101:00 0101:00:00.0
    mlx5_1 0 400 pci0102:00 0102:00:00.0
    mlx5_2 0 400 pci0103:00 0103:00:00.1
    mlx5_3 0 400 pci0104:00 0104:00:00.0";

const PAIRING: &str = r#"<?xml version="1.0"?>
    <system version="1">
      <!-- The switches are invented. -->
      <cpu numaid="0">
        <pci busid="ffff:ff:01.0"><pci busid="0001:00:00.0"/><pci busid="0102:00:00.0"/></pci>
        <pci busid="ffff:ff:02.0"><pci busid="0002:00:00.0"/><pci busid="0101:00:00.0"/></pci>
      </cpu>
      <cpu numaid="1">
        <pci busid="ffff:ff:03.0">
          <pci busid="000A:00:00.0"><gpu dev="2"/></pci>
          <pci busid="0103:00:00.0"><nic/></pci>
        </pci>
      </cpu>
    </system>"#;

#[test]
fn a_topology_file_pairs_gpus_with_nics_where_sysfs_does_not() {
    let sysfs = sysfs(FLAT_GUEST);
    let near = |tree: &Tree| {
        ["0001:00:00.0", "0002:00:00.0", "0000000A:00:00.0"].map(|gpu| {
            let NearNics { nearest, within_level } = NearNics::of_gpu(tree, gpu, PcieSwitch);
            assert_eq!(nearest, within_level);
            nearest.join(",")
        })
    };
    assert_eq!(near(&tree(&sysfs)), [""; 3]);
    for text in [
        PAIRING.into(),
        format!("\u{feff}{}", PAIRING.replace('\n', "\r\n")),
        format!("\n{PAIRING}"),
    ] {
        let tree = Tree { file: TopologyFile::parse(&text).unwrap(), ..tree(&sysfs) };
        assert_eq!(near(&tree), ["mlx5_1", "mlx5_0", "mlx5_2"]);
        let gpus = Machine::read(&tree, |_| Vec::new()).gpus;
        assert_eq!([1, 2].map(|other| gpus[0].path_to(&gpus[other])), [HostBridge, OtherNode]);
    }
}

#[test]
fn a_topology_file_that_is_damaged_or_lists_nothing_is_refused() {
    let cause = |text: &str| TopologyFile::parse(text).err().unwrap();
    assert!(cause(&PAIRING.replacen("</pci>", "", 1)).contains("at 7:"));
    assert!(cause("<graphs/>").contains("no <pci busid>"));
}

#[test]
fn a_topology_file_may_have_any_comment_that_nccl_skips() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (head, tail) = PAIRING.split_once("The switches").unwrap();
    fs::write(&file, [head.as_bytes(), b"---- \xa9 ----", tail.as_bytes()].concat()).unwrap();
    assert!(TopologyFile::read(file.path()).unwrap().find("0001:00:00.0").is_some());
}

#[test]
fn a_deeply_nested_topology_file_is_read_in_one_pass() {
    let parts = ["<cpu>", r#"<pci busid="0001:00:00.0"/>"#, "</cpu>"];
    let text = parts.map(|part| part.repeat(10_000)).concat();
    assert!(TopologyFile::parse(&text).unwrap().find("0001:00:00.0").is_some());
}
