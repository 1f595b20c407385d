//! What transports are opened with.

use std::sync::Arc;

use ccl_core::plugin::Setup;
use ccl_core::transport::Identity;

use crate::Settings;
use crate::machine::{NearNics, Proximity};
use crate::sys::{Heap, LocalAddress};

/// The GPU whose proxy uses the transports.
#[cfg_attr(not(any(feature = "gpu", feature = "nccl-net")), expect(dead_code))]
pub(crate) struct Gpu {
    pub bus_id: String,
    /// Equal for the ranks of one P2P domain.
    pub domain: [u8; 16],
    /// Makes the GPU's CUDA context current on a thread that a transport starts.
    pub init_thread: Arc<dyn Fn() + Send + Sync>,
}

pub(super) struct Context<'a> {
    pub identity: &'a Identity,
    /// Where to listen, best first.
    pub addresses: &'a [LocalAddress],
    pub settings: &'a Settings,
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    pub heap: &'a Heap,
    #[cfg_attr(not(feature = "nccl-net"), expect(dead_code))]
    pub gpu: Option<&'a Gpu>,
    pub nics: &'a NearNics,
}

impl Context<'_> {
    /// The part of the context that plugins and added transports get.
    pub fn setup(&self) -> Setup {
        let gpudirect = match self.settings.gpudirect_level {
            Proximity::OtherNode => "*".into(),
            _ => self.nics.within_level.join(","),
        };
        let text = |number: Option<u32>| number.map(|it| it.to_string()).unwrap_or_default();
        // The user's variables come later, and so override these.
        let setup = Setup::new(self.identity.clone(), self.addresses.iter().map(|it| it.ip))
            .with_setting("CCL_NEAR_NICS", self.nics.nearest.join(","))
            .with_setting("CCL_GPUDIRECT_NICS", gpudirect)
            .with_setting(
                "NCCL_IB_TC",
                text(self.settings.traffic_class.map(|class| class & 0xff)),
            );
        let setup = (self.settings.ports().to_settings().into_iter())
            .fold(setup, |setup, (name, value)| setup.with_setting(name, value));
        (self.settings.transport_variables.iter())
            .fold(setup, |setup, (name, value)| setup.with_setting(name, value))
            .with_setting("NCCL_IB_HCA", self.settings.ib_hca.as_deref().unwrap_or_default())
            .with_setting("NCCL_IB_GID_INDEX", text(self.settings.ib_gid_index))
            .with_setting("CCL_TRAFFIC_CLASS", text(self.settings.traffic_class))
            .with_setting("CCL_PEER_TIMEOUT", self.settings.peer_timeout.as_secs_f64())
    }
}
