//! Keeps the unfinished calls that the ring buffer has no more room for.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spin::{Mutex, Once};

use super::record::CallRecord;
use super::slot::Slot;

#[derive(Default)]
pub(super) struct Overflow {
    /// Segment `k` has 2^k slots. None ever moves, so readers need no lock.
    segments: [Once<Box<[Slot]>>; 32],
    /// Slots are numbered from 1 up to this.
    used: AtomicUsize,
    /// Only the writer locks it.
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    by_number: BTreeMap<u64, usize>,
    free: Vec<usize>,
}

impl Overflow {
    pub fn keep(&self, call: &CallRecord) {
        let places = &mut *self.places.lock();
        let used = self.used.load(Relaxed);
        let place = places.free.pop().unwrap_or(used + 1);
        self.slot(place).write(call);
        self.used.store(used.max(place), Release);
        places.by_number.insert(call.number, place);
    }

    /// Drops the calls from `first` to `last`.
    #[cold]
    pub fn release(&self, first: u64, last: u64) {
        let places = &mut *self.places.lock();
        while let Some((&number, &place)) = places.by_number.range(first..=last).next() {
            self.slot(place).clear();
            places.by_number.remove(&number);
            places.free.push(place);
        }
        if places.by_number.is_empty() {
            places.free.clear();
            self.used.store(0, Relaxed);
        }
    }

    /// The calls after `finished`, in no order.
    pub fn read(&self, finished: u64) -> impl Iterator<Item = CallRecord> {
        let slots = (1..=self.used.load(Acquire)).map(|place| self.slot(place));
        slots.filter_map(move |slot| slot.read(finished)).filter(|call| !call.is_finished)
    }

    fn slot(&self, place: usize) -> &Slot {
        let first = 1 << place.ilog2();
        &self.segments[place.ilog2() as usize].call_once(|| Slot::many(first))[place - first]
    }
}
