//! The buffers of a call in flight.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// A `Box` without its `noalias` guarantee, so that moving it leaves pointers into it valid.
pub(super) struct Owned<B>(NonNull<B>);

// SAFETY: it owns its `B`.
unsafe impl<B: Send> Send for Owned<B> {}

// SAFETY: a shared reference gives no access to the `B`.
unsafe impl<B: Send> Sync for Owned<B> {}

impl<B> Owned<B> {
    pub fn new(buffers: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(buffers))))
    }

    pub fn as_ptr(&self) -> *mut B {
        self.0.as_ptr()
    }

    /// Call this only after the call has ended.
    pub fn take(buffers: &mut Option<Self>) -> B {
        let buffers = buffers.take().expect("a call gives its buffers back only once");
        // SAFETY: the pointer came from a box, and its owner is not dropped.
        *unsafe { Box::from_raw(ManuallyDrop::new(buffers).0.as_ptr()) }
    }
}

impl<B> Drop for Owned<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
