//! Which of the host's ports to use, and with which GID.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Mutex;

use ccl_core::{Error, ErrorKind, Result};

use crate::settings::{GidFilter, Settings};

/// A port's link layer and addressing. Only ports of the same fabric can communicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Fabric {
    InfiniBand,
    RoceV1,
    RoceV2Ipv4,
    RoceV2Ipv6,
}

/// An entry in a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub fabric: Fabric,
}

/// The floating LID in an InfiniBand GID's prefix, by which other subnets address the port.
pub fn flid(gid: [u8; 16]) -> Option<u16> {
    Some(u16::from_be_bytes([gid[4], gid[5]])).filter(|&flid| flid != 0)
}

impl Gid {
    /// Whether it is outside the filter's range, of another family, and of another version.
    fn misfits(&self, filter: &GidFilter) -> [bool; 3] {
        if self.fabric == Fabric::InfiniBand {
            return [false; 3];
        }
        let own = self.address.to_canonical();
        let is_outside = |(base, bits)| match (own, base) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() < bits,
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() < bits,
            _ => true,
        };
        let version = if self.fabric == Fabric::RoceV1 { 1 } else { 2 };
        [
            filter.range.is_some_and(is_outside),
            filter.is_ipv4.is_some_and(|is_ipv4| is_ipv4 != own.is_ipv4()),
            filter.roce_version.is_some_and(|wanted| wanted != version),
        ]
    }

    /// Lower is better: routable before link-local, and IPv4 before IPv6, as more fabrics route it.
    fn preference(&self) -> (u8, u8) {
        let link_local = self.address.is_unicast_link_local()
            || self.address.to_ipv4_mapped().is_some_and(|address| address.is_link_local());
        let class = match self.fabric {
            Fabric::InfiniBand => 0,
            Fabric::RoceV2Ipv4 | Fabric::RoceV2Ipv6 if link_local => 3,
            Fabric::RoceV2Ipv4 => 1,
            Fabric::RoceV2Ipv6 => 2,
            Fabric::RoceV1 if link_local => 5,
            Fabric::RoceV1 => 4,
        };
        (class, self.index)
    }
}

impl Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.fabric {
            Fabric::InfiniBand => "InfiniBand",
            Fabric::RoceV1 => "RoCE v1",
            Fabric::RoceV2Ipv4 | Fabric::RoceV2Ipv6 => "RoCE v2",
        };
        write!(f, "{} ({}, {kind})", self.index, self.address.to_canonical())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// Its place among all of the host's ports. Ports of one rail have the same on every host.
    pub rail: u8,
    /// Why it cannot be used, if it cannot.
    pub defect: Option<String>,
    pub gids: Vec<Gid>,
    pub lid: u16,
    /// An `ibv_mtu`.
    pub mtu: u8,
    pub bytes_per_us: u32,
    /// Whether InfiniBand packets need a global route header even within the subnet.
    pub needs_route_header: bool,
    /// Whether the kernel emulates it, and so copies payloads in pieces of any size.
    pub is_software: bool,
}

impl Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)?;
        self.defect.iter().try_for_each(|defect| write!(f, " ({defect})"))
    }
}

/// The ports that the settings allow, each with its GID.
pub fn choose<'a>(ports: &'a [Port], settings: &Settings) -> Result<Vec<(&'a Port, Gid)>> {
    let filter = settings.ports.as_ref();
    let allowed = |port: &&Port| filter.is_none_or(|only| only.accepts(&port.device, port.number));
    let usable = ports.iter().filter(allowed).filter(|port| port.defect.is_none());
    let with_gid = |port| Ok((port, choose_gid(port, settings)?));
    let (chosen, rejected): (Vec<_>, Vec<_>) = usable.map(with_gid).partition(Result::is_ok);
    // A port without the requested GID often has no address, and is not meant to be used.
    if !chosen.is_empty() {
        for error in rejected.iter().filter_map(|outcome: &Result<_>| outcome.as_ref().err()) {
            warn_once(format!("verbs: leaving out a port, since {}", error.problem()));
        }
        return chosen
            .into_iter()
            .collect::<Result<Vec<_>>>()
            .map(|all| within_range(all, settings));
    }
    rejected.into_iter().try_for_each(|outcome| outcome.map(drop))?;
    let existing = match ports {
        [] => "this host has no RDMA device".into(),
        _ => format!("this host has {}", list(ports)),
    };
    Err(match filter {
        Some(filter) if !filter.excludes => Error::new(
            ErrorKind::InvalidSetting,
            format_args!("{} names no usable port: {existing}", filter.text),
            "name an active port, or unset it",
        ),
        Some(filter) => Error::new(
            ErrorKind::Unavailable,
            format_args!("{} leaves no usable port: {existing}", filter.text),
            "exclude fewer ports, or use another transport",
        ),
        None => Error::new(
            ErrorKind::Unavailable,
            format_args!("verbs have no usable port: {existing}"),
            "check the drivers and links with ibv_devinfo, or set NCCL_IB_DISABLE=1",
        ),
    })
}

/// A port with no address in `NCCL_IB_ADDR_RANGE` is left out, unless no port has one.
fn within_range<'a>(mut chosen: Vec<(&'a Port, Gid)>, settings: &Settings) -> Vec<(&'a Port, Gid)> {
    const NAMES: [&str; 3] =
        ["NCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_FAMILY", "NCCL_IB_ROCE_VERSION_NUM"];
    if settings.gid_index.is_some() {
        return chosen;
    }
    let is_inside = |(_, gid): &(_, Gid)| !gid.misfits(&settings.gid_filter)[0];
    if chosen.iter().any(is_inside) {
        chosen.retain(is_inside);
    }
    for (index, name) in NAMES.iter().enumerate() {
        let misfit = chosen.iter().find(|(_, gid)| gid.misfits(&settings.gid_filter)[index]);
        if let Some((port, gid)) = misfit {
            warn_once(format!("verbs: no GID of {port} fits {name}, so it uses {gid}"));
        }
    }
    chosen
}

/// Every communicator chooses its ports anew.
fn warn_once(text: String) {
    static GIVEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    if let Ok(mut given) = GIVEN.lock()
        && !given.contains(&text)
    {
        log::warn!("{text}");
        given.push(text);
    }
}

fn choose_gid(port: &Port, settings: &Settings) -> Result<Gid> {
    // Scripts set the index for RoCE; InfiniBand routes by LID and may have no such entry.
    let is_roce = port.gids.iter().any(|gid| gid.fabric != Fabric::InfiniBand);
    let index = settings.gid_index.filter(|_| is_roce || port.needs_route_header);
    let candidates = port.gids.iter().filter(|gid| index.is_none_or(|index| gid.index == index));
    let is_routable = |gid: &Gid| {
        !is_roce && gid.index == settings.routable_gid_index && flid(gid.address.octets()).is_some()
    };
    let order =
        |gid: &Gid| (gid.misfits(&settings.gid_filter), !is_routable(gid), gid.preference());
    candidates.copied().min_by_key(order).ok_or_else(|| match index {
        Some(index) => Error::new(
            ErrorKind::InvalidSetting,
            format_args!(
                "NCCL_IB_GID_INDEX={index} names no GID of {port}, which has {}",
                list(&port.gids)
            ),
            "name one of these, or unset it to have one chosen",
        ),
        None => Error::new(
            ErrorKind::Unavailable,
            format_args!("port {port} has no GID"),
            "give its network interface an address in this network namespace",
        ),
    })
}

fn list(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests;
