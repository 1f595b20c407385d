//! The order in which to try a peer's addresses, and what a link to it is likely to cost.
//!
//! This is only a guess from the addresses. Only connecting shows whether one works.

use std::cmp::Reverse;
use std::net::SocketAddr;

use ccl_core::transport::{LinkClass, LinkCost};

use crate::address::{Address, Endpoint};

/// About what one thread can copy through sockets, in megabytes per second.
const THREAD_BANDWIDTH: u32 = 2_500;

/// How one of a peer's addresses relates to ours, most promising first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    SameHost,
    SameSubnet,
    Routed,
    /// We listen on no address of its family, but the host may have one.
    OtherFamily,
    /// It leads back to this machine, like a container bridge with one address on every host.
    /// That is right only if one machine counts as several hosts.
    Ours,
}

struct Path {
    distance: Distance,
    /// Of the slower end, or 0 if unknown.
    megabits: u32,
    /// Our interface on the same subnet.
    device: Option<u8>,
    endpoint: Endpoint,
}

/// All paths to one peer, best first.
pub(crate) struct Route {
    paths: Vec<Path>,
    /// How many of the first paths are equally fast and use separate interfaces at both ends.
    rails: usize,
}

impl Route {
    pub fn new(ours: Address, theirs: Address) -> Self {
        let path = |endpoint: &Endpoint| Path::new(ours, theirs.host, *endpoint);
        let mut paths: Vec<_> = theirs.endpoints.iter().map(path).collect();
        paths.sort_by_key(|path| (path.distance, Reverse(path.megabits)));
        // Another host's loopback is of use only if that host is this machine under another name.
        let is_unusable =
            |path: &Path| path.distance == Distance::Ours && path.endpoint.ip().is_loopback();
        if !paths.iter().all(is_unusable) {
            paths.retain(|path| !is_unusable(path));
        }
        let mut rails = 1;
        for index in 1..paths.len() {
            if paths[..rails].iter().all(|rail| rail.is_parallel_to(&paths[index])) {
                paths[rails..=index].rotate_right(1);
                rails += 1;
            }
        }
        Self { paths, rails }
    }

    /// The addresses to try for `channel`. Stripes have consecutive channels, from 1.
    pub fn candidates(&self, channel: u8) -> Vec<SocketAddr> {
        let mut all: Vec<_> =
            self.paths.iter().map(|path| path.endpoint.socket_address()).collect();
        all[..self.rails].rotate_left(usize::from(channel.saturating_sub(1)) % self.rails);
        all
    }

    pub fn cost(&self) -> LinkCost {
        let best = &self.paths[0];
        let mut cost = LinkCost::typical(LinkClass::Network);
        if matches!(best.distance, Distance::SameHost | Distance::Ours) {
            cost.bytes_per_us = THREAD_BANDWIDTH;
        } else if best.megabits > 0 {
            let bandwidth = (best.megabits / 8).saturating_mul(self.rails as u32);
            cost.bytes_per_us = bandwidth.clamp(1, THREAD_BANDWIDTH);
        }
        cost.stripes = self.rails as u8;
        cost
    }
}

impl Path {
    fn new(ours: Address, their_host: [u8; 16], endpoint: Endpoint) -> Self {
        let ip = endpoint.ip();
        let mut own_ips = ours.endpoints.iter().map(Endpoint::ip);
        let same_subnet = ours.endpoints.iter().find(|own| own.shares_subnet(&endpoint));
        let distance = if ip.is_loopback() || own_ips.clone().any(|own| own == ip) {
            if ours.host == their_host { Distance::SameHost } else { Distance::Ours }
        } else if same_subnet.is_some() {
            Distance::SameSubnet
        } else if own_ips.any(|own| own.is_ipv4() == ip.is_ipv4()) {
            Distance::Routed
        } else {
            Distance::OtherFamily
        };
        let megabits = endpoint.megabits().min(same_subnet.map_or(u32::MAX, Endpoint::megabits));
        Self { distance, megabits, device: same_subnet.map(|own| own.device), endpoint }
    }

    /// Stripes carry equal shares, so a slower interface would hold up a faster one.
    fn is_parallel_to(&self, other: &Self) -> bool {
        [self, other].iter().all(|path| path.distance == Distance::SameSubnet && path.megabits > 0)
            && self.megabits == other.megabits
            && self.device != other.device
            && self.endpoint.device != other.endpoint.device
    }
}

#[cfg(test)]
mod tests;
