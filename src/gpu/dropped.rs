//! Keeps the buffers of dropped calls until the GPU has finished with them.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;

use super::call_end::CallEnd;
use super::poller::Backoff;
use crate::sys::lock;

struct DroppedCall {
    end: Arc<CallEnd>,
    buffers: Box<dyn Send>,
}

#[derive(Default)]
struct Queue {
    /// By [`CallEnd::number`]. Calls end in that order, so only the first is polled.
    calls: BTreeMap<u64, DroppedCall>,
    has_thread: bool,
}

/// One communicator's dropped calls. One thread serves them, and lives only while there are any.
///
/// It is not the event poller's thread, since freeing GPU memory can block behind any kernel.
#[derive(Default)]
pub(super) struct DroppedCalls(Arc<Mutex<Queue>>);

impl DroppedCalls {
    /// Drops `buffers` once `end` is reached. If no thread can be started, the next call tries again.
    pub fn keep(&self, end: Arc<CallEnd>, buffers: Box<dyn Send>) {
        let mut queue = lock(&self.0);
        queue.calls.insert(end.number, DroppedCall { end, buffers });
        if !queue.has_thread {
            let (shared, builder) = (self.0.clone(), thread::Builder::new());
            let thread = builder.name("ccl-dropped".into()).spawn(move || drain(&shared));
            queue.has_thread = thread.is_ok();
        }
    }
}

fn drain(queue: &Mutex<Queue>) {
    let mut backoff = Backoff::new();
    while let Some(end) = first_or_stop(queue) {
        if !end.is_reached() {
            backoff.sleep();
            continue;
        }
        let call = lock(queue).calls.remove(&end.number);
        if let Some(DroppedCall { end, buffers }) = call {
            // SAFETY: the end has been reached.
            let drop_buffers = || unsafe { end.drop_buffers(buffers) };
            // The buffers may be of the caller's own type, and later calls still need this thread.
            let _ = catch_unwind(AssertUnwindSafe(drop_buffers));
        }
        backoff = Backoff::new();
    }
}

fn first_or_stop(queue: &Mutex<Queue>) -> Option<Arc<CallEnd>> {
    let mut queue = lock(queue);
    queue.has_thread = !queue.calls.is_empty();
    queue.calls.first_key_value().map(|(_, call)| call.end.clone())
}
