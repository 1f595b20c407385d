//! Reads the kernels' statistics and trace records. It makes CUDA calls, which may block behind a
//! kernel that waits, so no thread that handles failures uses it.

use std::mem::offset_of;
use std::sync::PoisonError;
use std::time::Duration;

use bytemuck::Pod;
use ccl_core::{Activity, Error, Meter, Result, Span, Statistics};

use crate::driver::{AsStream, HostMemory, Stream};
use crate::executor::Executor;
use crate::kernel::Grid;
use crate::kernel::abi::{self, TRACE_RECORDS, record_kind};

/// The pinned memory that copies go through, so that the driver need not stage them.
pub(super) const BUFFER_BYTES: usize = 64 << 10;
/// The clocks of a GPU and its host drift apart by less than one part in this many.
const DRIFT: u64 = 10_000;
const FIRST_CLOCK_READINGS: usize = 8;

/// A reader of one executor's statistics.
pub struct Readout<'a> {
    executor: &'a Executor,
    stream: Stream,
    trace: Option<Trace>,
}

struct Trace {
    /// The number of the next record to read.
    next: u32,
    /// The host's clock minus the GPU's, wrapping, and the host's time when that was found.
    offset: (u64, u64),
    /// The latest launch and the latest wait, on the GPU's clock. Later records may extend them.
    launch: Option<abi::TraceRecord>,
    wait: Option<abi::TraceRecord>,
}

impl Executor {
    /// Starts to read the statistics.
    pub fn readout(&self) -> Result<Readout<'_>> {
        Ok(Readout { executor: self, stream: Stream::new(&self.device)?, trace: None })
    }
}

