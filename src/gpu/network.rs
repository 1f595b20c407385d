//! Opens the transports that a GPU's proxy threads use.

use ccl_core::{Exchange, Result, Router};
use ccl_cuda::Network;

use crate::host::{Heap, crowding};
use crate::job::Job;
use crate::transports;

/// A link to a peer has no more queues than this, and each belongs to one thread.
const MOST_THREADS: usize = 4;

/// All ranks call this together.
pub(super) fn connect(job: &Job, island: [u8; 16], bus_id: &str) -> Result<Network> {
    let mut identity = job.identity().clone();
    // That makes the cost across hosts the cost of just the links that the proxy serves.
    identity.host = island;
    let open = || {
        let mut transports = transports::open_near(job, &Heap::default(), Some(bus_id))?;
        // Ranks that share memory are on one island, and need no proxy.
        transports.retain(|transport| transport.name() != "shm");
        Router::connect(transports, &identity, &mut job.exchange())
    };
    let (router, topology) = open()?;
    let threads = threads(job, &router)?;
    let mut routers = vec![router];
    while routers.len() < threads {
        routers.push(open()?.0);
    }
    Ok(Network { routers, cost: topology.across() })
}

/// TCP copies on the calling thread, so one thread cannot fill a fast network. Half the cores are
/// left to the application.
fn threads(job: &Job, router: &Router) -> Result<usize> {
    let exchange = &mut job.exchange();
    let spare_cores = crowding::cores_per_rank(exchange)? / 2;
    let uses_tcp = (0..job.size()).any(|peer| router.transport_name(peer) == Some("tcp"));
    let usual = if uses_tcp { spare_cores } else { 1 };
    let wanted = job.settings().socket_threads.map_or(usual, |threads| threads as usize);
    let most = exchange.all_gather(&[wanted.min(MOST_THREADS) as u8])?.concat().into_iter().max();
    Ok(usize::from(most.unwrap_or(1)).clamp(1, MOST_THREADS))
}
