//! Finds out at set-up whether a plugin can register GPU memory, by a connection to this rank
//! itself. A device may claim support that the host's drivers lack.

use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::Result;

use super::connector::Connector;
use super::registry::Memory;
use crate::NetPlugin;
use crate::comm::Comm;
use crate::devices::Devices;
use crate::plugin::Device;
use crate::poll_timer::poll_interval;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether every device registers `memory`, which loses its dma-buf if only `regMr` works.
pub fn accepts(devices: &Devices, memory: &mut Memory) -> bool {
    static WARNING: Once = Once::new();
    let probe_all = |memory: &Memory| {
        devices.nearest.iter().try_for_each(|device| probe(devices.plugin, device, memory))
    };
    let mut result = probe_all(memory);
    if result.is_err() && memory.forget_dma_buf() {
        result = result.or_else(|failure| probe_all(memory).map_err(|_| failure));
    }
    if let Err(failure) = &result {
        WARNING.call_once(|| log::warn!("going on without GPUDirect: {failure}"));
    }
    result.is_ok()
}

fn probe(plugin: &'static NetPlugin, device: &'static Device, memory: &Memory) -> Result<()> {
    let comms = connect_to_self(plugin, device)?;
    comms.iter().try_for_each(|comm| memory.register(comm, device, 0).map(drop))
}

fn connect_to_self(plugin: &'static NetPlugin, device: &'static Device) -> Result<[Arc<Comm>; 2]> {
    let (mut connector, handle) = Connector::listen(plugin, device)?;
    connector.on_peer_handle(handle);
    let start = Instant::now();
    while start.elapsed() < CONNECT_TIMEOUT {
        match connector.poll()? {
            Some(comms) => return Ok(comms),
            None => thread::sleep(poll_interval(start)),
        }
    }
    Err(plugin.error(format_args!("cannot connect {} to itself", device.name)))
}
