//! Makes the two connections of a direct link.

use std::sync::Arc;

use ccl_core::Result;

use crate::NetPlugin;
use crate::abi::Handle;
use crate::comm::{Comm, Listener};
use crate::plugin::Device;

pub struct Connector {
    plugin: &'static NetPlugin,
    device: &'static Device,
    outgoing: Option<Arc<Comm>>,
    incoming: Option<Arc<Comm>>,
    listener: Listener,
    /// Boxed, since a plugin may keep a pointer to it while it connects.
    peer_handle: Option<Box<Handle>>,
}

impl Connector {
    /// Returns the handle for the peer too.
    pub fn listen(plugin: &'static NetPlugin, device: &'static Device) -> Result<(Self, Handle)> {
        let mut handle = [0; _];
        let listener = Listener::new(plugin, device.index, &mut handle)?;
        let (outgoing, incoming, peer_handle) = Default::default();
        Ok((Self { plugin, device, outgoing, incoming, listener, peer_handle }, handle))
    }

    pub fn on_peer_handle(&mut self, handle: Handle) {
        self.peer_handle.get_or_insert_with(|| handle.into());
    }

    /// The sending and the receiving connection, once both are made. They stay open for at least
    /// as long as the connector lasts.
    pub fn poll(&mut self) -> Result<Option<[Arc<Comm>; 2]>> {
        let Some(handle) = &mut self.peer_handle else { return Ok(None) };
        if self.outgoing.is_none() {
            self.outgoing = Comm::connect(self.plugin, self.device.index, handle)?.map(Arc::new);
        }
        if self.incoming.is_none() {
            self.incoming = self.listener.accept()?.map(Arc::new);
        }
        Ok(self.outgoing.clone().zip(self.incoming.clone()).map(Into::into))
    }
}
