//! Atomics with the real ones' layout in a ring's memory, whose values are kept by loom.

use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::rc::Rc;

pub use loom::sync::atomic::{Ordering, fence};

/// A ring has all its words within this many bytes of its start.
const WORDS_SPAN: usize = 16 << 10;
const MOST_WORDS: usize = 40;

type Word = Rc<loom::sync::atomic::AtomicU64>;

#[derive(Default)]
struct Words {
    mappings: Vec<usize>,
    by_offset: HashMap<usize, Word>,
    unused: Vec<Word>,
}

// Loom runs all threads of a model on one real thread.
std::thread_local!(static WORDS: RefCell<Words> = RefCell::default());

/// Starts a run. The words are made here, so that their creation happens before every thread.
pub fn reset() {
    let unused = (0..MOST_WORDS).map(|_| Word::default()).collect();
    WORDS.set(Words { unused, ..Words::default() });
}

pub fn add_mapping(start: usize) {
    WORDS.with_borrow_mut(|words| words.mappings.push(start));
}

/// Where `address` is in the ring, whichever mapping it is from.
pub fn offset(address: usize) -> usize {
    let offsets = |words: &Words| words.mappings.iter().map(|it| address.wrapping_sub(*it)).min();
    WORDS.with_borrow(offsets).unwrap()
}

#[repr(transparent)]
pub struct Atomic<T>(T, PhantomData<std::cell::Cell<()>>);

pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;

impl<T: Into<u64> + TryFrom<u64, Error: std::fmt::Debug>> Atomic<T> {
    fn word(&self) -> Word {
        let offset = offset(std::ptr::from_ref(self).addr());
        assert!(offset < WORDS_SPAN);
        WORDS.with_borrow_mut(|Words { by_offset, unused, .. }| {
            by_offset.entry(offset).or_insert_with(|| unused.pop().unwrap()).clone()
        })
    }

    pub fn load(&self, order: Ordering) -> T {
        self.word().load(order).try_into().unwrap()
    }

    pub fn store(&self, value: T, order: Ordering) {
        self.word().store(value.into(), order);
    }

    pub fn swap(&self, value: T, order: Ordering) -> T {
        self.word().swap(value.into(), order).try_into().unwrap()
    }
}
