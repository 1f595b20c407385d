//! The plugin's devices that one rank uses.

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
        Self { plugin, nearest, has_gpudirect }
    }

    pub fn for_link(&self, rank: usize, peer: usize, channel: u8) -> &'static Device {
        self.nearest[rail(rank, peer, channel) % self.nearest.len()]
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
