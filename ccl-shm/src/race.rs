//! Finds out whether long payloads on one link are better lent than copied, by timing both.
//!
//! A cross-process read saves a copy, but pins each page. So it wins on huge pages and loses on
//! small ones, by margins that differ between machines.

use std::time::Duration;

/// Below this, two copies cost less than the system call that saves one.
pub const MIN_LENT: usize = 16 << 10;
/// Copies are at their pace only once they have been round the ring.
const COPYING_TRIAL_BYTES: usize = 3 << 20;
const LENDING_TRIAL_PAYLOADS: usize = 2;
/// The winner runs this many times as long as the loser's next trial will.
const PATIENCE: usize = 128;
/// A trial of copies loses about as much time as this many bytes take.
const MOST_TRIAL_COST: usize = 1 << 20;
/// Reading the clock would show in the time of short payloads, so copies are timed only this often.
const BYTES_PER_TIMING: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Through the ring.
    Copy,
    /// The receiver reads this process's memory.
    Lend,
}

/// Nanoseconds for each mebibyte.
pub fn pace(time: Duration, len: usize) -> u32 {
    (time.as_nanos() as u64)
        .saturating_mul(1 << 20)
        .checked_div(len as u64)
        .map_or(u32::MAX, |pace| pace.try_into().unwrap_or(u32::MAX))
}

/// The race among payloads of about one length.
#[derive(Clone, Copy)]
struct Heat {
    /// For each way, the latest paces. The best counts, since any may have been interrupted.
    paces: [[u32; 4]; 2],
    way: Way,
    is_trial: bool,
    /// Until the trial ends, or the next starts.
    bytes_left: usize,
    untimed_bytes: usize,
}

impl Heat {
    fn winner(&self) -> Way {
        let [copy, lend] = self.paces.map(|paces| paces.into_iter().min().map_or(0, u64::from));
        // In doubt it copies, which frees the sender sooner.
        if 9 * lend < 8 * copy { Way::Lend } else { Way::Copy }
    }
}

pub struct Race {
    heats: [Heat; 3],
}

impl Default for Race {
    fn default() -> Self {
        let heat = Heat {
            paces: [[u32::MAX; 4]; 2],
            way: Way::Copy,
            is_trial: false,
            bytes_left: COPYING_TRIAL_BYTES,
            untimed_bytes: 0,
        };
        Self { heats: [heat; 3] }
    }
}

/// Every length is at least [`MIN_LENT`].
impl Race {
    /// The way for the next payload.
    pub fn way(&self, len: usize) -> Way {
        self.heats[heat_of(len)].way
    }

    /// Counts a payload, and returns whether to time it if it is copied.
    pub fn count(&mut self, len: usize) -> bool {
        let heat = &mut self.heats[heat_of(len)];
        heat.bytes_left = heat.bytes_left.saturating_sub(len);
        if heat.bytes_left == 0 {
            let trial_bytes = |way| match way {
                Way::Copy => COPYING_TRIAL_BYTES,
                Way::Lend => LENDING_TRIAL_PAYLOADS * len,
            };
            let winner = heat.winner();
            let loser = if winner == Way::Copy { Way::Lend } else { Way::Copy };
            heat.is_trial = !heat.is_trial;
            (heat.way, heat.bytes_left) = match heat.is_trial {
                true => (loser, trial_bytes(loser)),
                false => (winner, PATIENCE * trial_bytes(loser).min(MOST_TRIAL_COST)),
            };
        }
        heat.untimed_bytes = heat.untimed_bytes.saturating_add(len);
        heat.untimed_bytes >= BYTES_PER_TIMING
    }

    /// `pace` is what a payload has cost both ends.
    pub fn record(&mut self, len: usize, way: Way, pace: u32) {
        let heat = &mut self.heats[heat_of(len)];
        heat.paces[way as usize].rotate_right(1);
        heat.paces[way as usize][0] = pace;
        heat.untimed_bytes = 0;
        if !heat.is_trial {
            heat.way = heat.winner();
        }
    }
}

/// Each heat spans a factor of four, and the last has all that is longer.
#[inline]
fn heat_of(len: usize) -> usize {
    ((len / MIN_LENT).max(1).ilog2() as usize / 2).min(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 128 << 10;

    /// How many of 10,000 payloads take each way, when the ways have these paces.
    fn shares(race: &mut Race, paces: [u32; 2]) -> [usize; 2] {
        let mut shares = [0; 2];
        for _ in 0..10_000 {
            let way = race.way(LEN);
            if race.count(LEN) {
                race.record(LEN, way, paces[way as usize]);
            }
            shares[way as usize] += 1;
        }
        shares
    }

    #[test]
    fn the_quicker_way_takes_over_whenever_the_machine_changes() {
        let mut race = Race::default();
        for (paces, winner) in [([80, 200], 0), ([80, 50], 1), ([30, 50], 0), ([400, 50], 1)] {
            let shares = shares(&mut race, paces);
            assert!(shares[winner] > 9_000, "{paces:?} gave {shares:?}");
        }
    }
}
