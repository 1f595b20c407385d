//! The values that C holds as `ncclComm_t`.
//!
//! A handle is a number that is never reused, and not an address. So a stale or corrupt one is
//! rejected, and one thread can abort a communicator while another is in a call on it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use crate::comm::Comm;
use crate::status::{Failure, Result};

static COMMS: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

/// Identifies a communicator, a registration or a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);

    /// Looks like an aligned address, for clients that keep flags in a pointer's spare bits.
    pub fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x0cc1_0000_0000);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }

    /// For a window that kernels read through its handle.
    pub fn at(address: usize) -> Self {
        Self(address)
    }

    pub fn open(comm: Arc<Comm>) -> Self {
        let handle = Self::fresh();
        COMMS.write().unwrap_or_else(PoisonError::into_inner).insert(handle, comm);
        handle
    }

    #[inline]
    pub fn comm(self) -> Result<Arc<Comm>> {
        let comms = COMMS.read().unwrap_or_else(PoisonError::into_inner);
        comms.get(&self).cloned().ok_or_else(|| self.unknown())
    }

    /// Searches the communicators. It holds on to no other, since an abort takes that for a call.
    pub fn find_map<T>(find: impl FnMut(&Arc<Comm>) -> Option<T>) -> Option<T> {
        COMMS.read().unwrap_or_else(PoisonError::into_inner).values().find_map(find)
    }

    /// Invalidates the handle. Calls that are under way keep the communicator until they return.
    pub fn close(self) -> Result<Arc<Comm>> {
        let mut comms = COMMS.write().unwrap_or_else(PoisonError::into_inner);
        comms.remove(&self).ok_or_else(|| self.unknown())
    }

    #[cold]
    fn unknown(self) -> Failure {
        let remedy = "pass one that has been made, and neither destroyed nor aborted";
        match self {
            Self::NULL => Failure::argument("the communicator is NULL", remedy),
            Self(value) => Failure::argument(format_args!("{value:#x} is no communicator"), remedy),
        }
    }
}
