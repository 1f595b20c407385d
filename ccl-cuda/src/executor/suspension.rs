//! Frees a communicator's device memory, and later puts new memory at the same addresses. It gets
//! the old contents, so graphs, unconsumed signals and sends that are not yet received all go on.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use ccl_core::{Error, ErrorKind, Exchange, Result};

use super::{Bootstrap, Executor, Launcher};
use crate::driver::{SavedMemory, Stream};
use crate::net::NetworkQueues;
use crate::p2p::NewBuffer;

#[derive(Default)]
pub(super) enum Phase {
    #[default]
    Active,
    /// Calls are refused, while earlier ones end.
    Draining,
    Suspended(Saved),
}

pub(super) struct Saved {
    memory: Vec<SavedMemory>,
    /// Each queue's position, if the network's links were closed.
    positions: Option<Vec<u32>>,
}

/// The device memory of one rank of a communicator, without the buffers that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// The bytes that a suspension frees, or has freed.
    pub suspendable: usize,
    /// The bytes that it keeps.
    pub persistent: usize,
    /// Whether the communicator is suspended.
    pub is_suspended: bool,
}

impl Launcher {
    #[inline]
    pub(super) fn check_active(&self) -> Result<()> {
        match self.phase {
            Phase::Active => Ok(()),
            _ => Err(Error::invalid("the communicator is suspended", "resume it on all ranks")),
        }
    }
}

impl Executor {
    /// What this rank holds on its GPU.
    pub fn memory_usage(&self) -> MemoryUsage {
        let Launcher { links, phase, .. } = &*self.lock();
        let (mut suspendable, mut persistent) =
            (links.symmetric.device_bytes(), self.windows.device_bytes());
        let keeps_links = matches!(phase, Phase::Suspended(Saved { positions: None, .. }));
        let pool = links.network.as_ref().map_or(0, NetworkQueues::device_bytes);
        for (bytes, is_kept) in
            [(self.workspace.bytes(), !self.workspace.can_release()), (pool, keeps_links)]
        {
            *(if is_kept { &mut persistent } else { &mut suspendable }) += bytes;
        }
        MemoryUsage { suspendable, persistent, is_suspended: matches!(phase, Phase::Suspended(_)) }
    }

    /// Whether its memory is gone. It takes no lock.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended.load(Relaxed)
    }

    /// The first step of a suspension. Later calls are refused.
    pub fn refuse_calls(&self) -> Result<()> {
        let launcher = &mut *self.lock();
        launcher.check_active()?;
        launcher.phase = Phase::Draining;
        Ok(())
    }

    /// Frees the memory. All ranks call this together.
    ///
    /// # Safety
    ///
    /// On all ranks, calls are [refused](Self::refuse_calls) and all launches have ended. No graph
    /// is replayed until the executor has resumed.
    pub unsafe fn suspend(&self, bootstrap: &impl Bootstrap) -> Result<()> {
        let _entered = self.device.enter_relaxed()?;
        let (stream, exchange) = (Stream::new(&self.device)?, &mut bootstrap.exchange());
        let Launcher { links, phase, .. } = &mut *self.lock();
        self.windows.free_retired();
        self.set_suspended(true);
        let ranges = links.symmetric.own_range(links.local_rank).into_iter();
        // SAFETY: the ranges are mapped, and no rank's kernel runs.
        let save = |(start, bytes)| unsafe { SavedMemory::new(&stream, start, bytes) };
        let memory =
            ranges.chain(self.workspace.releasable_range()).map(save).collect::<Result<_>>()?;
        let mut positions = None;
        if let Some(network) = &mut links.network {
            let reached = self.workspace.queue_positions(&stream, network.queue_numbers())?;
            positions = network.close(&reached, exchange)?.then_some(reached);
        }
        links.symmetric.release();
        self.workspace.release();
        *phase = Phase::Suspended(Saved { memory, positions });
        // Memory is freed once all ranks have unmapped it.
        exchange.all_gather(&[]).map(drop)
    }

    /// Undoes [`suspend`](Self::suspend). All ranks call this together.
    ///
    /// The inner error says that some rank has no room. All then get it, and stay suspended.
    pub fn resume(&self, bootstrap: &impl Bootstrap) -> Result<Result<()>> {
        let _entered = self.device.enter_relaxed()?;
        let (stream, exchange) = (Stream::new(&self.device)?, &mut bootstrap.exchange());
        let Launcher { links, phase, .. } = &mut *self.lock();
        let Phase::Suspended(Saved { memory, positions }) = phase else {
            return Err(Error::invalid("the communicator is not suspended", "resume it only once"));
        };
        let mut network = links.network.as_mut().zip(positions.as_ref());
        let mut allocate = || {
            self.workspace.allocate()?;
            network.as_mut().map_or(Ok(()), |it| it.0.allocate(&stream))?;
            NewBuffer::new(&self.device, &links.symmetric, links.local_rank)
        };
        let own = allocate();
        let problems =
            exchange.all_gather(own.as_ref().err().map_or("", Error::problem).as_bytes())?;
        if let Some(rank) = problems.iter().position(|problem| !problem.is_empty()) {
            self.workspace.release();
            network.into_iter().for_each(|it| it.0.release());
            let problem = String::from_utf8_lossy(&problems[rank]);
            let problem = format_args!("rank {rank} cannot get its memory back: {problem}");
            let remedy = "free memory on its GPU, and resume again on all ranks";
            return Ok(Err(Error::new(ErrorKind::Device, problem, remedy).with_peer(rank)));
        }
        let sharing = self.mapper.as_ref().map(|mapper| &*mapper.sharing);
        let peers = (&links.domain[..], sharing, self.windows.timeout);
        own?.share(&mut links.symmetric, peers, exchange)?;
        // SAFETY: the ranges are mapped again, and no rank launches before the last gather.
        memory.iter().try_for_each(|saved| unsafe { saved.restore(&stream) })?;
        if let Some((network, positions)) = network {
            let name = super::setup::domain_name(links.domain[0]);
            network.reopen(bootstrap.network(name, &self.device)?, positions)?;
        }
        exchange.all_gather(&[])?;
        *phase = Phase::Active;
        self.set_suspended(false);
        Ok(Ok(()))
    }

    /// The statistics are read under this lock.
    fn set_suspended(&self, is_suspended: bool) {
        let _no_reader = self.readout_buffer.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_suspended.store(is_suspended, Relaxed);
    }
}
