//! Places payloads in a ring's data area, and decides how much of that area is in use.

use super::{Budget, DATA_ALIGN, PAGE, RingSize};

/// An elastic ring wraps around after this many payloads, so that short ones stay on a few pages.
const PAYLOADS_PER_LAP: usize = 64;

/// The oldest and the newest payload that the consumer has not released.
#[derive(Clone, Copy)]
pub struct InFlight {
    pub oldest: usize,
    pub newest: usize,
    pub newest_len: usize,
}

pub struct DataArea {
    size: RingSize,
    /// Where the next payload goes, and the end of the space that is known to be free there.
    head: usize,
    limit: usize,
    /// No page from this offset on has been touched.
    extent: usize,
}

impl DataArea {
    pub fn new(size: RingSize) -> Self {
        let extent = if size.is_elastic() { 0 } else { size.data_bytes() };
        Self { size, head: 0, limit: extent, extent }
    }

    #[inline(always)]
    pub fn head(&self) -> usize {
        self.head
    }

    pub fn extent(&self) -> usize {
        self.extent
    }

    /// Whether `len` bytes are known to be free at the head.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.head + len <= self.limit
    }

    /// Moves the head past a payload for which there is room.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        self.head += len.next_multiple_of(DATA_ALIGN);
    }

    /// Looks for room for `len` bytes: after the newest payload, or else at the start.
    pub fn make_room(&mut self, len: usize, in_flight: Option<InFlight>, budget: &mut Budget) {
        let (len, capacity) = (len.next_multiple_of(DATA_ALIGN), self.size.data_bytes());
        if let Some(InFlight { oldest, newest, newest_len }) = in_flight {
            self.head = newest + newest_len.next_multiple_of(DATA_ALIGN);
            if newest < oldest {
                self.limit = oldest;
                return;
            }
        }
        let lap = if self.size.is_elastic() { PAYLOADS_PER_LAP * len } else { capacity };
        let (end, tail) = (self.head + len, in_flight.map_or(capacity, |it| it.oldest));
        let can_wrap = len <= tail;
        // Every link must take two messages, whatever other links hold.
        let is_second = in_flight.is_some_and(|it| it.oldest == it.newest);
        let is_optional = can_wrap || !is_second && end > budget.share();
        self.limit = self.head;
        if end <= capacity && (end <= lap || !can_wrap) && self.extend(end, is_optional, budget) {
            self.limit = self.extent.min(lap.max(end));
        } else if can_wrap && self.extend(len, false, budget) {
            (self.head, self.limit) = (0, self.extent.min(lap).min(tail));
        }
    }

    /// Returns whether the pages up to `end` may be touched.
    fn extend(&mut self, end: usize, is_optional: bool, budget: &mut Budget) -> bool {
        let more = end.next_multiple_of(PAGE).saturating_sub(self.extent);
        let is_granted = more == 0 || budget.grant(more, is_optional);
        self.extent += if is_granted { more } else { 0 };
        is_granted
    }
}
