//! The flight recorder: a rank's recent calls. An executor writes them, and any thread may read.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use spin::Once;

use crate::types::{Call, Meter, Occupancy, Side, Signature};

/// Few enough to stay in the first-level cache.
const HOST_SLOTS: usize = 64;
/// More launches than a stream can queue, so that the running call is not yet overwritten.
const STREAM_SLOTS: usize = 4096;

/// Calls that share one counter of sequence numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Series {
    Collectives,
    Sends { peer: usize },
    Receives { peer: usize },
}

impl Series {
    #[inline]
    fn of(call: &Call) -> Self {
        match call.collective.point_to_point_side() {
            Some(Side::Input) => Self::Sends { peer: call.root },
            Some(Side::Output) => Self::Receives { peer: call.root },
            None => Self::Collectives,
        }
    }

    pub(crate) fn peer(self) -> Option<usize> {
        match self {
            Self::Collectives => None,
            Self::Sends { peer } | Self::Receives { peer } => Some(peer),
        }
    }

    /// The series of the matching calls on other ranks, for this series on `rank`.
    pub(crate) fn counterpart(self, rank: usize) -> Self {
        match self {
            Self::Collectives => Self::Collectives,
            Self::Sends { .. } => Self::Receives { peer: rank },
            Self::Receives { .. } => Self::Sends { peer: rank },
        }
    }

    #[inline]
    fn index(self) -> usize {
        match self {
            Self::Collectives => 0,
            Self::Sends { peer } => 2 * peer + 1,
            Self::Receives { peer } => 2 * peer + 2,
        }
    }

    fn at(index: usize) -> Self {
        match index {
            0 => Self::Collectives,
            _ if index % 2 == 1 => Self::Sends { peer: index / 2 },
            _ => Self::Receives { peer: index / 2 - 1 },
        }
    }
}

/// Whether a series whose latest call is `latest` has reached `sequence`. The numbers wrap.
pub(crate) fn has_reached(latest: u32, sequence: u32) -> bool {
    latest.wrapping_sub(sequence).cast_signed() >= 0
}

/// One call that a rank has made. It prints as `all_reduce #7 (1024 x float, sum)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallRecord {
    /// Counts all of the rank's calls, from 1.
    pub(crate) number: u64,
    pub(crate) signature: Signature,
    pub(crate) series: Series,
    pub(crate) is_finished: bool,
    /// The thread that is blocked in the call or the stream that holds it, or 0.
    pub(crate) caller: u64,
    /// For a stream's call, its number among all launches of the process. Otherwise 0.
    pub(crate) launch: u64,
}

impl CallRecord {
    /// Whether the call has succeeded on its rank.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (self.series, self.signature) == (other.series, other.signature)
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.series {
            Series::Collectives => self.signature.fmt(f),
            Series::Sends { peer } => write!(f, "send of {} to rank {peer}", self.signature),
            Series::Receives { peer } => {
                write!(f, "receive of {} from rank {peer}", self.signature)
            }
        }
    }
}

/// A sequence lock around one record.
#[derive(Default)]
struct Slot {
    /// Twice the call's number, plus one once it has finished. 0 while the rest is written.
    stamp: AtomicU64,
    words: [AtomicU64; 5],
}

type Progress = Box<dyn Fn() -> u64 + Send + Sync>;

/// The flight recorder of one rank of one communicator: a ring buffer of its recent calls.
///
/// One thread at a time writes it, with plain stores. Readers never block that thread.
#[doc(alias("flight recorder", "FlightRecorder"))]
pub struct Journal {
    slots: Once<Box<[Slot]>>,
    posted: AtomicU64,
    /// The sequence number of each series' latest call.
    sequences: Box<[AtomicU32]>,
    caller: AtomicU64,
    has_several_callers: AtomicBool,
    progress: Once<Progress>,
    occupancy: Once<Box<dyn Fn() -> Occupancy + Send + Sync>>,
    meter: Meter,
}

impl Journal {
    /// An empty journal for a communicator of `ranks` ranks.
    pub fn new(ranks: usize) -> Self {
        Self {
            slots: Once::new(),
            posted: AtomicU64::new(0),
            sequences: (0..=2 * ranks).map(|_| AtomicU32::new(0)).collect(),
            caller: AtomicU64::new(0),
            has_several_callers: AtomicBool::new(false),
            progress: Once::new(),
            occupancy: Once::new(),
            meter: Meter::default(),
        }
    }

    /// The totals of the calls.
    #[doc(hidden)]
    #[inline]
    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// Names the thread that blocks in the calls that follow, or 0 if none does.
    #[inline]
    pub fn set_caller(&self, thread: u64) {
        let previous = self.caller.load(Relaxed);
        if previous != thread {
            self.has_several_callers.fetch_or(previous != 0, Relaxed);
            self.caller.store(thread, Relaxed);
        }
    }

    /// Records a checked call, and returns its number for [`finish`](Self::finish).
    #[inline]
    pub fn post(&self, call: &Call, signature: Signature) -> u64 {
        self.write(Series::of(call), signature, self.caller.load(Relaxed), 0)
    }

