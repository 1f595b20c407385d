//! Keeps sockets out of forked children.
//!
//! Peers learn of a rank's death when its sockets close, which a child that held copies would
//! prevent. Python's data loaders fork such children all the time.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::libc;

/// One bit for each descriptor below Linux's default ceiling. A forked child cannot take a lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that a forked child finds replaced by an inert one. Linux has no `O_CLOFORK`.
pub struct CloseOnFork<T> {
    // Declared first, so that the bit is cleared before the descriptor's number is free again.
    mark: Option<Mark>,
    inner: T,
}

impl<T: AsFd> CloseOnFork<T> {
    /// Marks the descriptor that `inner` owns.
    pub fn new(inner: T) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let descriptor = inner.as_fd().as_raw_fd() as usize;
        let mark = Mark { word: descriptor / 64, bit: 1 << (descriptor % 64) };
        if let Some(word) = MARKED.get(mark.word) {
            WORDS_USED.fetch_max(mark.word + 1, Relaxed);
            word.fetch_or(mark.bit, Relaxed);
        }
        Self { mark: Some(mark), inner }
    }

    /// Lets forked children inherit the descriptor, and keeps this type.
    pub fn inherit(&mut self) {
        self.mark = None;
    }

    /// Lets forked children inherit the descriptor again.
    pub fn into_inner(self) -> T {
        self.inner
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// One descriptor's bit in [`MARKED`].
struct Mark {
    word: usize,
    bit: u64,
}

impl Drop for Mark {
    fn drop(&mut self) {
        if let Some(word) = MARKED.get(self.word) {
            word.fetch_and(!self.bit, Relaxed);
        }
    }
}

/// Replaces each descriptor instead of closing it, so that its number is not given out again.
extern "C" fn in_child() {
    // SAFETY: the call takes no pointer.
    let inert = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
    for (index, word) in MARKED[..WORDS_USED.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: a marked descriptor belongs to a `CloseOnFork`, which the child never uses.
            unsafe { libc::dup3(inert, (index * 64 + bit) as i32, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: it was opened above, and nothing else refers to it.
    unsafe { libc::close(inert) };
}
