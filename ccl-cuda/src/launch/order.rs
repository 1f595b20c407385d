//! Keeps one communicator's launches in order across streams and graph replays.
//!
//! Ordinary launches count their blocks in device memory, so a launch on another stream can wait
//! for a value, and a launch on the same stream needs nothing. The host cannot know when a graph is
//! replayed, so while there is one, every graph and every launch waits for an event and records it.

use std::sync::{Arc, Weak};
use std::{ptr, slice};

use ccl_core::{Error, Result};

use crate::driver::bindings::{Handle, cuda};
use crate::driver::{AsStream, Device, Event, RawStream, Stream};
use crate::kernel::{Status, abi};

/// The graph that a stream is being captured into.
pub struct Capture {
    id: u64,
    graph: Handle,
    /// The nodes that the stream's next one will follow.
    frontier: Vec<Handle>,
}

impl Capture {
    /// # Safety
    ///
    /// The context is current, and `stream` is live.
    #[inline]
    pub unsafe fn of(stream: RawStream) -> Result<Option<Self>> {
        const ACTIVE: u32 = 1;
        let (mut state, mut id, mut graph) = (0, 0, ptr::null_mut());
        let (mut nodes, mut count) = (ptr::null(), 0);
        // SAFETY: passed on from the caller.
        unsafe {
            let ask = cuda().cuStreamGetCaptureInfo;
            ask(stream, &mut state, &mut id, &mut graph, &mut nodes, &mut count)
        }
        .or("use the stream")
        .map_err(|error| Error::invalid(error.problem(), "pass a stream of this GPU"))?;
        if state > ACTIVE {
            return Err(Error::invalid(
                "the stream's capture has failed",
                "end it, and start anew",
            ));
        }
        // SAFETY: the driver's list lasts until the next call on the stream.
        let frontier = || unsafe { slice::from_raw_parts(nodes, count) }.to_vec();
        let capture = || Self { id, graph, frontier: if count > 0 { frontier() } else { vec![] } };
        Ok((state == ACTIVE).then(capture))
    }
}

struct Graph {
    capture: u64,
    /// Alive as long as the graph, or any executable made from it.
    token: Weak<()>,
    /// The last launch in it, and the node after that, which records the event.
    tail: Option<[usize; 2]>,
}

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
    /// There as long as a graph may be replayed, or be running.
    event: Option<Event>,
    graphs: Vec<Graph>,
}

impl Order {
    pub fn new(device: &Device, status: Arc<Status>, counter: u64) -> Self {
        Self {
            device: device.clone(),
            status,
            counter,
            blocks: 0,
            last_number: 0,
            last_stream: None,
            run_start: None,
            event: None,
            graphs: Vec::new(),
        }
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
        let has_switched = self.last_stream.replace(id) != Some(id);
        // Kernels compare only the low halves of numbers, so a run is kept short.
        self.run_start.take_if(|start| has_switched || self.last_number - *start >= 1 << 30);
        // SAFETY: passed on from the caller.
        unsafe {
            if let Some(event) = &self.event {
                event.precede(stream)?;
                if !self.has_graphs() && self.are_replays_over()? {
                    self.event = None;
                    self.status.set_has_graphs(false);
                }
            } else if has_switched {
                self.await_blocks(stream)?;
            }
        }
        Ok(())
    }

    /// How launch `number`, of `blocks` blocks, reports its end. In a graph, the number is 0.
    #[inline]
    pub fn completion(&self, state: u64, number: u64, blocks: u32) -> abi::Completion {
        let (status, last_block) = (self.status.address(), self.blocks.wrapping_add(blocks).into());
        abi::Completion { state, status, number, previous: self.last_number, last_block }
    }

    /// Counts a launch that has been made.
    #[inline]
    pub fn count(&mut self, completion: &abi::Completion) {
        if completion.number != 0 {
            (self.last_number, self.blocks) = (completion.number, completion.last_block as u32);
            self.status
                .set_run(*self.run_start.get_or_insert(completion.number), completion.number);
        }
    }