    /// Records that call `number` has succeeded.
    #[inline]
    pub fn finish(&self, number: u64) {
        let stamp = &self.slot(number).stamp;
        if stamp.load(Relaxed) == 2 * number {
            stamp.store(2 * number + 1, Relaxed);
        }
    }

    /// Tracks calls that a GPU runs in order. `progress` returns the number of the last one that
    /// has finished. Call this before the first launch.
    pub fn follow(&self, progress: impl Fn() -> u64 + Send + Sync + 'static) {
        self.slots.call_once(|| slots(STREAM_SLOTS));
        self.progress.call_once(|| Box::new(progress));
    }

    /// Lets the watchdog ask what holds those calls up on their GPU.
    #[doc(hidden)]
    pub fn follow_occupancy(&self, occupancy: impl Fn() -> Occupancy + Send + Sync + 'static) {
        self.occupancy.call_once(|| Box::new(occupancy));
    }

    pub(crate) fn occupancy(&self) -> Occupancy {
        self.occupancy.get().map(|ask| ask()).unwrap_or_default()
    }

    /// Records a checked call on `stream`, and returns its number. `launch` is above 0, and grows
    /// with each launch of the process.
    pub fn post_launch(&self, call: &Call, stream: u64, launch: u64) -> u64 {
        let series = Series::of(call);
        let signature = Signature::new(call, self.sequence(series).wrapping_add(1));
        self.write(series, signature, stream, launch)
    }

    /// The calls that are still recorded, oldest first.
    pub fn recent(&self) -> Vec<CallRecord> {
        let (posted, finished) = (self.posted(), self.finished_on_device());
        let kept = self.slots.get().map_or(0, |slots| slots.len() as u64);
        let numbers = posted.saturating_sub(kept) + 1..=posted;
        numbers.filter_map(|number| self.read(number, finished)).collect()
    }

    /// The recorded calls that have not finished, oldest first.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = CallRecord> {
        let (posted, finished) = (self.posted(), self.finished_on_device());
        let kept = self.slots.get().map_or(0, |slots| slots.len() as u64);
        let numbers = posted.saturating_sub(kept).max(finished).saturating_add(1)..=posted;
        numbers.filter_map(move |it| self.read(it, finished)).filter(|call| !call.is_finished)
    }

    /// For each series in use, the sequence number up to which all calls have finished.
    pub(crate) fn finished(&self) -> Vec<(Series, u32)> {
        let all = (0..self.sequences.len()).map(Series::at).map(|it| (it, self.sequence(it)));
        let mut finished: Vec<_> = all.filter(|(_, sequence)| *sequence != 0).collect();
        for call in self.unfinished() {
            let found = finished.binary_search_by_key(&call.series.index(), |it| it.0.index());
            if let Some((_, sequence)) = found.ok().map(|at| &mut finished[at])
                && has_reached(*sequence, call.signature.sequence())
            {
                *sequence = call.signature.sequence().wrapping_sub(1);
            }
        }
        finished
    }

    /// How many calls there have been.
    pub(crate) fn posted(&self) -> u64 {
        self.posted.load(Acquire)
    }

    /// The sequence number of the latest call of `series`.
    pub(crate) fn sequence(&self, series: Series) -> u32 {
        self.sequences.get(series.index()).map_or(0, |sequence| sequence.load(Relaxed))
    }

    /// The thread that called last, and whether it is the only one that ever has.
    pub(crate) fn caller(&self) -> (u64, bool) {
        (self.caller.load(Relaxed), !self.has_several_callers.load(Relaxed))
    }

    fn finished_on_device(&self) -> u64 {
        self.progress.get().map_or(0, |progress| progress())
    }

    #[inline]
    fn slot(&self, number: u64) -> &Slot {
        let slots = self.slots.call_once(|| slots(HOST_SLOTS));
        &slots[number as usize & (slots.len() - 1)]
    }

    #[inline]
    fn write(&self, series: Series, signature: Signature, caller: u64, launch: u64) -> u64 {
        let number = self.posted.load(Relaxed) + 1;
        let slot = self.slot(number);
        let [low, high]: [u64; 2] = bytemuck::cast(signature);
        slot.stamp.store(0, Relaxed);
        fence(Release);
        let words = [low, high, series.index() as u64, caller, launch];
        slot.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        slot.stamp.store(2 * number, Release);
        self.sequences[series.index()].store(signature.sequence(), Relaxed);
        self.posted.store(number, Release);
        number
    }

    fn read(&self, number: u64, finished: u64) -> Option<CallRecord> {
        let slot = self.slot(number);
        let before = slot.stamp.load(Acquire);
        let [low, high, series, caller, launch] = slot.words.each_ref().map(|it| it.load(Relaxed));
        fence(Acquire);
        let after = slot.stamp.load(Relaxed);
        (before / 2 == number && after / 2 == number).then(|| CallRecord {
            number,
            signature: bytemuck::cast([low, high]),
            series: Series::at(series as usize),
            is_finished: after % 2 == 1 || number <= finished,
            caller,
            launch,
        })
    }
}

fn slots(count: usize) -> Box<[Slot]> {
    (0..count).map(|_| Slot::default()).collect()
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Journal({} calls)", self.posted())
    }
}
