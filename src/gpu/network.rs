//! Opens the transports that a GPU's proxy threads use.

use ccl_core::{Exchange, Proximity, Result, Router};
use ccl_cuda::Network;

use crate::bootstrap::Job;
use crate::machine::{Machine, cores};
use crate::sys::Heap;
use crate::transports;

/// A link to a peer has no more queues than this, and each belongs to one thread.
const MAX_THREADS: usize = 4;

/// All ranks call this together.
pub(super) fn connect(job: &Job, domain: [u8; 16], bus_id: &str) -> Result<Network> {
    let mut identity = job.identity().clone();
    // That makes the cost across hosts the cost of just the links that the proxy serves.
    identity.host = domain;
    let gpu = transports::Gpu { bus_id: bus_id.into(), init_thread: std::sync::Arc::new(|| ()) };
    let open = || {
        let mut transports = transports::open_near(job, &Heap::default(), Some(&gpu))?;
        // Ranks that share memory are in one P2P domain, and need no proxy.
        transports.retain(|transport| transport.name() != "shm");
        Router::connect(transports, &identity, &mut job.exchange())
    };
    let (router, topology) = open()?;
    let threads = threads(job, &router)?;
    let tries_gpudirect = suits_gpudirect(job, &router, bus_id);
    let mut routers = vec![router];
    while routers.len() < threads {
        routers.push(open()?.0);
    }
    Ok(Network { routers, cost: topology.across(), tries_gpudirect })
}

/// Across a host bridge, a NIC often reads a GPU more slowly than it reads host memory.
fn suits_gpudirect(job: &Job, router: &Router, bus_id: &str) -> bool {
    let level = job.settings().gpudirect_level;
    let has_near_nic = || {
        let machine = Machine::discover();
        let gpu = machine.gpus().iter().find(|gpu| gpu.bus_id() == bus_id);
        gpu.is_some_and(|gpu| machine.nics().iter().any(|nic| gpu.path_to(nic) <= level))
    };
    (0..job.size()).filter_map(|peer| router.transport_name(peer)).any(|name| name != "tcp")
        && (level == Proximity::OtherNode || has_near_nic())
}

/// TCP copies on the calling thread, so one thread cannot fill a fast network. Half the cores are
/// left to the application.
fn threads(job: &Job, router: &Router) -> Result<usize> {
    let exchange = &mut job.exchange();
    let spare_cores = cores::cores_per_rank(exchange)? / 2;
    let uses_tcp = (0..job.size()).any(|peer| router.transport_name(peer) == Some("tcp"));
    let usual = if uses_tcp { spare_cores } else { 1 };
    let wanted = job.settings().socket_threads.map_or(usual, |threads| threads as usize);
    let most = exchange.all_gather(&[wanted.min(MAX_THREADS) as u8])?.concat().into_iter().max();
    Ok(usize::from(most.unwrap_or(1)).clamp(1, MAX_THREADS))
}
