//! Thread identity.

/// A number above 0 that no other running thread has.
#[inline]
pub(crate) fn this_thread() -> u64 {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr() as u64)
}
