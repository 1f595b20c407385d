//! Takes memory back from the elastic rings that a rank has used least recently.

use crate::link::Link;
use crate::ring::Budget;

/// A ring that has been idle while so much went through others yields its memory to any that wants
/// it. Faulting that memory in again takes little time beside these bytes.
const STALE_BYTES: u64 = 64 << 20;

pub struct Reclaimer {
    pub budget: Budget,
    /// The bytes sent on all links, which serve as the clock.
    sent: u64,
    last_sweep: u64,
}

impl Reclaimer {
    pub fn new(ranks: usize) -> Self {
        Self { budget: Budget::new(ranks), sent: 0, last_sweep: 0 }
    }

    /// Counts a message, and returns the time for [`Link::last_used`].
    #[inline(always)]
    pub fn count_sent(&mut self, len: usize) -> u64 {
        self.sent += len as u64;
        self.sent
    }

    /// To be called after a ring has asked the budget for memory.
    pub fn run(&mut self, links: &mut [Link]) {
        if self.budget.take_refusal() && self.sent - self.last_sweep >= STALE_BYTES {
            let stale = links.iter_mut().filter(|link| link.last_used <= self.last_sweep);
            stale.for_each(|link| link.outgoing.ring.trim(&mut self.budget));
            self.last_sweep = self.sent;
        }
        if self.budget.take_overdraft() {
            let mut by_age: Vec<_> =
                links.iter_mut().filter(|link| link.outgoing.ring.can_shrink()).collect();
            by_age.sort_unstable_by_key(|link| link.last_used);
            for link in by_age {
                if self.budget.is_exceeded() {
                    link.outgoing.ring.trim(&mut self.budget);
                }
            }
        }
    }
}
