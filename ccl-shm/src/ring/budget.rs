//! Limits the memory in the data areas of one rank's elastic rings.

/// Up to this total, rings grow wherever that makes them faster.
const SPARE_BYTES: usize = 2 << 20;
/// Above this total, idle rings give their pages back. It is room for two rounds to every peer, both
/// of a collective and of sends, with the chunks that the planner picks.
const LIMIT_BYTES: usize = 8 << 20;
/// Split among the job's ranks, this is what a ring may always have in flight.
const SHARED_BYTES: usize = 4 << 20;
const MIN_SHARE: usize = 16 << 10;

pub struct Budget {
    used: usize,
    share: usize,
    was_refused: bool,
    has_grown: bool,
}

impl Budget {
    pub fn new(ranks: usize) -> Self {
        let share = (SHARED_BYTES / ranks.max(1)).max(MIN_SHARE);
        Self { used: 0, share, was_refused: false, has_grown: false }
    }

    /// The bytes that a ring may always have in flight.
    pub fn share(&self) -> usize {
        self.share
    }

    /// Counts `bytes` more, unless they are optional and none are spare.
    pub fn grant(&mut self, bytes: usize, is_optional: bool) -> bool {
        let is_refused = is_optional && self.used + bytes > SPARE_BYTES;
        self.was_refused |= is_refused;
        self.has_grown |= !is_refused;
        self.used += if is_refused { 0 } else { bytes };
        !is_refused
    }

    pub fn give_back(&mut self, bytes: usize) {
        self.used -= bytes;
    }

    pub fn is_exceeded(&self) -> bool {
        self.used > LIMIT_BYTES
    }

    /// Whether a ring has grown since this was last asked, and the limit is exceeded.
    pub fn take_overdraft(&mut self) -> bool {
        std::mem::take(&mut self.has_grown) && self.is_exceeded()
    }

    /// Whether a ring was refused memory since this was last asked.
    pub fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.was_refused)
    }
}
