//! The random numbers of ccl's tests, simulator and benchmarks.

/// Output number `index`, from 0, of the SplitMix64 generator seeded with `seed`.
///
/// Every rank and process computes the same values, in any order. They are not fit for secrets.
#[inline]
pub const fn split_mix64(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::split_mix64;

    #[test]
    fn seed_zero_gives_the_standard_sequence() {
        let expected = [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4, 0x06c4_5d18_8009_454f];
        assert_eq!([0, 1, 2].map(|index| split_mix64(0, index)), expected);
    }
}
