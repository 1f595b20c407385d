//! Calls that make a communicator from another.

use std::ffi::c_int;
use std::sync::Arc;

use ccl::Canceller;

use super::init::{self, Id};
use super::non_negative;
use crate::backend::{Backend, Child, Overrides};
use crate::boundary::export;
use crate::comm::Comm;
use crate::config::{NcclConfig, Options};
use crate::group;
use crate::handles::Handle;
use crate::pointers::{In, Out, Versioned};
use crate::status::{Failure, Result};
use crate::task::Task;

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

export! {
    twice

    fn ncclCommSplit(
        parent: Handle, color: c_int, key: c_int, child: Out<Handle>, config: Versioned<NcclConfig>,
    ) {
        group::record_error(|| {
            // Other negative colours are ordinary ones, as in NCCL.
            let color = (color != NO_COLOR).then_some(color.cast_unsigned());
            make_child(parent.comm()?, child, config, move |parent, overrides| {
                Ok(parent.joined()?.split(color, key.into(), overrides)?)
            })
        })
    }

    fn ncclCommShrink(
        parent: Handle, excluded: In<c_int>, count: c_int, child: Out<Handle>,
        config: Versioned<NcclConfig>, flags: c_int,
    ) {
        group::record_error(|| {
            let parent = parent.comm()?;
            if flags & !SHRINK_ABORT != 0 {
                let remedy = "pass NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT";
                return Err(Failure::argument(format_args!("`shrinkFlags` is {flags}"), remedy));
            }
            let excluded = excluded.slice("excludeRanksList", non_negative("excludeRanksCount", count)?)?;
            let excluded = check_excluded(excluded, parent.ready()?)?;
            make_child(parent, child, config, move |parent, overrides| {
                if flags == SHRINK_ABORT {
                    parent.revoke()?;
                }
                Ok(Some(parent.joined()?.shrink_excluding(&excluded, overrides)?))
            })
        })
    }

    fn ncclCommGetUniqueId(comm: Handle, id: Out<Id>) {
        let comm = comm.comm()?;
        comm.ready()?;
        let mut settings = comm.options.settings.clone();
        // `NCCL_COMM_ID` is the address of the job's first communicator only.
        settings.comm_id = None;
        id.slot("uniqueId")?.set(Id::new(&settings)?);
        Ok(())
    }

    fn ncclCommGrow(
        parent: Handle, ranks: c_int, id: In<Id>, rank: c_int, child: Out<Handle>,
        config: Versioned<NcclConfig>,
    ) {
        if parent == Handle::NULL {
            return init::join(child, || {
                Ok((Options::from_nccl(config)?, init::builder_for(rank, ranks, id.slice("uniqueId", 1)?)?))
            });
        }
        group::record_error(|| {
            let (parent, size) = (parent.comm()?, init::job_size(ranks)?);
            let old_size = parent.ready()?.size();
            if size <= old_size {
                let problem = format_args!("the communicator has {old_size} ranks already");
                return Err(Failure::argument(problem, format_args!("ask for more than {old_size}")));
            }
            if rank != -1 {
                return Err(Failure::argument("a member keeps its rank", "pass rank -1"));
            }
            let id = if id.is_null() { None } else { Some(id.slice("uniqueId", 1)?[0].get()) };
            make_child(parent, child, config, move |parent, overrides| {
                Ok(Some(parent.joined()?.grow(size, id, overrides)?))
            })
        })
    }
}

export! {
    fn cclCommShrinkToSurvivors(parent: Handle, child: Out<Handle>) {
        group::record_error(|| {
            make_child(parent.comm()?, child, Versioned::default(), |parent, overrides| {
                parent.revoke()?;
                Ok(Some(parent.joined()?.shrink(overrides)?))
            })
        })
    }
}

/// Checks a list of other ranks, before anything is revoked for it.
fn check_excluded(ranks: &[c_int], backend: &dyn Backend) -> Result<Vec<usize>> {
    let (own, size) = (backend.rank(), backend.size());
    let remedy = format_args!("list ranks from 0 to {}, other than the caller's {own}", size - 1);
    if ranks.is_empty() {
        return Err(Failure::argument("no rank is excluded", remedy));
    }
    let other = |&rank: &c_int| {
        let valid = usize::try_from(rank).ok().filter(|&rank| rank < size && rank != own);
        valid.ok_or_else(|| Failure::argument(format_args!("rank {rank} is excluded"), remedy))
    };
    ranks.iter().map(other).collect()
}

/// Runs `make`, and stores its child in `out`. Progress and failure are reported on the parent.
fn make_child(
    parent: Arc<Comm>,
    out: Out<Handle>,
    config: Versioned<NcclConfig>,
    make: impl FnOnce(&Comm, Overrides) -> Result<Option<Child>> + Send + 'static,
) -> Result<()> {
    let slot = out.slot("newcomm")?;
    parent.ready()?;
    let options = parent.options.for_child(config)?;
    slot.set(Handle::NULL);
    group::run_tasks(vec![Task::new(parent, move |parent| {
        let Some(backend) = make(parent, Overrides::of(&options.settings))? else { return Ok(()) };
        let child = Comm::new(options, Canceller::default());
        child.join(backend);
        parent.unless_aborted(|| slot.set(Handle::open(child)))
    })])
}
