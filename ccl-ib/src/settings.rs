//! The settings of this transport, in NCCL's syntax where NCCL has them.

use std::fmt::Display;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ccl_core::plugin::Setup;
use ccl_core::{Error, ErrorKind, Result};

const PORTS: &str = "NCCL_IB_HCA";

#[derive(Clone, Debug)]
pub struct Settings {
    pub ports: Option<PortFilter>,
    /// The devices nearest to this rank. No others are used if one of these reaches the peer.
    pub near: Vec<String>,
    /// The devices that may use GPU memory, or `*` for all.
    gpudirect: Vec<String>,
    pub gid_index: Option<u8>,
    pub gid_filter: GidFilter,
    /// The GID of an InfiniBand port by which other subnets reach it, if it has a FLID.
    pub routable_gid_index: u8,
    /// Whether both ends of a link use the same rail, even where that is not their nearest.
    pub keeps_rails: bool,
    pub relaxed_ordering: bool,
    /// Whether to negotiate enhanced connection establishment (ECE).
    pub uses_ece: bool,
    /// How long to keep trying to resolve a peer's address.
    pub peer_timeout: Duration,
    pub partition_index: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub timeout: u8,
    pub retries: u8,
    /// The shortest payload for which a ring link pins host memory, and does not copy it.
    pub pin_bytes: usize,
}

impl Settings {
    pub fn new(setup: &Setup) -> Result<Self> {
        let names = |name| {
            let names = setup.setting(name).into_iter().flat_map(|names| names.split(','));
            names.map(|name| name.trim().into()).collect()
        };
        let byte = |name, most: u8| Ok(number(setup, name, 0..=most.into())?.map(|n| n as u8));
        let pin_bytes = number(setup, "CCL_IB_PIN_BYTES", 1..=u32::MAX)?;
        // As in NCCL, a communicator's class is both, since InfiniBand goes by the service level.
        let class = number(setup, "CCL_TRAFFIC_CLASS", 0..=u32::MAX)?.unwrap_or(0) as u8;
        let seconds = setup.setting("CCL_PEER_TIMEOUT").and_then(|text| text.parse().ok());
        let peer_timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Ok(Self {
            ports: setup.setting(PORTS).map(PortFilter::new).transpose()?,
            near: names("CCL_NEAR_NICS"),
            gpudirect: names("CCL_GPUDIRECT_NICS"),
            gid_index: byte("NCCL_IB_GID_INDEX", u8::MAX)?,
            gid_filter: GidFilter::new(setup)?,
            routable_gid_index: byte("NCCL_IB_ROUTABLE_FLID_GID_INDEX", u8::MAX)?.unwrap_or(1),
            keeps_rails: byte("NCCL_CROSS_NIC", 2)? == Some(0),
            relaxed_ordering: byte("NCCL_IB_PCI_RELAXED_ORDERING", 2)? != Some(0),
            uses_ece: byte("NCCL_IB_ECE_ENABLE", 1)? != Some(0),
            peer_timeout: peer_timeout.unwrap_or(Duration::from_secs(30)),
            partition_index: byte("NCCL_IB_PKEY", u8::MAX)?.unwrap_or(0),
            service_level: byte("NCCL_IB_SL", 15)?.unwrap_or(class & 15),
            traffic_class: byte("NCCL_IB_TC", u8::MAX)?.unwrap_or(class),
            timeout: byte("NCCL_IB_TIMEOUT", 31)?.unwrap_or(20),
            // The field has three bits, and cluster scripts often ask for more.
            retries: byte("NCCL_IB_RETRY_CNT", u8::MAX)?.map_or(7, |count: u8| count.min(7)),
            pin_bytes: pin_bytes.map_or(usize::MAX, |bytes| bytes as usize),
        })
    }

    pub fn allows_gpudirect(&self, device: &str) -> bool {
        self.gpudirect.iter().any(|name| name == "*" || name == device)
    }
}

