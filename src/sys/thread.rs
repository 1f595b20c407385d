//! Thread identity.

/// The name of the thread that receives puts. It never makes a call of the program's.
pub(crate) const ONE_SIDED_THREAD: &str = "ccl-one-sided";
/// The same holds for the thread that watches an elastic job's lobby.
pub(crate) const LOBBY_THREAD: &str = "ccl-lobby";

/// A number above 0 that no other running thread has.
#[inline]
pub(crate) fn this_thread() -> u64 {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr() as u64)
}
