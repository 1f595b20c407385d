//! A sequence lock around one record.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, fence};

use super::record::{CallRecord, Series};

#[derive(Default)]
pub(super) struct Slot {
    /// Twice the call's number, plus one once it has finished. 0 while the rest is written.
    stamp: AtomicU64,
    words: [AtomicU64; 5],
}

impl Slot {
    pub fn many(count: usize) -> Box<[Self]> {
        (0..count).map(|_| Self::default()).collect()
    }

    #[inline]
    pub fn write(&self, call: &CallRecord) {
        let [low, high]: [u64; 2] = bytemuck::cast(call.signature);
        self.clear();
        fence(Release);
        let words = [low, high, call.series.index() as u64, call.caller, call.launch];
        self.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.stamp.store(2 * call.number, Release);
    }

    #[inline]
    pub fn clear(&self) {
        self.stamp.store(0, Relaxed);
    }

    /// For the writer. Whether it holds a call after `finished` that has not been marked.
    #[inline]
    pub fn is_open(&self, finished: u64) -> bool {
        let stamp = self.stamp.load(Relaxed);
        stamp.is_multiple_of(2) && stamp / 2 > finished
    }

    /// Returns `false` if it no longer holds call `number`.
    #[inline]
    pub fn finish(&self, number: u64) -> bool {
        let is_here = self.stamp.load(Relaxed) == 2 * number;
        if is_here {
            self.stamp.store(2 * number + 1, Relaxed);
        }
        is_here
    }

    /// Calls up to `finished` count as finished, marked or not.
    pub fn read(&self, finished: u64) -> Option<CallRecord> {
        let number = self.stamp.load(Acquire) / 2;
        let [low, high, series, caller, launch] = self.words.each_ref().map(|it| it.load(Relaxed));
        fence(Acquire);
        let after = self.stamp.load(Relaxed);
        (number != 0 && after / 2 == number).then(|| CallRecord {
            number,
            signature: bytemuck::cast([low, high]),
            series: Series::at(series as usize),
            is_finished: after % 2 == 1 || number <= finished,
            caller,
            launch,
        })
    }
}
