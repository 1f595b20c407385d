use ccl_core::transport::MIN_LINK_DEPTH;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn any_len() -> impl Strategy<Value = usize> {
    prop_oneof![0..200usize, 0..HELD_BYTES, 0..=MAX_MESSAGE, Just(MAX_MESSAGE)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default()
    })]

    /// Each step sends a message of some length, or releases the oldest.
    #[test]
    fn messages_never_overlap_and_two_always_fit(steps in vec(prop::option::of(any_len()), 900)) {
        let (mut window, mut credit) = (Window::default(), Credit::default());
        let mut unreleased = VecDeque::<(usize, usize)>::new();
        for step in steps {
            if let Some(len) = step {
                let Some(offset) = window.place(len) else {
                    prop_assert!(unreleased.len() >= MIN_LINK_DEPTH);
                    continue;
                };
                prop_assert!(fits(offset, len) && unreleased.len() < DEPTH);
                prop_assert_eq!(Immediate::new(Some(offset), 0, 0).offset(), Some(offset));
                for &(other, other_len) in &unreleased {
                    let lies_before = other + footprint(other_len) <= offset;
                    prop_assert!(lies_before || offset + footprint(len) <= other);
                }
                window.take(offset, len);
                window.on_written();
                unreleased.push_back((offset, len));
            } else if let Some((_, len)) = unreleased.pop_front() {
                credit.release(len);
                prop_assert!(!credit.is_due() || window.on_released(credit.grant()));
            }
        }
    }
}

#[test]
fn room_is_kept_until_the_write_has_completed_too() {
    let mut window = Window::default();
    window.take(0, 8);
    assert!(window.on_released(1));
    assert_eq!(window.place(8), Some(ALIGNMENT));
    window.on_written();
    assert_eq!(window.place(8), Some(0));
}

#[test]
fn impossible_counts_and_places_are_refused() {
    let mut window = Window::default();
    window.take(0, 8);
    assert!(!window.on_released(2) && !window.on_released(u8::MAX));
    assert!(!fits(0, MAX_MESSAGE + 1) && !fits(RING_BYTES, 0) && !fits(RING_BYTES - 64, 33));
}
