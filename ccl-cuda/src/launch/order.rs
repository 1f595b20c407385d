//! Keeps one communicator's launches in order across streams and graph replays.
//!
//! A launch on the same stream as the last needs nothing. At the first change of stream there is no
//! event to wait for, so the new stream waits for the count of ended blocks in device memory. CUDA
//! cannot see such an order and warns that it may deadlock, so later launches record an event for
//! the next change. The host cannot know when a graph is replayed, so while there is one, every
//! graph and every launch waits for that event.

use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;

use ccl_core::{Error, Result};

use crate::driver::bindings::cuda;
use crate::driver::{AsStream, Device, RawStream, Stream, WordOps};
use crate::kernel::{Status, abi};
use crate::launch::chain::{Capture, Chain};
use crate::launch::context_order::ContextOrder;

/// After this many groups in a row on one stream, launches stop paying for an event.
const RECORDS_AFTER_SWITCH: u32 = 256;

pub struct Order {
    device: Device,
    status: Arc<Status>,
    /// The device's count of blocks, and what it will reach.
    counter: u64,
    blocks: u32,
    last_number: u64,
    last_stream: Option<u64>,
    /// The number of the first launch since the stream changed.
    run_start: Option<u64>,
    /// There for a while after a change of stream, and while there may be replays.
    chain: Option<Chain>,
    records_left: u32,
    /// Whether a graph may be replayed, or be running.
    may_replay: bool,
    /// The order among communicators, if the settings ask for one.
    in_context: Option<ContextOrder>,
}

