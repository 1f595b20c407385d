//! Windows: memory that all ranks register in the same order, and that peers then address.
//!
//! Registration waits for no peer's call, since programs may register windows on only some ranks. A
//! rank announces its part, and maps those of its peers when it needs them.

mod flat;
mod inbound;
mod part;
mod records;
mod relay;
mod table;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use flat::FlatLayout;
pub use relay::Relay;
pub use table::{Neighbours, Windows};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