/// `None` if the setting is unset or -1.
fn number(setup: &Setup, name: &str, range: RangeInclusive<u32>) -> Result<Option<u32>> {
    let Some(text) = setup.setting(name).filter(|text| *text != "-1") else { return Ok(None) };
    let value = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let value = value.ok().filter(|value| range.contains(value));
    let (least, most) = range.into_inner();
    let remedy = format_args!("give a whole number from {least} to {most}, or unset it");
    value.map(Some).ok_or_else(|| malformed(name, text, remedy))
}

fn malformed(name: &str, text: &str, remedy: impl Display) -> Error {
    Error::new(ErrorKind::InvalidSetting, format_args!("{name}={text:?} is not valid"), remedy)
}

/// What a RoCE port's GID should be like. As in NCCL, one that differs is the last resort.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GidFilter {
    /// An address and the length of its prefix.
    pub range: Option<(IpAddr, u32)>,
    pub is_ipv4: Option<bool>,
    pub roce_version: Option<u32>,
}

impl GidFilter {
    fn new(setup: &Setup) -> Result<Self> {
        fn read<T>(
            setup: &Setup,
            name: &str,
            remedy: &str,
            parse: fn(&str) -> Option<T>,
        ) -> Result<Option<T>> {
            let parse = |text| parse(text).ok_or_else(|| malformed(name, text, remedy));
            setup.setting(name).map(parse).transpose()
        }
        let range = |text: &str| {
            let (address, bits) = text.split_once('/')?;
            let (address, bits): (IpAddr, _) =
                (address.trim().parse().ok()?, bits.trim().parse().ok()?);
            (bits <= if address.is_ipv4() { 32 } else { 128 }).then_some((address, bits))
        };
        let family = |text: &str| match &*text.to_ascii_uppercase() {
            "AF_INET" => Some(true),
            "AF_INET6" => Some(false),
            _ => None,
        };
        Ok(Self {
            range: read(setup, "NCCL_IB_ADDR_RANGE", "give a subnet such as 10.1.0.0/16", range)?,
            is_ipv4: read(setup, "NCCL_IB_ADDR_FAMILY", "give AF_INET or AF_INET6", family)?,
            roce_version: number(setup, "NCCL_IB_ROCE_VERSION_NUM", 1..=2)?,
        })
    }
}

/// `[^][=]device[:port],...`: names are prefixes unless `=` is given, and `^` excludes them.
#[derive(Clone, Debug)]
pub struct PortFilter {
    pub text: String,
    pub excludes: bool,
    exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl PortFilter {
    pub fn new(text: &str) -> Result<Self> {
        let strip = |text: &'_ str, mark| text.trim_start().strip_prefix(mark).map(str::to_owned);
        let excluded = strip(text, '^');
        let list = excluded.as_deref().unwrap_or(text);
        let exact = strip(list, '=');
        let list = exact.as_deref().unwrap_or(list);
        let entry = |entry: &str| {
            // A rail and a plane may follow the port. They mean nothing here.
            let mut fields = entry.split(':').map(str::trim);
            let device = fields.next().filter(|device| !device.is_empty())?;
            let port = fields.next().filter(|port| !port.is_empty()).map(str::parse).transpose();
            Some((device.to_ascii_lowercase(), port.ok()?))
        };
        let entries = list.split(',').filter(|entry| !entry.trim().is_empty()).map(entry);
        let entries = entries.collect::<Option<Vec<_>>>().filter(|entries| !entries.is_empty());
        let remedy = "write it as in mlx5_0,mlx5_1:1, with ^ to exclude and = for whole names";
        Ok(Self {
            text: format!("{PORTS}={text}"),
            excludes: excluded.is_some(),
            exact: exact.is_some(),
            entries: entries.ok_or_else(|| malformed(PORTS, text, remedy))?,
        })
    }

    pub fn accepts(&self, device: &str, port: u8) -> bool {
        let device = device.to_ascii_lowercase();
        let listed = self.entries.iter().any(|(name, number)| {
            let named = if self.exact { device == *name } else { device.starts_with(name) };
            named && number.is_none_or(|number| number == port)
        });
        listed != self.excludes
    }
}

#[cfg(test)]
mod tests;