impl Order {
    /// With `is_ordered`, launches also follow those of the context's other such communicators.
    pub fn new(
        device: &Device,
        status: Arc<Status>,
        counter: u64,
        is_ordered: bool,
    ) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            status,
            counter,
            blocks: 0,
            last_number: 0,
            last_stream: None,
            run_start: None,
            chain: None,
            records_left: 0,
            may_replay: false,
            in_context: is_ordered.then(|| ContextOrder::of(device)).transpose()?,
        })
    }

    /// The driver's number for `stream`, which must be of this context.
    ///
    /// # Safety
    ///
    /// The context is current, and `stream` is live and not being captured.
    #[inline]
    pub unsafe fn identify(&self, stream: RawStream) -> Result<u64> {
        let (mut id, mut context) = (0, ptr::null_mut());
        // SAFETY: passed on from the caller.
        let is_ours = unsafe {
            (cuda().cuStreamGetId)(stream, &mut id).is_ok()
                && (self.last_stream == Some(id)
                    || (cuda().cuStreamGetCtx)(stream, &mut context).is_ok()
                        && context == self.device.context())
        };
        if !is_ours {
            let remedy = format_args!("pass a stream of {:?}, in the same context", self.device);
            return Err(Error::invalid("the stream belongs to another context", remedy));
        }
        Ok(id)
    }

    /// Makes `stream`, whose number is `id`, wait for all earlier launches.
    ///
    /// # Safety
    ///
    /// As for [`Order::identify`].
    #[inline]
    pub unsafe fn begin(&mut self, stream: RawStream, id: u64) -> Result<()> {
        let previous = self.last_stream.replace(id);
        let has_switched = previous.is_some_and(|previous| previous != id);
        // Kernels compare only the low halves of numbers, so a run is kept short.
        self.run_start.take_if(|start| has_switched || self.last_number - *start >= 1 << 30);
        // SAFETY: passed on from the caller.
        unsafe {
            if has_switched || self.chain.is_some() {
                self.await_earlier(stream, has_switched)?;
            }
            self.in_context.as_ref().map_or(Ok(()), |it| it.lock().event.precede(stream))
        }
    }

    /// Like [`Order::begin`], where no launch may follow. Nothing would then keep the counter alive
    /// for `stream`, so `spare`, a stream of our own, waits for it.
    ///
    /// # Safety
    ///
    /// As for [`Order::identify`].
    pub unsafe fn begin_without_launch(&mut self, stream: RawStream, spare: &Stream) -> Result<()> {
        // SAFETY: passed on from the caller.
        let id = unsafe { self.identify(stream)? };
        if self.chain.is_none() && self.last_stream.is_some_and(|last| last != id) {
            self.chain = Some(self.chain_after_launches(spare)?);
        }
        // SAFETY: as above.
        unsafe { self.begin(stream, id) }
    }

    /// # Safety
    ///
    /// As for [`Order::identify`].
    unsafe fn await_earlier(&mut self, stream: RawStream, has_switched: bool) -> Result<()> {
        self.records_left =
            if has_switched { RECORDS_AFTER_SWITCH } else { self.records_left.saturating_sub(1) };
        let Some(chain) = &self.chain else {
            self.chain = Some(Chain::new(&self.device)?);
            // SAFETY: passed on from the caller.
            return unsafe { self.await_blocks(stream) };
        };
        if has_switched || self.may_replay {
            // SAFETY: passed on from the caller.
            unsafe { chain.event.precede(stream)? };
        }
        if self.may_replay && !chain.has_graphs() && chain.event.is_reached()? {
            self.may_replay = false;
            self.status.set_has_graphs(false);
        }
        if !self.may_replay && self.records_left == 0 {
            self.chain = None;
        }
        Ok(())
    }

    /// How launch `number`, of `blocks` blocks, reports its end. In a graph, the number is 0.
    #[inline]
    pub fn completion(&self, state: u64, number: u64, blocks: u32) -> abi::Completion {
        let (status, last_block) = (self.status.address(), self.blocks.wrapping_add(blocks));
        abi::Completion { state, status, number, previous: self.last_number, last_block, tally: 0 }
    }

    /// Counts a launch that has been made.
    #[inline]
    pub fn count(&mut self, completion: &abi::Completion) {
        if completion.number != 0 {
            (self.last_number, self.blocks) = (completion.number, completion.last_block);
            self.status
                .set_run(*self.run_start.get_or_insert(completion.number), completion.number);
        }
    }

    /// Counts a launch that has no kernel, and has `ops` report its end. It reports nothing
    /// earlier, so it is in no run with the launch before it.
    pub fn count_without_kernel(&mut self, number: u64, ops: &mut WordOps) {
        (self.last_number, self.blocks, self.run_start) =
            (number, self.blocks.wrapping_add(1), None);
        self.status.set_run(number, number);
        ops.write_32(self.counter, self.blocks);
        ops.write_64(self.status.address() + offset_of!(abi::Status, ended) as u64, number);
    }

    /// Follows the launches that came after [`Order::begin`].
    ///
    /// # Safety
    ///
    /// As for [`Order::identify`].
    #[inline]
    pub unsafe fn end(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.chain.as_ref().map_or(Ok(()), |chain| chain.event.record(stream))?;
            self.in_context.as_ref().map_or(Ok(()), |it| it.lock().event.record(stream))
        }
    }

    /// Like [`Order::begin`], in a graph. `spare` is a stream of our own.
    ///
    /// # Safety
    ///
    /// The context is current, and `capture` is that of `stream`.
    pub unsafe fn begin_captured(
        &mut self,
        stream: RawStream,
        capture: &Capture,
        spare: &Stream,
    ) -> Result<()> {
        let chain = match self.chain.take() {
            Some(chain) => chain,
            None => self.chain_after_launches(spare)?,
        };
        self.may_replay = true;
        self.status.set_has_graphs(true);
        // SAFETY: passed on from the caller.
        unsafe {
            self.chain.insert(chain).begin_captured(stream, capture)?;
            let Some(in_context) = &self.in_context else { return Ok(()) };
            // The first chain may have added the node that the second would.
            Capture::of(stream)?.map_or(Ok(()), |it| in_context.lock().begin_captured(stream, &it))
        }
    }

    /// Like [`Order::end`], in a graph.
    ///
    /// # Safety
    ///
    /// The context is current, and `stream` is live.
    pub unsafe fn end_captured(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.chain.as_mut().map_or(Ok(()), |chain| chain.end_captured(stream))?;
            self.in_context.as_ref().map_or(Ok(()), |it| it.lock().end_captured(stream))
        }
    }

    /// Whether every launch and replay so far has ended.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.status.ended() >= self.last_number && self.are_replays_over()?)
    }

    pub fn has_graphs(&self) -> bool {
        self.chain.as_ref().is_some_and(Chain::has_graphs)
    }

    fn are_replays_over(&self) -> Result<bool> {
        self.chain.as_ref().filter(|_| self.may_replay).map_or(Ok(true), |it| it.event.is_reached())
    }

    fn chain_after_launches(&self, spare: &Stream) -> Result<Chain> {
        let _entered = self.device.enter_relaxed()?;
        let chain = Chain::new(&self.device)?;
        // SAFETY: the stream is borrowed.
        unsafe {
            self.await_blocks(spare.as_raw())?;
            chain.event.record(spare.as_raw())?;
        }
        Ok(chain)
    }

    /// # Safety
    ///
    /// As for [`Order::identify`].
    unsafe fn await_blocks(&self, stream: RawStream) -> Result<()> {
        const AT_LEAST: u32 = 0;
        if self.status.ended() >= self.last_number {
            return Ok(());
        }
        // SAFETY: the counter outlives all launches, and the caller vouches for the stream.
        unsafe { (cuda().cuStreamWaitValue32)(stream, self.counter, self.blocks, AT_LEAST) }
            .or("order two streams")
    }
}
