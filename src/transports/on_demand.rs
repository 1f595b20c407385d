//! A second set of transports, of which none is opened until a link needs it.

use std::sync::Arc;

use ccl_core::transport::Identity;
use ccl_core::{Error, Result, Router};
use ccl_socket::tcp::Key;

use super::{Catalog, Context};
use crate::Settings;
use crate::bootstrap::{Addresses, Job};
use crate::machine::NearNics;
use crate::sys::Heap;

/// Fills an empty router with the routes that a job's first router has. The two ends of a link
/// swap addresses by themselves, so ranks that need no link take no part.
pub(crate) struct OnDemand {
    identity: Identity,
    settings: Settings,
    addresses: Addresses,
    /// The name of the transport to each rank.
    names: Arc<[Option<Arc<str>>]>,
}

impl OnDemand {
    pub fn new(job: &Job, names: Arc<[Option<Arc<str>>]>) -> Self {
        let (mut identity, settings) = (job.identity().clone(), job.settings().clone());
        // A transport may take its listener's name from the secret.
        identity.secret = Key(identity.secret).derive::<&[u8]>("on demand", &[]).0;
        Self { identity, settings, addresses: job.addresses().clone(), names }
    }

    /// What `peer` needs in order to reach this rank. It opens that peer's transport.
    pub fn address_for(&self, peer: usize, router: &mut Router) -> Result<Vec<u8>> {
        let name = self.name(peer)?;
        if let Some(address) = router.address(name) {
            return Ok(address);
        }
        let Self { identity, settings, .. } = self;
        let nics = &NearNics::find(None, settings.gpudirect_level);
        let (addresses, heap) = (&self.addresses.for_data(&nics.nearest), &Heap::default());
        let context = Context { identity, addresses, settings, heap, gpu: None, nics };
        let transport = Catalog::load(settings)?.open_in(name, &context)?;
        let address = transport.address();
        router.add_transport(transport);
        Ok(address)
    }

    /// Takes the address that `peer` got from [`address_for`](Self::address_for).
    pub fn add_route(&self, peer: usize, address: &[u8], router: &mut Router) -> Result<()> {
        router.add_route(peer, self.name(peer)?, address)
    }

    fn name(&self, peer: usize) -> Result<&str> {
        let name = self.names.get(peer).and_then(Option::as_deref);
        name.ok_or_else(|| Error::garbled(peer, "a request from a peer"))
    }
}
