//! A rank's verbs address, and the pairing of two ranks' ports.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};
use ccl_side_channel::Listeners;

use crate::port::{Fabric, Gid, Port, flid};

/// Changes with anything that this crate puts on the wire.
const PROTOCOL: u16 = 4;
pub const MAX_PORTS: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preamble {
    protocol: u16,
    ports: u8,
    keeps_rails: u8,
    rank: u32,
}

/// A port as peers see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Endpoint {
    pub gid: [u8; 16],
    pub bytes_per_us: u32,
    pub lid: u16,
    pub mtu: u8,
    fabric: u8,
    needs_route_header: u8,
    rail: u8,
    /// 0 for a port that its rank prefers, else 1.
    distance: u8,
    is_software: u8,
}

impl Endpoint {
    pub fn new(port: &Port, gid: Gid, preferred: bool) -> Self {
        Self {
            gid: gid.address.octets(),
            bytes_per_us: port.bytes_per_us,
            lid: port.lid,
            mtu: port.mtu,
            fabric: gid.fabric as u8,
            needs_route_header: (port.needs_route_header || gid.fabric != Fabric::InfiniBand)
                .into(),
            rail: port.rail,
            distance: (!preferred).into(),
            is_software: port.is_software.into(),
        }
    }

    pub fn needs_route_header(&self) -> bool {
        self.needs_route_header != 0
    }

    pub fn is_software(&self) -> bool {
        self.is_software != 0
    }

    fn is_infiniband(&self) -> bool {
        self.fabric == Fabric::InfiniBand as u8
    }

    fn flid(&self) -> Option<u16> {
        flid(self.gid).filter(|_| self.is_infiniband())
    }

    /// A RoCE GID does not hold its netmask, so this assumes the usual /24 or /64.
    fn shares_subnet(&self, other: &Self) -> bool {
        let prefix = match self.flid().or(other.flid()) {
            // The FLID before it differs from switch to switch.
            Some(_) => 6..8,
            None if self.fabric == Fabric::RoceV2Ipv4 as u8 => 0..15,
            None => 0..8,
        };
        self.gid[prefix.clone()] == other.gid[prefix]
    }

    /// The LID to send to, where `other` is behind an InfiniBand router.
    pub fn routed_lid(&self, other: &Self) -> Option<u16> {
        self.flid().and(other.flid()).filter(|_| !self.shares_subnet(other))
    }

    fn can_reach(&self, other: &Self) -> bool {
        self.fabric == other.fabric
            && (!self.is_infiniband()
                || self.shares_subnet(other)
                || self.routed_lid(other).is_some())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub rank: usize,
    pub ports: Vec<Endpoint>,
    /// Whether this rank asks that links to it do not cross rails.
    pub keeps_rails: bool,
    pub listeners: Listeners,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let (ports, rank) = (self.ports.len() as u8, self.rank as u32);
        let preamble =
            Preamble { protocol: PROTOCOL, ports, keeps_rails: self.keeps_rails.into(), rank };
        let ports = bytemuck::cast_slice(&self.ports);
        [bytemuck::bytes_of(&preamble), ports, &self.listeners.encode()].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let Preamble { protocol, ports, keeps_rails, rank } = take(&mut bytes)?;
        (protocol == PROTOCOL && (1..=MAX_PORTS).contains(&ports.into())).then_some(())?;
        let ports = (0..ports).map(|_| take(&mut bytes)).collect::<Option<_>>()?;
        Some(Self {
            rank: rank as usize,
            ports,
            keeps_rails: keeps_rails != 0,
            listeners: Listeners::decode(bytes)?,
        })
    }

    /// The pairs of local and remote port indices, which channels use round-robin. The peer
    /// computes the same pairs in the same order.
    pub fn pairs(&self, peer: &Self) -> Vec<(usize, usize)> {
        if peer.rank < self.rank {
            return peer.pairs(self).into_iter().map(|(there, here)| (here, there)).collect();
        }
        let keeps_rails = self.keeps_rails || peer.keeps_rails;
        let speed = |local: &Endpoint, remote: &Endpoint| {
            local.can_reach(remote).then_some(local.bytes_per_us.min(remote.bytes_per_us))
        };
        let speeds = |local| peer.ports.iter().filter_map(move |remote| speed(local, remote));
        let fastest = self.ports.iter().flat_map(speeds).max().unwrap_or(0);
        let mut candidates = Vec::new();
        for (here, local) in self.ports.iter().enumerate() {
            for (there, remote) in peer.ports.iter().enumerate() {
                // A slow management port must not win by being close.
                let Some(speed) = speed(local, remote).filter(|&it| it >= fastest / 2) else {
                    continue;
                };
                let crosses_rails = keeps_rails && local.rail != remote.rail;
                // A far port is shared with another rank, and may not reach a GPU's memory.
                let distance = u32::from(local.distance) + u32::from(remote.distance);
                // Where only one end can have its nearest port, it has it on all channels.
                let is_far_here = keeps_rails && local.distance != 0;
                let crosses_subnets = !local.shares_subnet(remote);
                let order = (crosses_rails, distance, is_far_here, Reverse(speed), crosses_subnets);
                // Ports of equal index come first, as separate rails may not be connected at all.
                candidates.push((order, here != there, here, there));
            }
        }
        candidates.sort_unstable();
        let mut pairs: Vec<(usize, usize)> = Vec::new();
        for &(_, _, here, there) in candidates.iter().take_while(|c| c.0 == candidates[0].0) {
            if pairs.iter().all(|pair| pair.0 != here && pair.1 != there) {
                pairs.push((here, there));
            }
        }
        // Spreads the ranks of a host over its ports.
        let first = self.rank % pairs.len().max(1);
        pairs.rotate_left(first);
        pairs
    }
}

fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    bytes.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

#[cfg(test)]
mod tests;