impl Readout<'_> {
    /// The totals of all launches and replays so far.
    pub fn statistics(&self) -> Result<Statistics> {
        let Executor { workspace, tallies, rank, ranks, .. } = self.executor;
        let counted = self.read(workspace.state() + abi::TALLIES_OFFSET as u64, tallies.used())?;
        let mut statistics = tallies.total(&counted);
        for (peer, waited) in self.read::<u64>(workspace.waits(), *ranks)?.into_iter().enumerate() {
            // Blocks that wait for each other name their own rank.
            if waited > 0 && peer != *rank {
                statistics.add_wait(peer, Duration::from_nanos(waited));
            }
        }
        Ok(statistics)
    }

    /// Has the kernels record while `meter` does, and passes their new records on to it.
    pub fn follow_trace(&mut self, meter: &Meter) -> Result<()> {
        let is_on = meter.tracer.is_on();
        self.trace = match self.trace.take() {
            Some(trace) if is_on => Some(self.continue_trace(trace, meter)?),
            None if is_on => Some(self.start_trace(meter)?),
            Some(_) => self.set_tracing(false).map(|()| None)?,
            None => None,
        };
        Ok(())
    }

    fn start_trace(&self, meter: &Meter) -> Result<Trace> {
        let mut offset = self.read_clock(meter, None)?;
        for _ in 1..FIRST_CLOCK_READINGS {
            offset = self.read_clock(meter, Some(offset))?;
        }
        let next = self.traced()?;
        self.set_tracing(true)?;
        Ok(Trace { next, offset, launch: None, wait: None })
    }

    fn continue_trace(&self, mut trace: Trace, meter: &Meter) -> Result<Trace> {
        let Executor { workspace, tallies, rank, .. } = self.executor;
        let end = self.traced()?;
        // This also gives kernels the time to fill the records that they have just taken.
        trace.offset = self.read_clock(meter, Some(trace.offset))?;
        // Half the ring is left to the kernels, which write on meanwhile.
        if end.wrapping_sub(trace.next) as usize > TRACE_RECORDS / 2 {
            meter.tracer.note_loss();
            trace.next = end.wrapping_sub(TRACE_RECORDS as u32 / 2);
        }
        let kinds = tallies.kinds();
        let emit = |record: abi::TraceRecord| {
            let abi::TraceRecord { signature, subject, .. } = record;
            let activity = match (record.kind, kinds.get(subject as usize)) {
                (record_kind::WAIT, _) if subject as usize == *rank => return,
                (record_kind::WAIT, _) => Activity::Wait { peer: subject },
                (record_kind::MESSAGES, _) | (_, None) => Activity::Messages,
                (_, Some(&collective)) => Activity::Call { collective, signature, peer: None },
            };
            let [start, end] = [record.start, record.end].map(|it| it.wrapping_add(trace.offset.0));
            meter.tracer.record(Span { start, end, activity });
        };
        let is_quiet = trace.next == end;
        while trace.next != end {
            let first = trace.next as usize % TRACE_RECORDS;
            let count = (end.wrapping_sub(trace.next) as usize).min(TRACE_RECORDS - first);
            let at = abi::TRACE_OFFSET + first * size_of::<abi::TraceRecord>();
            for record in self.read::<abi::TraceRecord>(workspace.state() + at as u64, count)? {
                let is_wait = record.kind == record_kind::WAIT;
                let latest = if is_wait { &mut trace.wait } else { &mut trace.launch };
                extend(latest, record).map(emit);
            }
            trace.next = trace.next.wrapping_add(count as u32);
        }
        // A span that goes on would otherwise be held back beyond the end of the recording.
        trace.wait.take_if(|it| is_quiet || it.end - it.start > HELD_NANOSECONDS).map(emit);
        trace.launch.take_if(|it| is_quiet && it.kind != record_kind::PRELUDE).map(emit);
        Ok(trace)
    }

    /// The host sees the GPU's time only after a delay, so the least offset is the best.
    fn read_clock(&self, meter: &Meter, known: Option<(u64, u64)>) -> Result<(u64, u64)> {
        let (gpu, now) = self.with_buffer(|buffer| {
            let _entered = self.executor.device.enter_relaxed()?;
            let (arguments, grid) =
                (abi::ReadClock { target: buffer.address() }, Grid::new(1, abi::WARP));
            // SAFETY: the buffer is locked until the kernel has ended, and the stream is ours.
            unsafe { self.executor.kernels.launch(&arguments, grid, self.stream.as_raw())? };
            self.stream.synchronize()?;
            // SAFETY: the buffer starts at a page, and the kernel has written it.
            Ok((unsafe { buffer.as_ptr().cast::<u64>().read() }, meter.now()))
        })?;
        let offset = now.wrapping_sub(gpu);
        let bound = known.map(|(known, then)| known.wrapping_add((now - then) / DRIFT));
        Ok((bound.filter(|it| offset.wrapping_sub(*it).cast_signed() > 0).unwrap_or(offset), now))
    }

    fn traced(&self) -> Result<u32> {
        let at = self.executor.workspace.state() + offset_of!(abi::State, traced) as u64;
        Ok(self.read(at, 1)?[0])
    }

    fn set_tracing(&self, is_on: bool) -> Result<()> {
        let at = self.executor.workspace.state() + offset_of!(abi::State, is_traced) as u64;
        // SAFETY: the buffer is locked and starts at a page, and kernels only read the target.
        self.with_buffer(|buffer| unsafe {
            buffer.as_ptr().cast::<u32>().write(is_on.into());
            self.stream.copy(at, buffer.address(), size_of::<u32>())
        })
    }

    /// `count` items of the workspace.
    fn read<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>> {
        let mut items = vec![T::zeroed(); count];
        let parts = bytemuck::cast_slice_mut::<T, u8>(&mut items).chunks_mut(BUFFER_BYTES);
        for (part, from) in parts.zip((address..).step_by(BUFFER_BYTES)) {
            // SAFETY: the buffer is locked and no shorter than the part, and any bits are a `T`.
            self.with_buffer(|buffer| unsafe {
                self.stream.copy(buffer.address(), from, part.len())?;
                buffer.as_ptr().copy_to_nonoverlapping(part.as_mut_ptr(), part.len());
                Ok(())
            })?;
        }
        Ok(items)
    }

    fn with_buffer<T>(&self, work: impl FnOnce(&HostMemory) -> Result<T>) -> Result<T> {
        let buffer = self.executor.readout_buffer.lock().unwrap_or_else(PoisonError::into_inner);
        if self.executor.is_suspended() {
            return Err(Error::invalid("the communicator is suspended", "resume it first"));
        }
        work(&buffer)
    }
}

/// A longer wait is passed on in pieces.
const HELD_NANOSECONDS: u64 = 50_000_000;

/// Joins `record` to `latest` if they are parts of one launch or wait. Otherwise it takes the
/// place of `latest`, which is returned.
fn extend(
    latest: &mut Option<abi::TraceRecord>,
    record: abi::TraceRecord,
) -> Option<abi::TraceRecord> {
    let continues = |latest: &&mut abi::TraceRecord| match latest.kind {
        _ if latest.subject != record.subject => false,
        record_kind::PRELUDE => true,
        record_kind::WAIT => record.start <= latest.end,
        _ => record.start < latest.end,
    };
    let Some(joined) = latest.as_mut().filter(continues) else { return latest.replace(record) };
    (joined.end, joined.kind) = (joined.end.max(record.end), record.kind);
    None
}
