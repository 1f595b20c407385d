//! Orders the GPUs of a host so that rings and trees run along its fastest links.

use alloc::vec;
use alloc::vec::Vec;

use crate::types::LinkClass;

/// The search tries every order of 8 devices. With more, it keeps the best that it has found.
const SEARCH_STEPS: u32 = 50_000;

/// The path between two devices of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[doc(alias("path type", "PIX", "PXB", "PHB", "SYS"))]
pub enum Proximity {
    /// They are the same device.
    SameCard,
    /// This many NVLinks, direct or through NVSwitches.
    NvLink(u8),
    /// PCIe switches only.
    PcieSwitch,
    /// One PCIe host bridge.
    HostBridge,
    /// Two host bridges of one NUMA node.
    NumaNode,
    /// The interconnect between NUMA nodes.
    OtherNode,
}

impl Proximity {
    pub(super) fn class(self) -> LinkClass {
        match self {
            Self::SameCard => LinkClass::SameCard,
            Self::NvLink(_) => LinkClass::NvLink,
            _ => LinkClass::Pcie,
        }
    }

    /// The slowest link is the bottleneck, so one link outweighs many of the next faster kind.
    fn weight(self) -> u64 {
        match self {
            Self::SameCard => 1,
            Self::NvLink(links) => 2 + 72 / u64::from(links.max(1)),
            Self::PcieSwitch => 1 << 14,
            Self::HostBridge => 1 << 21,
            Self::NumaNode => 1 << 28,
            Self::OtherNode => 1 << 35,
        }
    }
}

/// Which positions in an order exchange data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Ring,
    /// A hypercube, which contains the binomial tree of every root.
    Cube,
}

/// The paths between all pairs of one host's devices.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mesh {
    size: usize,
    /// Row `a` has the paths to the devices below `a`.
    paths: Vec<Proximity>,
}

/// The devices in order, and the slowest class of link that the shape then uses.
#[derive(Clone)]
pub(super) struct DeviceOrder {
    pub devices: Vec<usize>,
    pub class: LinkClass,
}

impl Mesh {
    /// `path` is asked once for each pair, with the lower device first.
    pub fn new(size: usize, path: impl Fn(usize, usize) -> Proximity) -> Self {
        let pairs = (0..size).flat_map(|high| (0..high).map(move |low| (low, high)));
        Self { size, paths: pairs.map(|(low, high)| path(low, high)).collect() }
    }

    fn path(&self, a: usize, b: usize) -> Proximity {
        let (low, high) = (a.min(b), a.max(b));
        self.paths[high * (high - 1) / 2 + low]
    }

    pub fn best_order(&self, shape: Shape) -> DeviceOrder {
        let edges: Vec<_> =
            (0..self.size).map(|position| shape.edges(position, self.size)).collect();
        let mut devices: Vec<_> = (0..self.size).collect();
        if self.paths.iter().any(|path| *path != self.paths[0]) {
            devices = Search::run(self, &edges);
        }
        if shape == Shape::Ring && self.size > 2 {
            // A chain, or a ring through several hosts, leaves out the link that closes the ring.
            let into = |position| {
                self.path(devices[(position + self.size - 1) % self.size], devices[position])
            };
            let slowest = (0..self.size).rev().max_by_key(|&position| into(position).weight());
            devices.rotate_left(slowest.unwrap_or(0));
        }
        let classes = edges.iter().enumerate().flat_map(|(position, edges)| {
            let devices = &devices;
            edges.iter().map(move |edge| self.path(devices[position], devices[edge.to]).class())
        });
        let class = classes.max().unwrap_or(LinkClass::SameCard);
        DeviceOrder { devices, class }
    }
}

/// A link to an earlier position, and its share of the traffic.
struct Edge {
    to: usize,
    traffic: u64,
}

impl Shape {
    fn edges(self, position: usize, size: usize) -> Vec<Edge> {
        match self {
            Self::Ring => {
                let closing = (position > 1 && position + 1 == size).then_some(0);
                let earlier = position.checked_sub(1).into_iter().chain(closing);
                earlier.map(|to| Edge { to, traffic: 1 }).collect()
            }
            Self::Cube => {
                let bits = (0..usize::BITS).map(|bit| 1 << bit).filter(|bit| position & bit != 0);
                bits.map(|bit| Edge { to: position ^ bit, traffic: (size / bit) as u64 }).collect()
            }
        }
    }
}

/// A depth-first search for the order of least weight, which tries the nearest devices first.
struct Search<'a> {
    mesh: &'a Mesh,
    edges: &'a [Vec<Edge>],
    placed: Vec<usize>,
    taken: Vec<bool>,
    best: (u64, Vec<usize>),
    steps: u32,
}

impl<'a> Search<'a> {
    fn run(mesh: &'a Mesh, edges: &'a [Vec<Edge>]) -> Vec<usize> {
        let (taken, best) = (vec![false; mesh.size], (u64::MAX, (0..mesh.size).collect()));
        let mut search = Self { mesh, edges, placed: Vec::new(), taken, best, steps: 0 };
        // Both shapes look the same from every position, so the first device can stay first.
        search.place(0, 0);
        search.best.1
    }

    fn place(&mut self, device: usize, weight: u64) {
        self.placed.push(device);
        self.taken[device] = true;
        self.steps += 1;
        if let Some(edges) = self.edges.get(self.placed.len()) {
            let with = |next| {
                let load = |edge: &Edge| {
                    edge.traffic * self.mesh.path(self.placed[edge.to], next).weight()
                };
                (edges.iter().map(load).fold(weight, u64::saturating_add), next)
            };
            let free = (0..self.mesh.size).filter(|&next| !self.taken[next]);
            let mut choices: Vec<_> = free.map(with).collect();
            choices.sort_unstable();
            for (weight, next) in choices {
                if weight < self.best.0 && self.steps < SEARCH_STEPS {
                    self.place(next, weight);
                }
            }
        } else {
            self.best = (weight, self.placed.clone());
        }
        self.taken[device] = false;
        self.placed.pop();
    }
}
