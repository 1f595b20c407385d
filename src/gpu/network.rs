//! Opens the transports that a GPU's proxy threads use.

use std::sync::Arc;

use ccl_core::transport::{LinkClass, LinkCost, MIN_MESSAGE_LIMIT};
use ccl_core::{Error, Exchange, Proximity, Result, Router};
use ccl_cuda::{Device, Network, Threads};

use crate::bootstrap::Job;
use crate::machine::{NearNics, cores, cores_near};
use crate::sys::{Heap, bind_to_cores};
use crate::transports::{self, Gpu};

/// A link to a peer has no more queues than this, and each belongs to one thread.
const MAX_THREADS: usize = 4;
/// What a direct link takes where its transport leaves the figures of sockets in place.
const DIRECT_LATENCY_NS: u32 = 3_000;
const DIRECT_OVERHEAD_NS: u32 = 1_000;

/// All ranks call this together.
pub(super) fn connect(job: &Job, domain: [u8; 16], device: &Device) -> Result<Network> {
    let gpu = Gpu { bus_id: device.bus_id(), domain, init_thread: thread_setup(device) };
    let open = || transports::connect(job, &Heap::default(), Some(&gpu));
    let (router, topology) = open()?;
    let cores = cores::cores_per_rank(&mut job.exchange())?;
    let (threads, cost) = agree(job, &router, cores, topology.across())?;
    let level = job.settings().gpudirect_level;
    let tries_gpudirect = [level > Proximity::SameCard, suits_gpudirect(job, &router, &gpu.bus_id)];
    let mut routers = vec![router];
    while routers.len() < threads {
        routers.push(open()?.0);
    }
    let threads = Threads { init: gpu.init_thread, have_own_cores: cores > threads };
    Ok(Network { routers, cost, tries_gpudirect, threads })
}

/// Threads that drive a NIC run near it, and so near the GPU. Plugins need a current context, and
/// their CUDA calls must not break a graph that the program is capturing.
pub(super) fn thread_setup(device: &Device) -> Arc<dyn Fn() + Send + Sync> {
    let (cores, device) = (cores_near(&device.bus_id()), device.clone());
    Arc::new(move || {
        bind_to_cores(&cores);
        std::mem::forget(device.enter_relaxed());
    })
}

/// For a transport without direct links, which does not say which NIC it uses. Across a host
/// bridge, a NIC often reads a GPU more slowly than it reads host memory.
fn suits_gpudirect(job: &Job, router: &Router, bus_id: &str) -> bool {
    let level = job.settings().gpudirect_level;
    let has_near_nic = || !NearNics::find(Some(bus_id), level).within_level.is_empty();
    let copies = |peer: &usize| router.direct(*peer).is_none();
    (0..job.size())
        .filter(copies)
        .filter_map(|peer| router.transport_name(peer))
        .any(|name| name != "tcp")
        && (level == Proximity::OtherNode || has_near_nic())
}

/// The number of proxy threads, and what the slowest link costs through them.
///
/// TCP copies on the calling thread, so one thread cannot fill a fast network. Half the cores are
/// left to the application.
fn agree(
    job: &Job,
    router: &Router,
    cores: usize,
    mut cost: LinkCost,
) -> Result<(usize, LinkCost)> {
    let peers = || (0..job.size()).filter(|peer| router.transport_name(*peer).is_some());
    let uses_tcp = peers().any(|peer| router.transport_name(peer) == Some("tcp"));
    let usual = if uses_tcp { cores / 2 } else { 1 };
    let threads = job.settings().socket_threads.map_or(usual, |threads| threads as usize);
    let limits = || peers().map(|peer| router.direct(peer).map(|it| it.max_message));
    let longest = limits().flatten().min().unwrap_or(usize::MAX);
    let copies = usize::from(limits().any(|limit| limit.is_none()));
    let own = [threads, longest, copies].map(|it| it.min(u32::MAX as usize) as u32);

    let (mut threads, mut longest, mut copies) = (1, u32::MAX, false);
    for (rank, bytes) in job.exchange().all_gather(bytemuck::bytes_of(&own))?.iter().enumerate() {
        let theirs: [u32; 3] = bytemuck::try_pod_read_unaligned(bytes)
            .map_err(|_| Error::garbled(rank, "a description of its proxy"))?;
        threads = threads.max(theirs[0]).min(MAX_THREADS as u32);
        longest = longest.min(theirs[1]);
        copies |= theirs[2] != 0;
    }
    if copies {
        let best = cost.best_message.max(MIN_MESSAGE_LIMIT as u32);
        cost.max_message = cost.max_message.min(best).min(longest);
        cost.bytes_per_us = cost.bytes_per_us.saturating_mul(threads);
        cost.stripes = cost.stripes.max(threads as u8);
    } else {
        cost.max_message = longest;
        cost.overhead_ns = cost.overhead_ns.min(DIRECT_OVERHEAD_NS);
        if cost.latency_ns == LinkCost::typical(LinkClass::Network).latency_ns {
            cost.latency_ns = DIRECT_LATENCY_NS;
        }
    }
    cost.best_message = cost.max_message;
    Ok((threads as usize, cost))
}
