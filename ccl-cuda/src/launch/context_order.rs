//! The order that `NCCL_LAUNCH_ORDER_IMPLICIT` gives to the launches of all communicators in a context.
//!
//! Each launch waits until the one before it has ended, so only one is ever resident. Waiting for
//! its start would let them overlap, but CUDA promises that order only as a best effort, and on a
//! shared GPU one rank could then take all the room that its peers need.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ccl_core::Result;

use crate::driver::Device;
use crate::launch::chain::Chain;

pub struct ContextOrder(Arc<Mutex<Chain>>);

impl ContextOrder {
    pub fn of(device: &Device) -> Result<Self> {
        static BY_CONTEXT: Mutex<Vec<(usize, Weak<Mutex<Chain>>)>> = Mutex::new(Vec::new());
        let mut all = BY_CONTEXT.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, chain)| chain.strong_count() > 0);
        let context = device.context() as usize;
        if let Some(chain) = all.iter().filter(|it| it.0 == context).find_map(|it| it.1.upgrade()) {
            return Ok(Self(chain));
        }
        let chain = Arc::new(Mutex::new(Chain::new(device)?));
        all.push((context, Arc::downgrade(&chain)));
        Ok(Self(chain))
    }

    /// It is not held during a launch: threads that launch at the same time have no order to keep.
    pub fn lock(&self) -> MutexGuard<'_, Chain> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
