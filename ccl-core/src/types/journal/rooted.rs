//! A longer history of the collectives that have a root.
//!
//! Only these can end on one rank before the others have sent anything. So a rank may be far ahead
//! when a peer turns out to wait in such a call with another root.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, fence};

use spin::Once;

use crate::types::Signature;

const KEPT: usize = 4096;

/// By sequence number. The first word has that number, and is 0 while the second is written.
#[derive(Default)]
pub(super) struct RootedHistory(Once<Box<[[AtomicU64; 2]]>>);

impl RootedHistory {
    pub fn add(&self, signature: Signature) {
        let entries = self.0.call_once(|| (0..KEPT).map(|_| Default::default()).collect());
        let [head, count] = &entries[signature.sequence() as usize % KEPT];
        let words: [u64; 2] = bytemuck::cast(signature);
        head.store(0, Relaxed);
        fence(Release);
        count.store(words[1], Relaxed);
        head.store(words[0], Release);
    }

    pub fn find(&self, sequence: u32) -> Option<Signature> {
        let [head, count] = &self.0.get()?[sequence as usize % KEPT];
        let words = [head.load(Acquire), count.load(Relaxed)];
        fence(Acquire);
        let is_whole = words[0] != 0 && head.load(Relaxed) == words[0];
        Some(bytemuck::cast(words)).filter(|it: &Signature| is_whole && it.sequence() == sequence)
    }
}
