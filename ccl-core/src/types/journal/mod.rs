//! The flight recorder: a rank's recent calls. An executor writes them, and any thread may read.

mod overflow;
mod rare;
mod record;
mod rooted;
mod slot;
#[cfg(test)]
mod tests;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use spin::{Mutex, Once};

use self::overflow::Overflow;
use self::rare::RareCalls;
pub use self::rare::{ChildCall, ReplayWait};
pub use self::record::CallRecord;
pub(crate) use self::record::{Series, has_reached};
use self::rooted::RootedHistory;
use self::slot::Slot;
use crate::types::{Call, Meter, Occupancy, OneSidedCall, Signature};

/// Few enough to stay in the first-level cache.
const HOST_SLOTS: usize = 64;
/// More launches than a stream can queue, so that only large groups overflow.
const STREAM_SLOTS: usize = 4096;

type Progress = Box<dyn Fn() -> u64 + Send + Sync>;

/// The flight recorder of one rank of one communicator: a ring buffer of its recent calls, and all
/// older ones that have not finished.
///
/// One thread at a time posts calls, with plain stores. Readers never block that thread.
#[doc(alias("flight recorder", "FlightRecorder"))]
pub struct Journal {
    slots: Once<Box<[Slot]>>,
    posted: AtomicU64,
    /// What `progress` last said to the writer.
    known_finished: AtomicU64,
    /// The sequence number of each series' latest call.
    sequences: Box<[AtomicU32]>,
    caller: AtomicU64,
    has_several_callers: AtomicBool,
    has_graphs: AtomicBool,
    progress: Once<Progress>,
    occupancy: Once<Box<dyn Fn() -> Occupancy + Send + Sync>>,
    meter: Meter,
    rooted: RootedHistory,
    overflow: Box<Overflow>,
    rare: Box<Mutex<RareCalls>>,
}

