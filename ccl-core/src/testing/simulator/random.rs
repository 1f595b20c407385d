//! The one source of chance: SplitMix64.

use core::time::Duration;

#[derive(Default)]
pub struct Random(u64);

/// A hash of two numbers.
pub fn mix(a: u64, b: u64) -> u64 {
    let mut bits = a.rotate_left(32).wrapping_add(b).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl Random {
    /// Each `stream` of a seed is independent of the others.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(mix(seed, stream))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(0, self.0)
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
