//! What ranks tell each other so that both ends of every pair pick the same transport.

use alloc::vec::Vec;

use bytemuck::{Pod, Zeroable};

use crate::types::{LinkClass, LinkCost, MIN_MESSAGE_LIMIT};

/// A rank's host, and its address on each of its transports, best first.
pub(super) struct PeerInfo<'a> {
    pub host: [u8; 16],
    pub endpoints: Vec<Endpoint<'a>>,
}

pub(super) struct Endpoint<'a> {
    pub name: &'a [u8],
    pub address: &'a [u8],
}

impl<'a> PeerInfo<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.host.to_vec();
        for field in self.endpoints.iter().flat_map(|endpoint| [endpoint.name, endpoint.address]) {
            bytes.extend((field.len() as u32).to_le_bytes());
            bytes.extend(field);
        }
        bytes
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        fn field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
            let (len, rest) = bytes.split_first_chunk()?;
            let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            *bytes = rest;
            Some(field)
        }
        let (host, mut rest) = bytes.split_first_chunk()?;
        let mut endpoints = Vec::new();
        while !rest.is_empty() {
            endpoints.push(Endpoint { name: field(&mut rest)?, address: field(&mut rest)? });
        }
        Some(Self { host: *host, endpoints })
    }
}

/// The worst of a set of links, in each respect. All zeros is the empty set.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct WorstCost {
    is_network: u32,
    latency_ns: u32,
    overhead_ns: u32,
    bytes_per_us: u32,
    max_message: u32,
    best_message: u32,
    stripes: u32,
}

impl WorstCost {
    pub fn of(cost: LinkCost) -> Self {
        Self {
            is_network: (cost.class == LinkClass::Network).into(),
            latency_ns: cost.latency_ns,
            overhead_ns: cost.overhead_ns,
            bytes_per_us: cost.bytes_per_us,
            max_message: cost.max_message,
            best_message: cost.best_message,
            stripes: cost.stripes.max(1).into(),
        }
    }

    pub fn merge(&mut self, other: Self) {
        if self.stripes == 0 {
            *self = other;
        } else if other.stripes != 0 {
            self.is_network |= other.is_network;
            self.latency_ns = self.latency_ns.max(other.latency_ns);
            self.overhead_ns = self.overhead_ns.max(other.overhead_ns);
            self.bytes_per_us = self.bytes_per_us.min(other.bytes_per_us);
            self.max_message = self.max_message.min(other.max_message);
            self.best_message = self.best_message.min(other.best_message);
            self.stripes = self.stripes.min(other.stripes);
        }
    }

    /// The figures may come from a peer, so they are brought into the range that planning needs.
    pub fn cost(self) -> Option<LinkCost> {
        const MAX_STRIPES: u32 = 8;
        const MAX_MESSAGE: u32 = 16 << 20;
        let least = MIN_MESSAGE_LIMIT as u32;
        let max_message = self.max_message.clamp(least, MAX_MESSAGE);
        (self.stripes != 0).then_some(LinkCost {
            class: if self.is_network == 0 { LinkClass::HostMemory } else { LinkClass::Network },
            latency_ns: self.latency_ns,
            overhead_ns: self.overhead_ns,
            bytes_per_us: self.bytes_per_us.max(1),
            max_message,
            best_message: self.best_message.clamp(least, max_message),
            stripes: self.stripes.min(MAX_STRIPES) as u8,
        })
    }
}

/// The worst costs among one rank's routes, and any peer that it cannot reach.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RouteSummary {
    pub within_host: WorstCost,
    pub across_hosts: WorstCost,
    /// One more than a peer that no transport reaches, or 0.
    pub unreachable: u32,
}
