//! Calls that query or destroy a communicator.

use std::ffi::c_int;

use super::non_negative;
use crate::backend::Backend;
use crate::boundary::export;
use crate::handles::Handle;
use crate::pointers::Out;
use crate::status::{Code, Failure, Result};
use crate::task::Task;
use crate::{comm, group};

export! {
    twice

    fn ncclCommCount(comm: Handle, count: Out<c_int>) {
        query(comm, count, "count", |backend| backend.size() as c_int)
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) {
        query(comm, rank, "rank", |backend| backend.rank() as c_int)
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<c_int>) {
        query(comm, device, "device", |backend| backend.ordinal().unwrap_or(-1))
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Out<Code>) {
        let (comm, slot) = (comm.comm()?, state.slot("asyncError")?);
        let report = |failure: Failure| failure.report("ncclCommGetAsyncError");
        slot.set(comm.state().map_or_else(report, |()| Code::Success));
        Ok(())
    }

    fn ncclCommFinalize(handle: Handle) {
        unless_null(handle, || {
            let comm = handle.comm()?;
            comm.ready()?;
            comm.finalize()?;
            group::run_tasks(vec![Task::new(comm, |comm| Ok(comm.joined()?.drain()?))])
        })
    }

    fn ncclCommDestroy(handle: Handle) {
        unless_null(handle, || {
            if handle.comm()?.is_in_progress() {
                return Err(comm::busy());
            }
            let drain = Task::new(handle.close()?, |comm| {
                // A failure has been logged, and is no reason to keep the communicator.
                if let Ok(backend) = comm.joined() && backend.drain().is_err() {
                    backend.abort();
                }
                Ok(())
            });
            group::run_tasks(vec![drain.blocking()])
        })
    }

    fn ncclCommAbort(handle: Handle) {
        unless_null(handle, || handle.close().map(|comm| comm.abort()))
    }

    fn ncclCommRevoke(handle: Handle, flags: c_int) {
        unless_null(handle, || {
            if flags != 0 {
                let problem = format_args!("`revokeFlags` is {flags}");
                return Err(Failure::argument(problem, "pass NCCL_REVOKE_DEFAULT"));
            }
            let comm = handle.comm()?;
            comm.check_not_ended()?;
            comm.revoke()
        })
    }
}

export! {
    fn cclCommParentRank(comm: Handle, rank: c_int, parent_rank: Out<c_int>) {
        let (comm, slot) = (comm.comm()?, parent_rank.slot("parentRank")?);
        let (backend, rank) = (comm.ready()?, non_negative("rank", rank)?);
        if rank >= backend.size() {
            let remedy = format_args!("pass one below {}", backend.size());
            return Err(Failure::argument(format_args!("there is no rank {rank}"), remedy));
        }
        slot.set(backend.parent_ranks().get(rank).map_or(-1, |&old| old as c_int));
        Ok(())
    }

    fn cclCommGetRecentCalls(comm: Handle, text: Out<u8>, size: usize) {
        let calls = comm.comm()?.joined()?.recent_calls();
        let Some(room) = size.checked_sub(1) else {
            return Err(Failure::argument("`size` is 0", "pass room for at least one byte"));
        };
        let lines: String = calls.iter().rev().map(|call| format!("{call}\n")).collect();
        let bytes: Vec<_> = lines.bytes().take(room).chain([0]).collect();
        text.slots("text", bytes.len())?.iter().zip(bytes).for_each(|(slot, byte)| slot.set(byte));
        Ok(())
    }
}

fn query(comm: Handle, out: Out<c_int>, name: &str, get: fn(&dyn Backend) -> c_int) -> Result<()> {
    let comm = comm.comm()?;
    out.slot(name)?.set(get(comm.ready()?));
    Ok(())
}

/// A null communicator is accepted, as by `free`.
fn unless_null(handle: Handle, end: impl FnOnce() -> Result<()>) -> Result<()> {
    if handle == Handle::NULL { Ok(()) } else { end() }
}
