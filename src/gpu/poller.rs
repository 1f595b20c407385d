//! Waits for the GPU without keeping a core busy.

use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use super::call_end::CallEnd;
use crate::sys::lock;

/// Pauses that grow with the wait, so that none adds more than a fraction to it.
pub(super) struct Backoff(Instant);

impl Backoff {
    const SPIN: Duration = Duration::from_millis(1);
    const LONGEST_SLEEP: Duration = Duration::from_millis(2);

    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn pause(&mut self) {
        match self.0.elapsed() {
            waited if waited < Self::SPIN => thread::yield_now(),
            _ => self.sleep(),
        }
    }

    pub fn sleep(&self) {
        thread::sleep((self.0.elapsed() / 16).min(Self::LONGEST_SLEEP));
    }
}

#[derive(Default)]
struct Watched {
    events: Vec<(Weak<CallEnd>, Waker)>,
    has_thread: bool,
    /// Whether an event has been added since the thread last polled.
    has_new_event: bool,
}

/// Wakes tasks when their calls have an outcome. Its thread lives only while there are any.
///
/// A host function on the stream would do without polling, but holds up the work behind it.
#[derive(Default)]
pub(super) struct EventPoller(Arc<Mutex<Watched>>);

impl EventPoller {
    pub fn watch(&self, event: &Arc<CallEnd>, waker: &Waker) {
        let (mut watched, event) = (lock(&self.0), Arc::downgrade(event));
        watched.events.retain(|(known, _)| !known.ptr_eq(&event));
        watched.events.push((event, waker.clone()));
        watched.has_new_event = true;
        if !watched.has_thread {
            let (list, builder) =
                (self.0.clone(), thread::Builder::new().name("ccl-events".into()));
            watched.has_thread = builder.spawn(move || poll_events(&list)).is_ok();
        }
        if !watched.has_thread {
            drop(watched);
            waker.wake_by_ref();
        }
    }
}

fn poll_events(watched: &Mutex<Watched>) {
    let is_over =
        |(end, _): &mut (Weak<CallEnd>, Waker)| end.upgrade().is_none_or(|end| end.has_outcome());
    let mut backoff = Backoff::new();
    loop {
        let mut list = lock(watched);
        let over: Vec<_> = list.events.extract_if(.., is_over).collect();
        if std::mem::take(&mut list.has_new_event) {
            backoff = Backoff::new();
        }
        let goes_on = !list.events.is_empty();
        list.has_thread = goes_on;
        drop(list);
        over.into_iter().for_each(|(_, waker)| waker.wake());
        if !goes_on {
            return;
        }
        backoff.sleep();
    }
}
