//! A communicator's sticky error, shared by every thread that works for it.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;

use spin::{Mutex, Once};

use crate::types::{Error, Result};

type Watcher = Box<dyn FnOnce(&Error) + Send>;

/// A communicator's asynchronous error: its first failure. Reading it is one atomic load.
#[derive(Default)]
#[doc(alias("async error", "ncclCommGetAsyncError"))]
pub struct Health {
    failure: Once<Error>,
    watchers: Mutex<Vec<Watcher>>,
}

impl Health {
    /// The failure, if there has been one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Records `error` unless another came first, and returns the first.
    pub fn fail(&self, error: Error) -> Error {
        let failure = self.failure.call_once(|| error);
        let watchers = core::mem::take(&mut *self.watchers.lock());
        watchers.into_iter().for_each(|watcher| watcher(failure));
        failure.clone()
    }

    /// Runs `watcher` on the thread that records the failure, or now if there has been one.
    /// It must not block.
    pub fn on_failure(&self, watcher: impl FnOnce(&Error) + Send + 'static) {
        let mut watchers = self.watchers.lock();
        match self.failure.get() {
            None => watchers.push(Box::new(watcher)),
            Some(failure) => {
                drop(watchers);
                watcher(failure);
            }
        }
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Health").field(&self.failure.get()).finish()
    }
}
