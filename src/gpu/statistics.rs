//! Gets the kernels' statistics to the program, and to `ccl status` and `ccl trace`.

use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use ccl_core::{Result, Statistics};
use ccl_cuda::Readout;

use super::{GpuCommunicator, Shared};
use crate::sys::lock;

const READ_INTERVAL: Duration = Duration::from_millis(10);

impl GpuCommunicator {
    /// This rank's calls, bytes, time and waits so far, with those of graphs' replays. It copies
    /// them from the GPU, so a launch's time is there once it has ended.
    pub fn statistics(&self) -> Result<Statistics> {
        let shared = &*self.shared;
        let published =
            shared.executor.readout().and_then(|readout| publish(shared, &readout).map(drop));
        published.map_err(|it| it.in_call("statistics").on_rank(self.rank()))?;
        Ok(shared.job.meter().statistics())
    }

    /// Sets the name that `ccl status` and `ccl trace` show. It is cut to 256 bytes.
    pub fn set_name(&self, name: &str) {
        self.shared.job.meter().set_name(name);
    }
}

/// A thread that reads the GPU while somebody outside the process is asking. Its CUDA calls may
/// block, which the fault monitor and the control thread must not.
#[derive(Default)]
pub(super) struct StatisticsReader<'scope>(Option<ScopedJoinHandle<'scope, ()>>);

impl<'scope> StatisticsReader<'scope> {
    /// Starts the thread if it is needed. It ends once `is_closed` is set.
    pub fn start_if_wanted(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        shared: &'scope Shared,
        is_closed: &'scope AtomicBool,
    ) {
        if shared.job.meter().is_wanted() && self.0.as_ref().is_none_or(|it| it.is_finished()) {
            // After an error the figures only grow old. The calls themselves report it.
            let run = move || drop(read_while_wanted(shared, is_closed));
            self.0 =
                thread::Builder::new().name("ccl-statistics".into()).spawn_scoped(scope, run).ok();
        }
    }
}

/// No other thread publishes until the result is dropped.
pub(super) fn publish<'a>(shared: &'a Shared, readout: &Readout<'_>) -> Result<MutexGuard<'a, ()>> {
    let (one_reader, meter) = (lock(&shared.reading), shared.job.meter());
    let is_suspended = shared.executor.is_suspended();
    meter.publish(if is_suspended { meter.statistics() } else { readout.statistics()? });
    Ok(one_reader)
}

fn read_while_wanted(shared: &Shared, is_closed: &AtomicBool) -> Result<()> {
    let (meter, mut readout) = (shared.job.meter(), shared.executor.readout()?);
    while !is_closed.load(Relaxed) {
        let is_last = !meter.is_wanted();
        drop(publish(shared, &readout)?);
        readout.follow_trace(meter)?;
        if is_last {
            break;
        }
        thread::sleep(READ_INTERVAL);
    }
    Ok(())
}
