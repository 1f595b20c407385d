//! Transports: the trait for writing one, and the catalog of those that a job may use.

mod catalog;
mod context;
mod nccl_net;
mod packaged;
mod plugin;

pub use catalog::Catalog;
use ccl_core::Result;
pub use ccl_core::Signature;
pub use ccl_core::plugin::{Open, Setup};
pub use ccl_core::transport::{
    Arrival, Borrow, DIRECT_DEPTH, Direct, Identity, LinkClass, LinkCost, LinkId, MIN_LINK_DEPTH,
    MIN_MESSAGE_LIMIT, Region, Registration, Ticket, Transport,
};
use context::Context;
pub(crate) use context::Gpu;

use crate::Builder;
use crate::bootstrap::Job;
use crate::machine::NearNics;
use crate::sys::Heap;

/// The allowed transports, best first. They send buffers from `heap` without a copy if they can.
pub(crate) fn open(job: &Job, heap: &Heap) -> Result<Vec<Box<dyn Transport>>> {
    open_near(job, heap, None)
}

/// The same, for the proxy of `gpu`, preferring the NICs that are nearest to it.
pub(crate) fn open_near(
    job: &Job,
    heap: &Heap,
    gpu: Option<&Gpu>,
) -> Result<Vec<Box<dyn Transport>>> {
    let (identity, settings) = (job.identity(), job.settings());
    let nics = &NearNics::find(gpu.map(|gpu| gpu.bus_id.as_str()), settings.gpudirect_level);
    let addresses = &mut job.addresses().to_vec();
    addresses.sort_by_key(|address| !nics.nearest.contains(&address.interface));
    let context = Context { identity, addresses, settings, heap, gpu, nics };
    Catalog::load(settings)?.open_allowed(&context)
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
