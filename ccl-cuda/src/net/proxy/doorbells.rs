//! The words by which kernels say which queues have news, so that the proxy need not look at all.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::kernel::abi::{DOORBELL_GROUP, QUEUE_ENDS};

/// A thread's first queues ring no doorbell. Looking at them costs less than the kernel's writes.
pub const UNANNOUNCED_QUEUES: usize = 32;

/// A kernel's writes may arrive out of order, so a doorbell counts for this many turns.
pub(super) const ALERT_TURNS: u32 = 256;

/// A word for each queue, and then one for each group of queues.
pub struct Doorbells {
    words: usize,
    /// This thread's groups, and the turns for which each is still scanned.
    groups: Vec<(usize, u32)>,
    /// The worker's index of each queue.
    indices: BTreeMap<usize, usize>,
}

impl Doorbells {
    pub const BYTES: usize = 4 * (QUEUE_ENDS + QUEUE_ENDS / DOORBELL_GROUP);

    /// # Safety
    ///
    /// `words` are [`Self::BYTES`] that outlive the result, and that are only used atomically.
    pub unsafe fn new(words: *mut u8) -> Self {
        Self { words: words as usize, groups: Vec::new(), indices: BTreeMap::new() }
    }

    /// Watches queue `number`, which the worker knows as `index`. Numbers come in order.
    pub(super) fn add(&mut self, number: usize, index: usize) {
        self.indices.insert(number, index);
        if self.groups.last().is_none_or(|(group, _)| *group != number / DOORBELL_GROUP) {
            self.groups.push((number / DOORBELL_GROUP, 0));
        }
    }

    /// Calls `found` with the index of each queue that has rung.
    #[inline]
    pub(super) fn answer(&mut self, mut found: impl FnMut(usize)) {
        let words = self.words as *mut u32;
        let take = |index: usize| {
            // SAFETY: there is a word for each queue and each group.
            let word = unsafe { AtomicU32::from_ptr(words.add(index)) };
            word.load(Relaxed) != 0 && word.swap(0, Relaxed) != 0
        };
        for (group, turns) in &mut self.groups {
            *turns = if take(QUEUE_ENDS + *group) { ALERT_TURNS } else { turns.saturating_sub(1) };
            if *turns > 0 {
                let numbers = (*group * DOORBELL_GROUP..).take(DOORBELL_GROUP);
                let rung = numbers.filter(|number| take(*number));
                rung.filter_map(|number| self.indices.get(&number)).for_each(|index| found(*index));
            }
        }
    }
}
