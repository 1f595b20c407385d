//! A rank's record of its calls and waits, which it keeps only while somebody asks for one.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use spin::Mutex;

use crate::types::{Collective, Signature};

/// The most spans that a rank records.
pub const MAX_SPANS: usize = 1 << 20;
/// How long a recording waits for its reader, in nanoseconds.
const KEPT: u64 = 15_000_000_000;

/// What a rank did during a [`Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Activity {
    /// A call, or the first of a GPU's launch. `peer` is that of a send or a receive.
    Call {
        collective: Collective,
        signature: Signature,
        peer: Option<u32>,
    },
    /// A GPU's launch of sends and receives.
    Messages,
    Wait {
        peer: u32,
    },
}

/// A stretch of a rank's time, in nanoseconds of its clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    pub activity: Activity,
}

/// A part of a recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TracePage {
    /// The spans that were asked for.
    pub spans: Vec<Span>,
    /// Whether later ones have been recorded.
    pub has_more: bool,
    /// Whether some did not fit.
    pub has_overflowed: bool,
}

#[derive(Default)]
struct Recording {
    id: u64,
    start: u64,
    end: u64,
    expiry: u64,
    capacity: usize,
    spans: Vec<Span>,
    has_overflowed: bool,
    /// The reader's latest round, and the spans that it got.
    round: u32,
    page: Range<usize>,
}

/// Records spans for a limited time, and forgets them if their reader goes away.
#[derive(Default)]
pub struct Tracer {
    is_on: AtomicBool,
    recording: Mutex<Option<Recording>>,
}

impl Tracer {
    /// Whether [`record`](Self::record) has any use for a span.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Keeps the part of `span` that lies within the recording.
    pub fn record(&self, span: Span) {
        if !self.is_on() {
            return;
        }
        let Some(recording) = &mut *self.recording.lock() else { return };
        let (start, end) = (span.start.max(recording.start), span.end.min(recording.end));
        if start > end {
            return;
        }
        if recording.spans.len() < recording.capacity {
            recording.spans.push(Span { start, end, ..span });
        } else {
            recording.has_overflowed = true;
            self.is_on.store(false, Relaxed);
        }
    }

    /// Notes that spans were lost on their way here.
    pub fn note_loss(&self) {
        self.recording.lock().iter_mut().for_each(|recording| recording.has_overflowed = true);
    }

    /// Replaces any other recording. Where memory is short, the new one overflows at once.
    pub(crate) fn start(&self, id: u64, start: u64, nanoseconds: u64, capacity: usize) {
        let (mut spans, capacity) = (Vec::new(), capacity.min(MAX_SPANS));
        let capacity = spans.try_reserve_exact(capacity).map_or(0, |()| capacity);
        let (end, expiry) = (start.saturating_add(nanoseconds), start.saturating_add(KEPT));
        let recording = Recording { id, start, end, expiry, capacity, spans, ..Default::default() };
        let _replaced = self.recording.lock().replace(recording);
        self.is_on.store(true, Relaxed);
    }

    pub(crate) fn has(&self, id: u64) -> bool {
        self.recording.lock().as_ref().is_some_and(|recording| recording.id == id)
    }

    pub(crate) fn stop(&self, id: u64) {
        if self.has(id) {
            self.is_on.store(false, Relaxed);
        }
    }

    /// Up to `count` further spans of recording `id`. Within a `round`, they start at the same one.
    pub(crate) fn page(&self, id: u64, round: u32, count: usize, now: u64) -> Option<TracePage> {
        let mut recording = self.recording.lock();
        let it = recording.as_mut().filter(|it| it.id == id)?;
        if core::mem::replace(&mut it.round, round) != round {
            it.page = it.page.end..it.spans.len().min(it.page.end + count);
        }
        it.expiry = now.saturating_add(KEPT);
        let (spans, has_more) = (it.spans[it.page.clone()].to_vec(), it.page.end < it.spans.len());
        Some(TracePage { spans, has_more, has_overflowed: it.has_overflowed })
    }

    /// Frees a recording that nobody has read for long.
    pub(crate) fn expire(&self, now: u64) {
        let expired = self.recording.lock().take_if(|recording| recording.expiry <= now);
        if expired.is_some() {
            self.is_on.store(false, Relaxed);
        }
    }
}
