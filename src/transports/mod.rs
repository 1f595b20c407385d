//! Transports: the trait for writing one, and the catalog of those that a job may use.

mod catalog;
mod context;
mod fallback;
mod nccl_net;
mod on_demand;
mod packaged;
mod plugin;

pub use catalog::Catalog;
pub use ccl_core::Signature;
pub use ccl_core::plugin::{Open, Setup};
pub use ccl_core::transport::{
    Arrival, Borrow, DIRECT_DEPTH, Direct, Identity, LinkClass, LinkCost, LinkId, MIN_LINK_DEPTH,
    MIN_MESSAGE_LIMIT, Region, Registration, Ticket, Transport,
};
use ccl_core::{Result, Router, Topology};
use context::Context;
pub(crate) use context::Gpu;
pub(crate) use on_demand::OnDemand;

use crate::Builder;
use crate::bootstrap::Job;
use crate::machine::NearNics;
use crate::sys::Heap;

/// Opens the allowed transports, and picks one for each peer. All ranks call this together.
///
/// The transports send buffers from `heap` without a copy if they can. For the proxy of a `gpu`,
/// they prefer the NICs that are nearest to it.
pub(crate) fn connect(job: &Job, heap: &Heap, gpu: Option<&Gpu>) -> Result<(Router, Topology)> {
    let (mut identity, settings) = (job.identity().clone(), job.settings());
    let nics = &NearNics::find(gpu.map(|gpu| gpu.bus_id.as_str()), settings.gpudirect_level);
    let addresses = &job.addresses().for_data(&nics.nearest);
    let context = Context { identity: &identity, addresses, settings, heap, gpu, nics };
    let (mut transports, attempts) = Catalog::load(settings)?.open_allowed(&context)?;
    if let Some(gpu) = gpu {
        // Ranks that share memory are in one P2P domain, and need no proxy.
        transports.retain(|transport| transport.name() != "shm");
        // That makes the cost across hosts the cost of just the links that the proxy serves.
        identity.host = gpu.domain;
    }
    if log::log_enabled!(log::Level::Info) {
        let names: Vec<_> = transports.iter().map(|transport| transport.name()).collect();
        let ips: Vec<_> = addresses.iter().map(|address| address.ip).collect();
        log::info!("rank {} has the transports {names:?}, and the addresses {ips:?}", job.rank());
    }
    let routes = Router::connect(transports, &identity, &mut job.exchange());
    attempts.report(settings, job.rank(), routes.as_ref().ok());
    routes
}

impl Builder {
    /// Adds the transport `T` under its name, as
    /// [`Settings::add_transport`](crate::Settings::add_transport) does.
    #[must_use]
    pub fn add_transport<T: Open + 'static>(self) -> Self {
        let name = T::NAME.to_string_lossy();
        self.configure(|it| it.add_transport(&name, |setup| Ok(Box::new(T::open(setup)?))))
    }

    /// Allows only the transports with these names, best first, in place of `CCL_TRANSPORT`.
    #[must_use]
    pub fn transports(self, names: &[&str]) -> Self {
        let names = names.iter().map(|name| name.to_lowercase()).collect();
        self.configure(|settings| settings.transports = Some(names))
    }
}
