//! The simulator's only source of randomness.

use core::time::Duration;

use crate::testing::split_mix64;

#[derive(Default)]
pub struct Random {
    seed: u64,
    draws: u64,
}

/// A hash of two numbers.
pub fn mix(a: u64, b: u64) -> u64 {
    split_mix64(a.rotate_left(32).wrapping_add(b), 0)
}

impl Random {
    /// Each `stream` of a seed is independent of the others.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self { seed: mix(seed, stream), draws: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.draws += 1;
        split_mix64(self.seed, self.draws)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit.max(1) as u64) as usize
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Below `limit`, and as likely to be near a thousandth of it as near a half.
    pub fn spread(&mut self, limit: usize) -> usize {
        let shift = self.below(11);
        self.below(limit >> shift)
    }

    /// The same for a time.
    pub fn time(&mut self, limit: Duration) -> Duration {
        Duration::from_nanos(self.spread(limit.as_nanos() as usize) as u64)
    }
}