impl Journal {
    /// An empty journal for a communicator of `ranks` ranks.
    pub fn new(ranks: usize) -> Self {
        Self {
            slots: Once::new(),
            posted: AtomicU64::new(0),
            known_finished: AtomicU64::new(0),
            sequences: (0..=3 * ranks).map(|_| AtomicU32::new(0)).collect(),
            caller: AtomicU64::new(0),
            has_several_callers: AtomicBool::new(false),
            has_graphs: AtomicBool::new(false),
            progress: Once::new(),
            occupancy: Once::new(),
            meter: Meter::default(),
            rooted: RootedHistory::default(),
            overflow: Box::default(),
            rare: Box::default(),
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
        if call.collective.is_rooted() {
            self.rooted.add(signature);
        }
        self.write(Series::of(call), signature, self.caller.load(Relaxed), 0)
    }

    /// Records that call `number` has succeeded.
    #[inline]
    pub fn finish(&self, number: u64) {
        if !self.slot(number).finish(number) {
            self.overflow.release(number, number);
        }
    }

    /// Tracks calls that a GPU runs in order. `progress` returns the number of the last one that
    /// has finished. Call this before the first launch.
    pub fn follow(&self, progress: impl Fn() -> u64 + Send + Sync + 'static) {
        self.slots.call_once(|| Slot::many(STREAM_SLOTS));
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

    /// The same for a one-sided call.
    #[doc(hidden)]
    pub fn post_one_sided(&self, call: &OneSidedCall, stream: u64, launch: u64) -> u64 {
        let series = Series::OneSided { peer: call.peer() };
        self.write(series, Signature::of_one_sided(call), stream, launch)
    }

    /// Records that thread `caller` blocks in `call`, until [`end_child`](Self::end_child). Any
    /// thread may do this, for one call at a time.
    #[doc(hidden)]
    pub fn start_child(&self, call: ChildCall<'_>, caller: u64) {
        self.rare.lock().start_child(call, self.posted(), caller);
    }

    #[doc(hidden)]
    pub fn end_child(&self, has_succeeded: bool) {
        self.rare.lock().end_child(has_succeeded);
    }

    /// Records that a graph has captured a call.
    #[doc(hidden)]
    #[inline]
    pub fn note_graph(&self) {
        self.has_graphs.store(true, Relaxed);
    }

    /// If so, launches may have other sequence numbers on other ranks, since a rank may replay what
    /// its peers launch.
    pub(crate) fn has_graphs(&self) -> bool {
        self.has_graphs.load(Relaxed)
    }

    /// Records all that graphs' replays wait for now. Any thread may do this.
    #[doc(hidden)]
    pub fn set_replay_waits(&self, waits: impl Iterator<Item = ReplayWait>) {
        self.note_graph();
        let number = self.finished_on_device();
        self.rare.lock().set_replays(waits, number);
    }

    /// The calls that are still recorded, oldest first.
    pub fn recent(&self) -> Vec<CallRecord> {
        let mut calls = self.posted_after(0, self.finished_on_device());
        let rare = self.rare.lock();
        calls.extend(rare.ended.iter().chain(&rare.replays).chain(&rare.child));
        drop(rare);
        calls.sort_by_key(|call| call.number);
        calls
    }

    /// The calls that have not ended, oldest first.
    pub(crate) fn unfinished(&self) -> Vec<CallRecord> {
        let finished = self.finished_on_device();
        let mut calls = self.posted_after(finished, finished);
        calls.retain(|call| !call.is_finished);
        let rare = self.rare.lock();
        calls.extend(rare.replays.iter().chain(&rare.child));
        drop(rare);
        calls.sort_by_key(|call| call.number);
        calls
    }

    /// For each series in use, the sequence number up to which all calls have finished.
    pub(crate) fn finished(&self) -> Vec<(Series, u32)> {
        let all = (0..self.sequences.len()).map(Series::at).map(|it| (it, self.sequence(it)));
        let mut finished: Vec<_> = all.filter(|(_, sequence)| *sequence != 0).collect();
        for call in self.unfinished().iter().filter(|call| !call.is_replay()) {
            let found = finished.binary_search_by_key(&call.series.index(), |it| it.0.index());
            if let Some((_, sequence)) = found.ok().map(|at| &mut finished[at])
                && has_reached(*sequence, call.signature.sequence())
            {
                *sequence = call.signature.sequence().wrapping_sub(1);
            }
        }
        finished.extend(self.rare.lock().sequences.iter().map(|(series, it)| (*series, *it)));
        finished
    }

    /// The rooted collective with this sequence number, even if it has left the ring buffer.
    pub(crate) fn rooted(&self, sequence: u32) -> Option<Signature> {
        self.rooted.find(sequence)
    }

    /// The ranks that take no part in the latest split, shrink or grow, in order.
    pub(crate) fn excluded(&self) -> Vec<usize> {
        self.rare.lock().excluded.clone()
    }

    /// The ranks that replays wait for, in order, or `None` if there have been no graphs.
    pub(crate) fn awaited_by_replays(&self) -> Option<Vec<usize>> {
        self.has_graphs().then(|| self.rare.lock().awaited.clone())
    }

    /// How many calls there have been.
    pub(crate) fn posted(&self) -> u64 {
        self.posted.load(Acquire)
    }

    /// The sequence number of the latest call of `series`.
    pub(crate) fn sequence(&self, series: Series) -> u32 {
        match self.sequences.get(series.index()) {
            Some(sequence) => sequence.load(Relaxed),
            None => self.rare.lock().sequences.get(&series).copied().unwrap_or(0),
        }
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
        let slots = self.slots.call_once(|| Slot::many(HOST_SLOTS));
        &slots[number as usize & (slots.len() - 1)]
    }

    #[inline]
    fn write(&self, series: Series, signature: Signature, caller: u64, launch: u64) -> u64 {
        let number = self.posted.load(Relaxed) + 1;
        let slot = self.slot(number);
        if slot.is_open(self.known_finished.load(Relaxed)) {
            self.save(slot);
        }
        slot.write(&CallRecord { number, signature, series, is_finished: false, caller, launch });
        self.sequences[series.index()].store(signature.sequence(), Relaxed);
        self.posted.store(number, Release);
        number
    }

    /// Moves the call in `slot` to the overflow, unless the GPU has finished it.
    #[cold]
    fn save(&self, slot: &Slot) {
        let finished = self.finished_on_device();
        if self.known_finished.load(Relaxed) < finished {
            self.known_finished.store(finished, Relaxed);
            self.overflow.release(0, finished);
        }
        if let Some(call) = slot.read(finished).filter(|call| !call.is_finished) {
            self.overflow.keep(&call);
            // A reader that finds the slot taken then finds the call in the overflow.
            fence(Release);
        }
    }

    /// The ring buffer's calls after number `skipped` and the overflow's, oldest first.
    fn posted_after(&self, skipped: u64, finished: u64) -> Vec<CallRecord> {
        let (posted, kept) = (self.posted(), self.slots.get().map_or(0, |it| it.len() as u64));
        let numbers = posted.saturating_sub(kept).max(skipped).saturating_add(1)..=posted;
        let read = |number| self.slot(number).read(finished).filter(|it| it.number == number);
        let mut calls: Vec<_> = numbers.filter_map(read).collect();
        fence(Acquire);
        calls.extend(self.overflow.read(finished));
        calls.sort_by_key(|call| call.number);
        calls.dedup_by_key(|call| call.number);
        calls
    }
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Journal({} calls)", self.posted())
    }
}
