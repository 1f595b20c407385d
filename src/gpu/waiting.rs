//! Waits for the GPU without keeping a core busy.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use ccl_cuda::Event;

use super::Shared;

/// The point in its stream at which a call has ended.
pub(super) struct End {
    pub event: Event,
    pub shared: Arc<Shared>,
}

impl End {
    /// After an error of the context, nothing runs in it.
    pub fn is_reached(&self) -> bool {
        self.event.is_reached().unwrap_or(true)
    }

    /// Whether the call has ended, or has failed on a stream that is held and so will not end.
    pub fn has_outcome(&self) -> bool {
        let is_holding = self.shared.executor.status().is_holding();
        is_holding && self.shared.check().is_err() || self.is_reached()
    }
}

/// Pauses that grow with the wait, so that none adds more than a fraction to it.
pub(super) struct Backoff(Instant);

impl Backoff {
    const AWAKE: Duration = Duration::from_millis(1);
    const LONGEST_NAP: Duration = Duration::from_millis(2);

    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub fn pause(&mut self) {
        match self.0.elapsed() {
            waited if waited < Self::AWAKE => thread::yield_now(),
            _ => self.nap(),
        }
    }

    fn nap(&self) {
        thread::sleep((self.0.elapsed() / 16).min(Self::LONGEST_NAP));
    }
}

#[derive(Default)]
struct Watched {
    events: Vec<(Weak<End>, Waker)>,
    has_thread: bool,
    /// Whether an event has been added since the thread last looked.
    has_news: bool,
}

/// Wakes tasks when their calls have an outcome. Its thread lives only while there are any.
///
/// A host function on the stream would do without polling, but holds up the work behind it.
#[derive(Default)]
pub(super) struct Lookout(Arc<Mutex<Watched>>);

impl Lookout {
    pub fn watch(&self, event: &Arc<End>, waker: &Waker) {
        let (mut watched, event) = (lock(&self.0), Arc::downgrade(event));
        watched.events.retain(|(known, _)| !known.ptr_eq(&event));
        watched.events.push((event, waker.clone()));
        watched.has_news = true;
        if !watched.has_thread {
            let (list, builder) =
                (self.0.clone(), thread::Builder::new().name("ccl-lookout".into()));
            watched.has_thread = builder.spawn(move || look(&list)).is_ok();
        }
        if !watched.has_thread {
            drop(watched);
            waker.wake_by_ref();
        }
    }
}

fn look(watched: &Mutex<Watched>) {
    let is_over =
        |(end, _): &mut (Weak<End>, Waker)| end.upgrade().is_none_or(|end| end.has_outcome());
    let mut backoff = Backoff::new();
    loop {
        let mut list = lock(watched);
        let over: Vec<_> = list.events.extract_if(.., is_over).collect();
        if std::mem::take(&mut list.has_news) {
            backoff = Backoff::new();
        }
        let goes_on = !list.events.is_empty();
        list.has_thread = goes_on;
        drop(list);
        over.into_iter().for_each(|(_, waker)| waker.wake());
        if !goes_on {
            return;
        }
        backoff.nap();
    }
}

fn lock(watched: &Mutex<Watched>) -> MutexGuard<'_, Watched> {
    watched.lock().unwrap_or_else(PoisonError::into_inner)
}
