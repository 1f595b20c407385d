//! Calls that read a communicator's statistics.

use std::ffi::{c_char, c_int, c_ulonglong};

use ccl::raw::Collective;

use crate::boundary::export;
use crate::handles::Handle;
use crate::pointers::{In, Out};
use crate::status::Failure;

export! {
    fn cclCommGetCallTotals(
        comm: Handle,
        collective: In<c_char>,
        calls: Out<c_ulonglong>,
        bytes: Out<c_ulonglong>,
        seconds: Out<f64>,
    ) {
        let collective: Collective = collective.text().unwrap_or_default().parse()?;
        let totals = comm.comm()?.joined()?.statistics()?.of(collective);
        calls.set_unless_null(totals.calls);
        bytes.set_unless_null(totals.bytes);
        seconds.set_unless_null(totals.time.as_secs_f64());
        Ok(())
    }

    fn cclCommGetWaitTimes(comm: Handle, seconds: Out<f64>, count: c_int) {
        let comm = comm.comm()?;
        let backend = comm.joined()?;
        if usize::try_from(count) != Ok(backend.size()) {
            let remedy = format_args!("pass the number of ranks, {}", backend.size());
            return Err(Failure::argument(format_args!("`count` is {count}"), remedy));
        }
        let (slots, statistics) = (seconds.slots("seconds", backend.size())?, backend.statistics()?);
        for (peer, slot) in slots.iter().enumerate() {
            slot.set(statistics.waited_for(peer).as_secs_f64());
        }
        Ok(())
    }
}
