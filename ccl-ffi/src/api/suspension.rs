//! Giving a communicator's GPU memory back for a while.

use std::ffi::c_int;

use crate::boundary::export;
use crate::group;
use crate::handles::Handle;
use crate::pointers::Out;
use crate::status::{Failure, Result};
use crate::task::Task;

const SUSPEND_MEMORY: c_int = 1;

export! {
    twice

    /// As in NCCL, other flags ask for nothing.
    fn ncclCommSuspend(comm: Handle, flags: c_int) {
        group::record_error(|| match flags & SUSPEND_MEMORY {
            0 => comm.comm()?.ready().map(drop),
            _ => set_suspended(comm, true),
        })
    }

    fn ncclCommResume(comm: Handle) {
        group::record_error(|| set_suspended(comm, false))
    }

    fn ncclCommMemStats(comm: Handle, statistic: c_int, value: Out<u64>) {
        let (comm, slot) = (comm.comm()?, value.slot("value")?);
        let [suspendable, persistent] = comm.ready()?.device_bytes().map(|bytes| bytes as u64);
        let values = [suspendable, comm.is_suspended().into(), persistent, suspendable + persistent];
        let value = values.get(statistic as usize).ok_or_else(|| {
            Failure::argument(format_args!("{statistic} is no statistic"), "pass an ncclCommMemStat_t")
        })?;
        slot.set(*value);
        Ok(())
    }
}

fn set_suspended(comm: Handle, is_suspended: bool) -> Result<()> {
    let comm = comm.comm()?;
    comm.ready()?;
    group::check_blocking(comm.options.is_blocking)?;
    group::run_tasks(vec![Task::new(comm, move |comm| comm.set_suspended(is_suspended))])
}
