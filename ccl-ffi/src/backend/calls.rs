//! Calls whose arguments came from C, and have been checked one by one.

use std::ffi::c_void;

use ccl::Scalar;
use ccl::raw::{Call, Collective, MAX_GROUP_CALLS, OneSidedCall, RawBuffers};

use crate::pointers::Address;
use crate::status::{Failure, Result};

/// `cudaStream_t`.
pub type Stream = *mut c_void;

/// `cudaEvent_t`.
pub type Event = *mut c_void;

/// What a pre-multiplied sum multiplies by.
#[derive(Clone, Copy)]
pub enum Factor {
    Value(Scalar),
    At(Address),
}

/// Calls on one communicator that start together. C keeps their buffers, scalars and streams valid
/// until they are complete.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub entries: &'a [(Call, RawBuffers)],
    /// For each entry, null or where its factor is on the GPU. Empty if all would be null.
    pub scalars: &'a [*const u8],
    /// The streams that the entries name, each once.
    pub streams: &'a [Stream],
    /// Whether there are collectives, and all of them ask for `NCCL_CTA_POLICY_ZERO`.
    pub zero_ctas: bool,
    /// To be recorded when the calls are next to launch. There may be no entries.
    pub launch_event: Option<Event>,
}

impl Calls<'_> {
    /// ccl rejects unmatched sends to self too, but NCCL has a different result code for them.
    #[inline]
    pub fn check_sends_to_self(&self, rank: usize) -> Result<()> {
        let to_self = |kind| {
            let calls = self.entries.iter().map(|(call, _)| call);
            let calls = calls.filter(move |call| call.collective == kind && call.root == rank);
            calls.map(|call| (call.data_type, &call.counts))
        };
        if to_self(Collective::Send).eq(to_self(Collective::Receive)) {
            return Ok(());
        }
        Err(Failure::usage(
            format_args!("rank {rank}'s sends to itself do not match its receives from itself"),
            "put each in one group with its partner, with equal count and type",
        ))
    }
}

/// [`Calls`] that wait for the end of a group.
#[derive(Default)]
pub struct Batch {
    entries: Vec<(Call, RawBuffers)>,
    scalars: Vec<*const u8>,
    streams: Vec<Stream>,
    /// Puts and signals, which start before the entries.
    pub puts: Vec<OneSidedCall>,
    /// Waits for signals, which start after them.
    pub waits: Vec<OneSidedCall>,
    /// `None` until the first collective. Sends and receives differ among ranks, so have no say.
    zero_ctas: Option<bool>,
    launch_event: Option<Event>,
}

// SAFETY: buffers and streams belong to no thread.
unsafe impl Send for Batch {}

impl Batch {
    #[inline]
    pub fn extend(&mut self, more: Calls) -> Result<()> {
        self.check_room(more.entries.len())?;
        if more.launch_event.is_some_and(|event| self.launch_event.replace(event).is_some()) {
            let problem = "the group has two launchCompletionEvents on one communicator";
            return Err(Failure::usage(problem, "pass one with only one of its calls"));
        }
        if !more.scalars.is_empty() || !self.scalars.is_empty() {
            self.scalars.resize(self.entries.len(), std::ptr::null());
            self.scalars.extend(more.scalars);
            self.scalars.resize(self.entries.len() + more.entries.len(), std::ptr::null());
        }
        if more.entries.iter().any(|(call, _)| !call.collective.is_point_to_point()) {
            *self.zero_ctas.get_or_insert(true) &= more.zero_ctas;
        }
        self.entries.extend_from_slice(more.entries);
        more.streams.iter().for_each(|&stream| self.add_stream(stream));
        Ok(())
    }

    pub fn extend_one_sided(&mut self, more: &[OneSidedCall], stream: Stream) -> Result<()> {
        self.check_room(more.len())?;
        for &call in more {
            if call.is_wait() { &mut self.waits } else { &mut self.puts }.push(call);
        }
        self.add_stream(stream);
        Ok(())
    }

    #[inline]
    fn check_room(&self, more: usize) -> Result<()> {
        if self.entries.len() + self.puts.len() + self.waits.len() + more > MAX_GROUP_CALLS {
            let remedy = format_args!("split it into groups of at most {MAX_GROUP_CALLS}");
            return Err(Failure::usage("the group has too many calls on one communicator", remedy));
        }
        Ok(())
    }

    #[inline]
    fn add_stream(&mut self, stream: Stream) {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
    }

    #[inline]
    pub fn has_one_sided(&self) -> bool {
        !self.puts.is_empty() || !self.waits.is_empty()
    }

    #[inline]
    pub fn calls(&self) -> Calls<'_> {
        Calls {
            entries: &self.entries,
            scalars: &self.scalars,
            streams: &self.streams,
            zero_ctas: self.zero_ctas == Some(true),
            launch_event: self.launch_event,
        }
    }
}
