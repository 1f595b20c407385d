//! Finds the quickest way to send large payloads on one link, by timing them.
//!
//! No way is best everywhere. Between cores that share a cache, ordinary stores are twice as quick
//! as streaming ones, and between chiplets or sockets five times slower. A cross-process read saves
//! a copy, but pins each page. The system may also move a rank at any time.

use std::time::Duration;

/// Shorter payloads are always written with ordinary stores.
pub const MIN_RACED: usize = 2 << 10;
/// Below this, two copies cost less than the system call that saves one.
const MIN_REMOTE: usize = 16 << 10;
/// A losing way is tried again once the winner has had this many times as long as that try takes.
const PATIENCE: u64 = 64;
/// A way that seems slower than this many times the winner may have met an interruption.
const MOST_CREDIBLE_RATIO: u64 = 6;
/// Reading the clock would show in the time of short payloads, so the winner is timed only this often.
const BYTES_PER_TIMING: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Through the ring, with ordinary stores.
    Cached,
    /// Through the ring, with stores that bypass the cache.
    Streamed,
    /// The receiver reads this process's memory.
    Remote,
}

/// Nanoseconds for each mebibyte.
pub fn pace(time: Duration, len: usize) -> u32 {
    (time.as_nanos() as u64)
        .saturating_mul(1 << 20)
        .checked_div(len as u64)
        .map_or(u32::MAX, |pace| pace.try_into().unwrap_or(u32::MAX))
}

#[derive(Clone, Copy, Default)]
struct Runner {
    /// The last two paces. One alone may have been interrupted.
    paces: [u32; 2],
    /// Payloads since its last turn.
    rested: u64,
    /// Whether it has not run for a while before the payload that is to be timed.
    is_cold: bool,
}

/// The race among payloads of about one length.
#[derive(Clone, Copy, Default)]
struct Heat {
    runners: [Runner; 3],
    untimed_bytes: usize,
}

impl Heat {
    /// What a payload costs both ends, in units of a pace. A way that is still to be timed wins.
    fn cost(&self, way: Way, is_one_way: bool) -> u64 {
        let [last, before] = self.runners[way as usize].paces;
        let pace = u64::from(last.min(before));
        match way {
            // The receiver copies about as quickly, and at the same time unless it sends too.
            Way::Cached => pace * if is_one_way { 2 } else { 4 },
            // Here the receiver is the slower, as it reads from memory.
            Way::Streamed => pace * if is_one_way { 3 } else { 5 },
            Way::Remote => pace * 2,
        }
    }
}

#[derive(Default)]
pub struct Race {
    heats: [Heat; 4],
}

/// What to do with the next payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    pub way: Way,
    pub is_timed: bool,
}

impl Race {
    /// `len` is at least [`MIN_RACED`]. `is_one_way` says that this rank only sends for now.
    pub fn turn(&self, len: usize, may_lend: bool, is_one_way: bool) -> Turn {
        let heat = &self.heats[heat_of(len)];
        let ways = [Way::Cached, Way::Streamed, Way::Remote];
        let ways = &ways[..if may_lend && len >= MIN_REMOTE { 3 } else { 2 }];
        let costs = ways.iter().map(|&way| (heat.cost(way, is_one_way), way));
        let (least, winner) = costs.clone().min_by_key(|it| it.0).unwrap_or((0, Way::Cached));
        let is_due = |&(cost, way): &(u64, Way)| {
            let cost = cost.min(MOST_CREDIBLE_RATIO * least);
            way != winner && heat.runners[way as usize].rested * least > PATIENCE * cost
        };
        match costs.clone().find(is_due) {
            Some((_, way)) => Turn { way, is_timed: true },
            None => Turn {
                way: winner,
                is_timed: least == 0 || heat.untimed_bytes + len >= BYTES_PER_TIMING,
            },
        }
    }

    /// Whether streaming stores have beaten ordinary ones.
    #[inline]
    pub fn streams(&self, len: usize) -> bool {
        let heat = &self.heats[heat_of(len)];
        (1..heat.cost(Way::Cached, false)).contains(&heat.cost(Way::Streamed, false))
    }

    /// Counts a payload for which it was the turn of `way`.
    pub fn count(&mut self, len: usize, way: Way) {
        let heat = &mut self.heats[heat_of(len)];
        heat.runners.iter_mut().for_each(|runner| runner.rested = (runner.rested + 1).min(1 << 20));
        let runner = &mut heat.runners[way as usize];
        runner.is_cold = std::mem::take(&mut runner.rested) > PATIENCE / 2;
        heat.untimed_bytes = heat.untimed_bytes.saturating_add(len);
    }

    pub fn record(&mut self, len: usize, way: Way, pace: u32) {
        let heat = &mut self.heats[heat_of(len)];
        let Runner { paces, is_cold, .. } = &mut heat.runners[way as usize];
        // Cold page tables can double a time. If the way is slow after all, it soon loses again.
        *paces = [(pace >> u32::from(std::mem::take(is_cold))).max(1), paces[0]];
        heat.untimed_bytes = 0;
    }
}

/// Each heat spans a factor of four, and the last has all that is longer.
#[inline]
fn heat_of(len: usize) -> usize {
    ((len / MIN_RACED).max(1).ilog2() as usize / 2).min(3)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 128 << 10;

    /// How many of 2,000 payloads take each way, when the ways have these paces.
    fn shares(race: &mut Race, paces: [u32; 3], may_lend: bool) -> [usize; 3] {
        let mut shares = [0; 3];
        for _ in 0..2000 {
            let Turn { way, is_timed } = race.turn(LEN, may_lend, false);
            race.count(LEN, way);
            if is_timed {
                race.record(LEN, way, paces[way as usize]);
            }
            shares[way as usize] += 1;
        }
        shares
    }

    #[test]
    fn the_quickest_way_takes_over_whenever_the_machine_changes() {
        let mut race = Race::default();
        for (paces, winner) in
            [([40, 70, 200], 0), ([400, 60, 200], 1), ([400, 90, 50], 2), ([40, 70, 200], 0)]
        {
            let shares = shares(&mut race, paces, true);
            assert!(shares[winner] > 1500, "{paces:?} gave {shares:?}");
            assert_eq!(race.streams(LEN), paces[1] < paces[0]);
        }
    }

    #[test]
    fn a_refused_loan_is_not_offered_again() {
        assert_eq!(shares(&mut Race::default(), [400, 400, 1], false)[2], 0);
    }
}