    /// Follows the launches that came after [`Order::begin`].
    ///
    /// # Safety
    ///
    /// As for [`Order::identify`].
    #[inline]
    pub unsafe fn end(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.event.as_ref().map_or(Ok(()), |event| unsafe { event.record(stream) })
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
        const AT_EACH_REPLAY: u32 = 1;
        if let Some(graph) = self.graphs.iter().find(|graph| graph.capture == capture.id) {
            let last = graph.tail.map(|[last, _]| last as Handle);
            let Some(last) = last.filter(|last| !capture.frontier.contains(last)) else {
                return Ok(());
            };
            // SAFETY: the node is in the stream's graph.
            return unsafe { (cuda().cuStreamUpdateCaptureDependencies)(stream, &last, 1, 0) }
                .or("order the graph's calls");
        }
        let event = match self.event.take() {
            Some(event) => event,
            None => self.event_after_launches(spare)?,
        };
        let event = self.event.insert(event).handle();
        self.graphs.retain(|graph| graph.token.strong_count() > 0);
        // SAFETY: the graph is being captured, so it is live.
        let token = unsafe { attach_token(capture.graph)? };
        self.status.set_has_graphs(true);
        self.graphs.push(Graph { capture: capture.id, token, tail: None });
        // SAFETY: passed on from the caller.
        unsafe { (cuda().cuStreamWaitEvent)(stream, event, AT_EACH_REPLAY) }.or("order the graph")
    }

    /// Like [`Order::end`], in a graph. Its one record of the event moves behind each new launch.
    ///
    /// # Safety
    ///
    /// The context is current, and `stream` is live.
    pub unsafe fn end_captured(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        let Some(Capture { id, graph, frontier }) = (unsafe { Capture::of(stream)? }) else {
            return Ok(());
        };
        let known = self.graphs.iter_mut().find(|graph| graph.capture == id);
        let (Some(known), Some(event), &[last]) = (known, &self.event, &frontier[..]) else {
            return Ok(());
        };
        let (mut record, action) = (ptr::null_mut(), "order the graph");
        // SAFETY: all nodes are in this graph, which may be changed while it is captured.
        unsafe {
            if let Some(tail) = known.tail {
                record = tail[1] as Handle;
                (cuda().cuGraphRemoveDependencies)(graph, &(tail[0] as _), &record, 1)
                    .or(action)?;
                (cuda().cuGraphAddDependencies)(graph, &last, &record, 1).or(action)?;
            } else {
                let add = cuda().cuGraphAddEventRecordNode;
                add(&mut record, graph, &last, 1, event.handle()).or(action)?;
            }
        }
        known.tail = Some([last as usize, record as usize]);
        Ok(())
    }

    /// Whether every launch and replay so far has ended.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.status.ended() >= self.last_number && self.are_replays_over()?)
    }

    pub fn has_graphs(&self) -> bool {
        self.graphs.iter().any(|graph| graph.token.strong_count() > 0)
    }

    fn are_replays_over(&self) -> Result<bool> {
        self.event.as_ref().map_or(Ok(true), Event::is_reached)
    }

    fn event_after_launches(&self, spare: &Stream) -> Result<Event> {
        let _entered = self.device.enter_relaxed()?;
        let event = Event::new(&self.device)?;
        // SAFETY: the stream is borrowed.
        unsafe {
            self.await_blocks(spare.as_raw())?;
            event.record(spare.as_raw())?;
        }
        Ok(event)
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

/// # Safety
///
/// `graph` is live.
unsafe fn attach_token(graph: Handle) -> Result<Weak<()>> {
    const WITHOUT_SYNCHRONISING: u32 = 1;
    const MOVE: u32 = 1;
    unsafe extern "C" fn release(token: Handle) {
        // SAFETY: the driver calls this once, with the pointer from `into_raw` below.
        drop(unsafe { Arc::from_raw(token.cast::<()>()) });
    }
    let token = Arc::new(());
    let (weak, mut object) = (Arc::downgrade(&token), ptr::null_mut());
    let raw = Arc::into_raw(token).cast_mut().cast();
    // SAFETY: the object owns the token, and the graph takes over the one reference to it.
    unsafe {
        (cuda().cuUserObjectCreate)(&mut object, raw, release, 1, WITHOUT_SYNCHRONISING)
            .or("tie the communicator to the graph")?;
        (cuda().cuGraphRetainUserObject)(graph, object, 1, MOVE)
            .or("tie the communicator to the graph")?;
    }
    Ok(weak)
}
