//! Sets a GPU's executor up within a job.

use std::sync::Arc;

use ccl_core::plan::Planner;
use ccl_core::transport::{Identity, LinkClass};
use ccl_core::{Exchange, Proximity, Result, Topology};
use ccl_cuda::{Bootstrap, Config, Device, Executor, Network};

use super::monitor::FaultMonitor;
use crate::bootstrap::Job;
use crate::machine::{self, Machine};
use crate::planning;
use crate::transports::Catalog;

impl Bootstrap for Job {
    fn identity(&self) -> &Identity {
        self.identity()
    }

    fn exchange(&self) -> impl Exchange {
        self.exchange()
    }

    fn slowest_link(&self, own: &str, others: &[&str]) -> LinkClass {
        let machine = Machine::discover();
        let find = |bus_id: &str| machine.gpus().iter().find(|gpu| gpu.bus_id() == bus_id);
        let path = |other| Some(find(own)?.path_to(find(other)?));
        let is_fast =
            |other| matches!(path(other), Some(Proximity::NvLink(_) | Proximity::SameCard));
        if others.iter().copied().all(is_fast) { LinkClass::NvLink } else { LinkClass::Pcie }
    }

    fn network(&self, domain: [u8; 16], device: &Device) -> Result<Network> {
        super::network::connect(self, domain, device)
    }

    fn planner(&self, topology: Topology, bus_id: &str, blocks: usize) -> Result<Planner> {
        let may_use_nvlink = !self.settings().p2p_disable;
        let topology = machine::lay_out(topology, bus_id, may_use_nvlink, &mut self.exchange())?;
        let mut settings = self.settings().clone();
        (settings.min_ctas, settings.max_ctas) = (Some(blocks as u32), Some(blocks as u32));
        Ok(planning::gpu_planner(topology, &settings))
    }
}

pub(super) fn connect(job: &Job, device: &Device, holds: bool) -> Result<(Executor, FaultMonitor)> {
    let settings = job.settings();
    // A job on one host opens no transport, but a mistake should not wait for a larger job.
    Catalog::check(settings)?;
    let lists_shm = |names: &Vec<String>| names.iter().any(|name| name.eq_ignore_ascii_case("shm"));
    let config = Config {
        min_blocks: settings.min_ctas,
        max_blocks: settings.max_ctas,
        // A list of transports without shared memory asks for the network between all ranks.
        allows_peer_memory: !settings.p2p_disable
            && settings.transports.as_ref().is_none_or(lists_shm),
        allows_host_memory: settings.allows("shm"),
        shares_cuda_malloc: settings.share_cuda_malloc,
        timeout: settings.timeout,
    };
    let monitor = FaultMonitor::start()?;
    let executor = Executor::connect(device, &config, job)?;
    let status = executor.status();
    status.set_holding(holds);
    // Weak, so that the job's thread is not left to free pinned memory, which may block.
    let (failing, followed) = (Arc::downgrade(status), Arc::downgrade(status));
    job.health().on_failure(move |_| failing.upgrade().iter().for_each(|it| it.on_failure()));
    job.journal().follow(move || followed.upgrade().map_or(0, |it| it.succeeded()));
    Ok((executor, monitor))
}
