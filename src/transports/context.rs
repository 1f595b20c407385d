//! What transports are opened with.

use ccl_core::plugin::Setup;
use ccl_core::transport::Identity;

use crate::Settings;
use crate::sys::{Heap, LocalAddress};

pub(super) struct Context<'a> {
    pub identity: &'a Identity,
    /// Where to listen, best first.
    pub addresses: &'a [LocalAddress],
    pub settings: &'a Settings,
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    pub heap: &'a Heap,
}

impl Context<'_> {
    /// The part of the context that plugins and added transports get.
    pub fn setup(&self) -> Setup {
        let setup = Setup::new(self.identity.clone(), self.addresses.iter().map(|it| it.ip));
        let gid_index = self.settings.ib_gid_index.map(|index| index.to_string());
        (self.settings.transport_variables.iter())
            .fold(setup, |setup, (name, value)| setup.with_setting(name, value))
            .with_setting("NCCL_IB_HCA", self.settings.ib_hca.as_deref().unwrap_or_default())
            .with_setting("NCCL_IB_GID_INDEX", gid_index.unwrap_or_default())
            .with_setting("CCL_PEER_TIMEOUT", self.settings.peer_timeout.as_secs_f64())
    }
}
