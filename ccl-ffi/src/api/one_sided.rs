//! Puts, signals and waits.

use std::ffi::{c_int, c_uint};

use ccl::raw::OneSidedCall;

use super::{data_type, non_negative};
use crate::backend::Stream;
use crate::boundary::export;
use crate::comm::Comm;
use crate::group;
use crate::handles::Handle;
use crate::pointers::In;
use crate::status::{Failure, Result};

/// `ncclWaitSignalDesc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Awaited {
    count: c_int,
    peer: c_int,
    index: c_int,
    context: c_int,
}

export! {
    twice

    fn ncclPutSignal(
        source: *const u8, count: usize, kind: c_int, peer: c_int, window: Handle, offset: usize,
        index: c_int, context: c_int, flags: c_uint, comm: Handle, stream: Stream,
    ) {
        submit(comm, stream, |comm| {
            check_flags(flags)?;
            Ok([OneSidedCall::Put {
                source,
                len: count.saturating_mul(data_type(kind)?.size()),
                peer: non_negative("peer", peer)?,
                window: comm.window(window)?.number(),
                offset,
                signal: Some(comm.options.signals.flatten(context, index)?),
            }])
        })
    }

    fn ncclSignal(
        peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: Handle, stream: Stream,
    ) {
        submit(comm, stream, |comm| {
            check_flags(flags)?;
            let signal = comm.options.signals.flatten(context, index)?;
            Ok([OneSidedCall::Signal { peer: non_negative("peer", peer)?, signal }])
        })
    }

    fn ncclWaitSignal(len: c_int, awaited: In<Awaited>, comm: Handle, stream: Stream) {
        submit(comm, stream, |comm| {
            let awaited = match non_negative("nDesc", len)? {
                0 => &[],
                len => awaited.slice("signalDescs", len)?,
            };
            awaited.iter().map(|it| it.to_call(comm)).collect::<Result<Vec<_>>>()
        })
    }
}

impl Awaited {
    fn to_call(self, comm: &Comm) -> Result<OneSidedCall> {
        let Self { count, peer, index, context } = self;
        if count < 1 {
            return Err(Failure::argument(format_args!("`opCnt` is {count}"), "pass 1 or more"));
        }
        let signal = comm.options.signals.flatten(context, index)?;
        Ok(OneSidedCall::Wait { peer: non_negative("peer", peer)?, signal, count: count as u64 })
    }
}

fn check_flags(flags: c_uint) -> Result<()> {
    match flags {
        0 => Ok(()),
        _ => Err(Failure::argument(format_args!("`flags` is {flags}"), "pass 0")),
    }
}

fn submit<C: AsRef<[OneSidedCall]>>(
    comm: Handle,
    stream: Stream,
    calls: impl FnOnce(&Comm) -> Result<C>,
) -> Result<()> {
    group::record_error(|| {
        let comm = comm.comm()?;
        let backend = comm.open()?;
        let calls = calls(&comm)?;
        for call in calls.as_ref() {
            call.check(backend.size()).map_err(|error| error.on_rank(backend.rank()))?;
        }
        group::run_one_sided(&comm, calls.as_ref(), stream)
    })
}
