//! Orders launches on any streams and in graphs by one event, which each waits for and then records.
//!
//! A graph does so once for each replay, and orders its own launches by edges.

use std::sync::{Arc, Weak};
use std::{ptr, slice};

use ccl_core::{Error, Result};

use crate::driver::bindings::{Handle, cuda};
use crate::driver::{Device, Event, RawStream};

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

pub struct Chain {
    pub event: Event,
    graphs: Vec<Graph>,
}

impl Chain {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { event: Event::new(device)?, graphs: Vec::new() })
    }

    pub fn has_graphs(&self) -> bool {
        self.graphs.iter().any(|graph| graph.token.strong_count() > 0)
    }

    /// Makes the next launch on `stream` wait for all earlier ones, in each replay.
    ///
    /// # Safety
    ///
    /// The context is current, and `capture` is that of `stream`.
    pub unsafe fn begin_captured(&mut self, stream: RawStream, capture: &Capture) -> Result<()> {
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
        self.graphs.retain(|graph| graph.token.strong_count() > 0);
        // SAFETY: the graph is being captured, so it is live.
        let token = unsafe { attach_token(capture.graph)? };
        self.graphs.push(Graph { capture: capture.id, token, tail: None });
        // SAFETY: passed on from the caller.
        unsafe { (cuda().cuStreamWaitEvent)(stream, self.event.handle(), AT_EACH_REPLAY) }
            .or("order the graph")
    }

    /// Moves the graph's one record of the event behind the launch that has just been captured.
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
        let (Some(known), &[last]) = (known, &frontier[..]) else {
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
                add(&mut record, graph, &last, 1, self.event.handle()).or(action)?;
            }
        }
        known.tail = Some([last as usize, record as usize]);
        Ok(())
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
