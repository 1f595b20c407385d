//! Keeps control sockets out of forked children.
//!
//! Peers learn of a rank's death when its sockets close, which a child that held copies would
//! prevent. Python's data loaders fork such children all the time.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::libc;

/// One bit for each descriptor below Linux's default ceiling. A child can take no lock.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that a forked child finds replaced by an inert one.
pub(super) struct Private<T: AsFd>(T);

impl<T: AsFd> Private<T> {
    pub fn new(owner: T) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let this = Self(owner);
        if let Some((word, bit)) = this.position() {
            WORDS_USED.fetch_max(word + 1, Relaxed);
            PRIVATE[word].fetch_or(bit, Relaxed);
        }
        this
    }

    fn position(&self) -> Option<(usize, u64)> {
        let descriptor = self.0.as_fd().as_raw_fd() as usize;
        (descriptor / 64 < PRIVATE.len()).then_some((descriptor / 64, 1 << (descriptor % 64)))
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.position() {
            PRIVATE[word].fetch_and(!bit, Relaxed);
        }
    }
}

/// Replaces each descriptor instead of closing it, so that its number is not given out again.
extern "C" fn in_child() {
    // SAFETY: the call takes no pointer.
    let inert = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
    for (index, word) in PRIVATE[..WORDS_USED.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: a marked descriptor belongs to a `Private`, which the child never uses.
            unsafe { libc::dup3(inert, (index * 64 + bit) as i32, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: it was opened above, and nothing else refers to it.
    unsafe { libc::close(inert) };
}
