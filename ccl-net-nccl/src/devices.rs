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

    /// Consecutive ranks, and a rank's channels, take different devices.
    pub fn for_channel(&self, rank: usize, channel: u8) -> &'static Device {
        self.nearest[(rank + usize::from(channel)) % self.nearest.len()]
    }
}
