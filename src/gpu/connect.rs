//! Sets a GPU's executor up within a job.

use std::sync::Arc;

use ccl_core::plan::Planner;
use ccl_core::transport::{Identity, LinkClass};
use ccl_core::{Exchange, Result, Statistics, Topology};
use ccl_cuda::{Bootstrap, Clique, Config, Device, Executor, Inquiry, Network, Wiring};

use super::monitor::FaultMonitor;
use super::variables::GpuVariables;
use super::warning::warn_once;
use crate::bootstrap::Job;
use crate::machine::{GpuReport, Layout, PeerLevel};
use crate::planning;
use crate::transports::Catalog;

pub(super) struct GpuBootstrap<'a> {
    job: &'a Job,
    peer_level: Option<PeerLevel>,
}

impl Wiring for Layout {
    fn peer_link(&self, a: usize, b: usize) -> Option<LinkClass> {
        self.peer_link(a, b)
    }

    fn clique(&self, rank: usize) -> Option<Clique> {
        self.clique(rank)
    }
}

impl Bootstrap for GpuBootstrap<'_> {
    type Wiring = Layout;

    fn identity(&self) -> &Identity {
        self.job.identity()
    }

    fn exchange(&self) -> impl Exchange {
        self.job.exchange()
    }

    fn wiring(&self, inquiry: &Inquiry<'_>) -> Result<Layout> {
        let mut report = GpuReport::new(&inquiry.device.bus_id(), self.peer_level);
        let needs_probe = inquiry.needs_nvlinks || inquiry.needs_clique;
        if needs_probe {
            report.probe(inquiry.needs_clique, inquiry.visible);
        }
        let layout = Layout::gather(&report, inquiry.hosts, &mut self.exchange())?;
        if needs_probe && self.job.rank() == 0 {
            layout.warning().inspect(|text| self.warn("probe", text));
        }
        Ok(layout)
    }

    fn network(&self, domain: [u8; 16], device: &Device) -> Result<Network> {
        super::network::connect(self.job, domain, device)
    }

    fn planner(
        &self,
        topology: Topology,
        layout: &Layout,
        link: &dyn Fn(usize, usize) -> LinkClass,
        blocks: usize,
    ) -> Planner {
        let topology = layout.apply(topology, link);
        let mut settings = self.job.settings().clone();
        (settings.min_ctas, settings.max_ctas) = (Some(blocks as u32), Some(blocks as u32));
        planning::gpu_planner(topology, &settings)
    }

    fn warn(&self, topic: &'static str, text: &str) {
        warn_once(topic, text);
    }
}

impl<'a> GpuBootstrap<'a> {
    /// For a communicator whose paths have been chosen.
    pub fn of(job: &'a Job) -> Self {
        Self { job, peer_level: None }
    }

    /// Ranks tend to share their settings, so only the first with a bad one warns.
    fn warn_of(&self, ignored: &[(&'static str, String)]) -> Result<()> {
        let all = self.exchange().all_gather(&[u8::from(!ignored.is_empty())])?;
        if all.iter().position(|theirs| theirs[..] == [1]) == Some(self.job.rank()) {
            ignored.iter().for_each(|(name, text)| self.warn(name, text));
        }
        Ok(())
    }
}

pub(super) fn connect(job: &Job, device: &Device, holds: bool) -> Result<(Executor, FaultMonitor)> {
    let settings = job.settings();
    // A job on one host opens no transport, but a mistake should not wait for a larger job.
    Catalog::check(settings)?;
    let variables = GpuVariables::of(settings);
    let lists_shm = |names: &Vec<String>| names.iter().any(|name| name.eq_ignore_ascii_case("shm"));
    let config = Config {
        min_blocks: settings.min_ctas,
        max_blocks: settings.max_ctas,
        // A list of transports without shared memory asks for the network between all ranks.
        allows_peer_memory: !settings.p2p_disable
            && variables.peer_level != Some(PeerLevel::Never)
            && settings.transports.as_ref().is_none_or(lists_shm),
        allows_host_memory: settings.allows("shm"),
        fabric: variables.fabric,
        shares_cuda_malloc: settings.share_cuda_malloc,
        sync_domain: variables.sync_domain,
        orders_communicators: variables.orders_communicators,
        timeout: settings.timeout,
        setup_timeout: settings.window_timeout(),
    };
    // Peer access at any distance beats the network.
    let without_host_memory = (!config.allows_host_memory).then_some(PeerLevel::Any);
    let bootstrap = GpuBootstrap { job, peer_level: variables.peer_level.or(without_host_memory) };
    bootstrap.warn_of(&variables.ignored)?;
    let monitor = FaultMonitor::start()?;
    let executor = Executor::connect(device, &config, &bootstrap)?;
    let (status, residency) = (executor.status(), executor.residency().clone());
    status.set_holding(holds);
    // Weak, so that the job's thread is not left to free pinned memory, which may block.
    let (failing, followed) = (Arc::downgrade(status), Arc::downgrade(status));
    job.health().on_failure(move |_| failing.upgrade().iter().for_each(|it| it.on_failure()));
    job.journal().follow(move || followed.upgrade().map_or(0, |it| it.succeeded()));
    job.meter().publish(Statistics::default());
    job.journal().follow_occupancy(move || residency.occupancy());
    Ok((executor, monitor))
}
