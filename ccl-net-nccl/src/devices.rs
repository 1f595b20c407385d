//! The plugin's devices that one rank uses.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use ccl_core::plugin::Setup;

use crate::NetPlugin;
use crate::plugin::Device;

#[derive(Clone)]
pub struct Devices {
    pub plugin: &'static NetPlugin,
    /// Never empty.
    pub nearest: Vec<&'static Device>,
    /// Whether all of the nearest may use GPU memory.
    pub has_gpudirect: bool,
    rank: usize,
    /// Whether `NCCL_CROSS_NIC` asks that both ends of a link use one rail.
    keeps_rails: bool,
    /// The nearest devices of those lower ranks whose rails this one has to use.
    peers_rails: Arc<Mutex<BTreeMap<usize, Vec<&'static Device>>>>,
}

impl Devices {
    /// Those that `CCL_NEAR_NICS` names, or all if it names none.
    pub fn choose(plugin: &'static NetPlugin, setup: &Setup) -> Self {
        let lists = |setting: &str, name: &str| {
            setup.setting(setting).is_some_and(|list| list.split(',').any(|it| it.trim() == name))
        };
        let is_near = |device: &&Device| lists("CCL_NEAR_NICS", &device.name);
        let mut nearest: Vec<_> = plugin.devices.iter().collect();
        if nearest.iter().any(is_near) {
            nearest.retain(is_near);
        }
        let has_gpudirect = nearest.iter().all(|device| {
            let is_allowed = ["*", &device.name].iter().any(|it| lists("CCL_GPUDIRECT_NICS", it));
            device.takes_cuda_memory && is_allowed
        });
        let (rank, keeps_rails) =
            (setup.identity().rank, setup.setting("NCCL_CROSS_NIC") == Some("0"));
        Self { plugin, nearest, has_gpudirect, rank, keeps_rails, peers_rails: Arc::default() }
    }

    /// This rank's part of an address, for [`note_peer`](Self::note_peer).
    pub fn encode(&self) -> Vec<u8> {
        let head = (self.rank as u32).to_le_bytes().into_iter().chain([self.keeps_rails.into()]);
        head.chain(self.nearest.iter().map(|device| device.index as u8)).collect()
    }

    /// Returns whether links to that peer use only this rank's nearest devices, or `None` for bytes
    /// that are no such part. Where rails are kept, the lower rank's nearest count at both ends.
    pub fn note_peer(&self, bytes: &[u8]) -> Option<bool> {
        let (peer, [keeps_rails, indices @ ..]) = bytes.split_first_chunk()? else { return None };
        let peer = u32::from_le_bytes(*peer) as usize;
        if peer >= self.rank || !self.keeps_rails && *keeps_rails == 0 {
            return Some(true);
        }
        let is_listed = |device: &&Device| indices.contains(&(device.index as u8));
        let theirs: Vec<_> = self.plugin.devices.iter().filter(is_listed).collect();
        // A host that lacks the peer's devices has no such rail.
        if theirs.is_empty() {
            return Some(true);
        }
        let are_nearest = theirs.iter().all(|device| self.is_nearest(device));
        self.peers_rails.lock().unwrap_or_else(PoisonError::into_inner).insert(peer, theirs);
        Some(are_nearest)
    }

    pub fn is_nearest(&self, device: &Device) -> bool {
        self.nearest.iter().any(|near| near.index == device.index)
    }

    pub fn for_link(&self, rank: usize, peer: usize, channel: u8) -> &'static Device {
        let peers_rails = self.peers_rails.lock().unwrap_or_else(PoisonError::into_inner);
        let devices = peers_rails.get(&peer).unwrap_or(&self.nearest);
        devices[rail(rank, peer, channel) % devices.len()]
    }
}

/// Both ends of a link get the same number, since rails may not reach each other. A link's
/// channels, and the links of consecutive ranks, get different ones.
fn rail(rank: usize, peer: usize, channel: u8) -> usize {
    rank.min(peer) + usize::from(channel)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_take_one_rail_and_two_hosts_load_their_ports_evenly() {
        for (local, ports) in [(2, 2), (4, 2), (4, 4)] {
            let ranks = 2 * local;
            let patterns: [&dyn Fn(usize, usize) -> bool; 3] =
                [&|rank, peer| rank % local == peer % local, &|_, _| true, &|rank, peer| {
                    (rank + 1) % ranks == peer || (peer + 1) % ranks == rank
                }];
            for (talks, host) in patterns.iter().flat_map(|it| [(it, 0), (it, 1)]) {
                let mut links = vec![0_usize; ports];
                for rank in (0..ranks).filter(|it| it / local == host) {
                    for peer in (0..ranks).filter(|it| it / local != host && talks(rank, *it)) {
                        assert_eq!(rail(rank, peer, 0), rail(peer, rank, 0));
                        links[rail(rank, peer, 0) % ports] += 1;
                    }
                }
                let fair = links.iter().sum::<usize>().div_ceil(ports);
                assert_eq!(links.iter().max(), Some(&fair), "host {host}: {links:?}");
            }
        }
    }
}
