//! What the C layer keeps of a window.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Resource;
use crate::status::Result;

/// This rank's part of a window, which is deregistered when dropped.
pub trait Window: Send + Sync {
    /// The count of earlier registrations on its communicator.
    fn number(&self) -> u32;
    /// The pointer that the caller registered.
    fn start(&self) -> *mut u8;

    /// The value of its `ncclWindow_t`, if that must be an address. No two live windows of one
    /// communicator have the same.
    fn address(&self) -> Option<usize> {
        None
    }

    /// Called once after registration. In a group, that is after all the group's registrations.
    fn await_peers(&self) -> Result<()> {
        Ok(())
    }
}

/// A window that takes no puts.
pub struct LocalWindow {
    number: u32,
    start: usize,
    _registration: std::sync::Mutex<Resource>,
}

impl LocalWindow {
    pub fn boxed(start: *mut u8, registration: Resource) -> Box<dyn Window> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let (number, start) = (NEXT.fetch_add(1, Ordering::Relaxed), start.expose_provenance());
        Box::new(Self { number, start, _registration: registration.into() })
    }
}

impl Window for LocalWindow {
    fn number(&self) -> u32 {
        self.number
    }

    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}
