//! What a job keeps of the communicators that are being made from it.

use std::sync::{Arc, Mutex, Weak};

use ccl_core::{Error, Health};

use crate::bootstrap::runtime::control_thread;
use crate::sys::lock;

#[derive(Default)]
pub struct Children {
    /// The splits, shrinks and grows that an abort must cancel.
    attempts: Mutex<Vec<Weak<Health>>>,
    /// Locked while a child is made. True once `shrink` has replaced this communicator.
    pub has_shrunk: Mutex<bool>,
}

impl Children {
    /// Registers a new attempt, which [`cancel`](Self::cancel) fails.
    pub fn start_attempt(&self) -> Arc<Health> {
        let attempt = Arc::default();
        let mut attempts = lock(&self.attempts);
        attempts.retain(|attempt| attempt.strong_count() > 0);
        attempts.push(Arc::downgrade(&attempt));
        attempt
    }

    pub fn cancel(&self, error: &Error) {
        let attempts = std::mem::take(&mut *lock(&self.attempts));
        attempts.iter().filter_map(Weak::upgrade).for_each(|it| _ = it.fail(error.clone()));
        control_thread::wake();
    }
}
