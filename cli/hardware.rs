//! This host's network interfaces, verbs ports and GPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use ccl::transports::{Catalog, Identity};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

pub const VERBS_DEVICES: &str = "/sys/class/infiniband";

/// The text of a small file in `/sys` or `/proc`.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// What is in `folder`, in order. A folder that cannot be read is empty.
pub fn list(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether a transport works on this host, or why not.
pub fn try_transport(catalog: &Catalog, name: &str) -> ccl::Result<()> {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).expect("Linux has random numbers");
    catalog.open(name, &Identity::new(0, 2, [0; 16], secret)).map(drop)
}

/// A network interface that is up and has an address.
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub megabits: Option<u32>,
}

impl Interface {
    pub fn all() -> Vec<Self> {
        let mut addresses = BTreeMap::<_, Vec<IpAddr>>::new();
        let entries = getifaddrs().into_iter().flatten();
        for entry in entries.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP)) {
            let Some(address) = entry.address else { continue };
            let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
            let v6 = address.as_sockaddr_in6().map(|it| it.ip());
            if let Some(ip) = v4.or(v6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6)) {
                addresses.entry(entry.interface_name).or_default().push(ip);
            }
        }
        let interface = |(name, addresses)| {
            let speed = read(format!("/sys/class/net/{name}/speed"));
            Self { megabits: speed.and_then(|speed| speed.parse().ok()), name, addresses }
        };
        addresses.into_iter().map(interface).collect()
    }

    /// The names of the interfaces that are down, or have no address that is not link-local.
    pub fn without_address() -> Vec<String> {
        let usable = Self::all();
        let names = getifaddrs().into_iter().flatten().map(|entry| entry.interface_name);
        let names = names.filter(|name| usable.iter().all(|interface| interface.name != *name));
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn is_loopback(&self) -> bool {
        self.addresses.iter().all(IpAddr::is_loopback)
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.addresses.iter().try_for_each(|address| write!(f, " {address}"))?;
        self.megabits.iter().try_for_each(|megabits| write!(f, ", {megabits} Mb/s"))
    }
}

/// A port of an InfiniBand or RoCE device.
pub struct Port {
    /// As in `mlx5_0:1`.
    pub name: String,
    pub state: String,
    pub link_layer: String,
    pub rate: String,
}

impl Port {
    pub fn all(devices: &Path) -> Vec<Self> {
        let ports = |device: PathBuf| {
            list(&device.join("ports")).into_iter().map(move |port| {
                let field = |name| read(port.join(name)).unwrap_or_else(|| "unknown".into());
                Self {
                    name: format!("{}:{}", file_name(&device), file_name(&port)),
                    // It is written as `4: ACTIVE`.
                    state: field("state").rsplit(' ').next().unwrap_or_default().into(),
                    link_layer: field("link_layer"),
                    rate: field("rate"),
                }
            })
        };
        list(devices).into_iter().flat_map(ports).collect()
    }

    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}, {}, {}", self.name, self.state, self.link_layer, self.rate)
    }
}

/// The GPUs that this build has kernels for.
#[cfg(feature = "gpu")]
pub const ARCHITECTURES: Option<&str> = Some(ccl::gpu::ARCHITECTURES);
#[cfg(not(feature = "gpu"))]
pub const ARCHITECTURES: Option<&str> = None;

/// A GPU that this process may use.
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
pub struct Gpu {
    pub name: String,
    pub bus_id: String,
    pub capability: (u32, u32),
}

impl Gpu {
    /// In CUDA's order.
    #[cfg(feature = "gpu")]
    pub fn all() -> ccl::Result<Vec<Self>> {
        let describe = |ordinal| {
            let device = ccl::gpu::Device::new(ordinal)?;
            Ok(Self {
                name: device.name(),
                bus_id: device.bus_id(),
                capability: device.capability(),
            })
        };
        (0..ccl::gpu::device_count()?).map(describe).collect()
    }

    #[cfg(not(feature = "gpu"))]
    pub fn all() -> ccl::Result<Vec<Self>> {
        let (problem, remedy) = ("this build has no GPU back end", "build with `--features cuda`");
        Err(ccl::Error::new(ccl::ErrorKind::Unavailable, problem, remedy))
    }

    /// The version of NVIDIA's kernel module, if it is loaded.
    pub fn driver() -> Option<String> {
        let is_version = |word: &&str| word.contains('.') && word.starts_with(char::is_numeric);
        read("/proc/driver/nvidia/version")?.split_whitespace().find(is_version).map(String::from)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, bus_id, capability: (major, minor) } = self;
        write!(f, "{name}, sm_{major}{minor}, at {bus_id}")
    }
}
