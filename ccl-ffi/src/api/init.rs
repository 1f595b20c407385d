//! Calls that make a communicator that has no parent.

use std::ffi::c_int;

use ccl::raw::MAX_RANKS;
use ccl::{Builder, Settings, UniqueId};

use super::non_negative;
use crate::backend::Device;
use crate::boundary::export;
use crate::comm::Comm;
use crate::config::{CclConfig, NcclConfig, Options};
use crate::handles::Handle;
use crate::pointers::{In, Out, Slot, Versioned};
use crate::status::{Code, Failure, Result};
use crate::task::Task;
use crate::{group, logger};

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id([u8; UniqueId::BYTES]);

impl Id {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self(UniqueId::with_settings(settings)?.to_bytes()))
    }

    pub fn get(self) -> UniqueId {
        UniqueId::from_bytes(self.0)
    }
}

export! {
    twice

    fn ncclGetUniqueId(id: Out<Id>) {
        id.slot("uniqueId")?.set(Id::new(&Settings::from_env()?)?);
        Ok(())
    }

    fn ncclCommInitRank(comm: Out<Handle>, ranks: c_int, id: Id, rank: c_int) {
        join(comm, || Ok((Options::from_nccl(Versioned::default())?, builder_for(rank, ranks, &[id])?)))
    }

    fn ncclCommInitRankConfig(
        comm: Out<Handle>, ranks: c_int, id: Id, rank: c_int, config: Versioned<NcclConfig>,
    ) {
        join(comm, || Ok((Options::from_nccl(config)?, builder_for(rank, ranks, &[id])?)))
    }

    fn ncclCommInitRankScalable(
        comm: Out<Handle>, ranks: c_int, rank: c_int, id_count: c_int, ids: In<Id>,
        config: Versioned<NcclConfig>,
    ) {
        join(comm, || {
            if !(1..=job_size(ranks)?).contains(&non_negative("nId", id_count)?) {
                let problem = format_args!("there are {id_count} ids for {ranks} ranks");
                return Err(Failure::argument(problem, "pass at least one, and at most one a rank"));
            }
            let ids = ids.slice("commIds", id_count as usize)?;
            Ok((Options::from_nccl(config)?, builder_for(rank, ranks, ids)?))
        })
    }

    fn ncclCommInitAll(comms: Out<Handle>, count: c_int, devices: In<c_int>) {
        group::record_error(|| {
            let size = job_size(count)?;
            let slots = comms.slots("comms", size)?;
            let mut options = Options::from_nccl(Versioned::default())?;
            options.is_blocking = true;
            let ordinals = if devices.is_null() {
                (0..count).collect()
            } else {
                devices.slice("devlist", size)?.to_vec()
            };
            let is_host = options.settings.host_device;
            let device = |ordinal| Device::numbered(non_negative("devlist", ordinal)?, is_host);
            let devices: Vec<_> = ordinals.into_iter().map(device).collect::<Result<_>>()?;
            let builders = Builder::local_with(size, options.settings.clone())?;
            start(&options, slots.into_iter().zip(builders.into_iter().zip(devices)))
        })
    }
}

export! {
    fn cclCommInitRank(
        comm: Out<Handle>, ranks: c_int, id: Id, rank: c_int, config: Versioned<CclConfig>,
    ) {
        join(comm, || Ok((Options::from_ccl(config)?, builder_for(rank, ranks, &[id])?)))
    }

    fn cclCommInitFromEnv(comm: Out<Handle>, config: Versioned<CclConfig>) {
        join(comm, || Ok((Options::from_ccl(config)?, Builder::new())))
    }
}

pub fn job_size(ranks: c_int) -> Result<usize> {
    usize::try_from(ranks).ok().filter(|size| (1..=MAX_RANKS).contains(size)).ok_or_else(|| {
        let remedy = format_args!("ask for 1 to {MAX_RANKS} ranks");
        Failure::argument(format_args!("a communicator cannot have {ranks} ranks"), remedy)
    })
}

pub fn builder_for(rank: c_int, ranks: c_int, ids: &[Id]) -> Result<Builder> {
    let size = job_size(ranks)?;
    if !(0..ranks).contains(&rank) {
        let problem = format_args!("rank {rank} is not one of the {ranks} ranks");
        return Err(Failure::argument(problem, format_args!("number them from 0 to {}", size - 1)));
    }
    let ids: Vec<_> = ids.iter().map(|id| id.get()).collect();
    Ok(Builder::new().rank(rank as usize, size).unique_ids(&ids))
}

/// Makes one rank on the current device, as `describe` says.
pub fn join(out: Out<Handle>, describe: impl FnOnce() -> Result<(Options, Builder)>) -> Result<()> {
    group::record_error(|| {
        let slot = out.slot("comm")?;
        slot.set(Handle::NULL);
        let (options, builder) = describe()?;
        let device = Device::current(options.settings.host_device)?;
        start(&options, [(slot, (builder.settings(options.settings.clone()), device))])
    })
}

/// Returns the handles before set-up starts, so that the caller can abort a set-up that waits.
fn start(
    options: &Options,
    ranks: impl IntoIterator<Item = (Slot<Handle>, (Builder, Device))>,
) -> Result<()> {
    group::check_blocking(options.is_blocking)?;
    let (mut tasks, mut handles) = (Vec::new(), Vec::new());
    for (slot, (builder, device)) in ranks {
        logger::log_version(device.ordinal());
        let comm = Comm::new(options.clone(), builder.canceller());
        let handle = Handle::open(comm.clone());
        slot.set(handle);
        handles.push((slot, handle));
        tasks.push(Task::new(comm, move |comm| {
            comm.join(device.build(builder)?);
            Ok(())
        }));
    }
    group::run_tasks(tasks).inspect_err(|failure| {
        for (slot, handle) in handles.iter().filter(|_| failure.code != Code::InProgress) {
            slot.set(Handle::NULL);
            drop(handle.close());
        }
    })
}
