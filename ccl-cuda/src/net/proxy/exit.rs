//! A kernel does not wait for its direct sends to complete, so a drop or an `exit` does.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

/// A send takes longer than this only if its peer is late or has failed.
const WARN_AFTER: Duration = Duration::from_secs(1);
/// The longest wait of a communicator that has no timeout.
const DEFAULT_LIMIT: Duration = Duration::from_secs(30);

/// Those of the process [`PROCESS`]. A forked child has none of its parent's proxies.
static ALL: Mutex<Vec<Weak<PendingSends>>> = Mutex::new(Vec::new());
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// The direct sends of one communicator that still need this process.
pub struct PendingSends {
    /// For each rank, the queues that have such sends.
    queues: Box<[AtomicU32]>,
    limit: Duration,
    /// When the first wait began. Later ones share its limit and its warning.
    since: OnceLock<Instant>,
    warning: Once,
}

impl PendingSends {
    /// `exit` waits for the result while it exists.
    pub fn new(ranks: usize, timeout: Option<Duration>) -> Arc<Self> {
        static INSTALLED: Once = Once::new();
        let this = Arc::new(Self {
            queues: (0..ranks).map(|_| AtomicU32::new(0)).collect(),
            limit: timeout.unwrap_or(DEFAULT_LIMIT),
            since: OnceLock::new(),
            warning: Once::new(),
        });
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same_process = PROCESS.swap(process::id(), SeqCst) == process::id();
        all.retain(|it| is_same_process && it.strong_count() > 0);
        all.push(Arc::downgrade(&this));
        // SAFETY: the function uses only statics, and does not unwind.
        INSTALLED.call_once(|| _ = unsafe { nix::libc::atexit(at_exit) });
        this
    }

    #[inline]
    pub(super) fn add(&self, peer: usize) {
        self.queues[peer].fetch_add(1, SeqCst);
    }

    #[inline]
    pub(super) fn remove(&self, peer: usize) {
        self.queues[peer].fetch_sub(1, SeqCst);
    }

    /// A rank to which a send is pending.
    pub(super) fn peer(&self) -> Option<usize> {
        self.queues.iter().position(|count| count.load(SeqCst) > 0)
    }

    /// Waits until the sends have completed, their proxies have failed, or the limit has passed.
    /// Some plugins accept a send that they can complete only once the peer has made its call.
    pub(super) fn wait(&self) {
        while let Some(peer) = self.peer() {
            let waited = self.since.get_or_init(Instant::now).elapsed();
            if waited >= WARN_AFTER.min(self.limit) {
                self.warning.call_once_force(|_| {
                    log::warn!(
                        "this rank is leaving, but rank {peer} has not received all that it sent; \
                         the messages are lost unless that rank makes its call within {:.1} s \
                         (CCL_TIMEOUT); call a barrier before leaving",
                        self.limit.saturating_sub(waited).as_secs_f64()
                    );
                });
            }
            if waited >= self.limit {
                return;
            }
            thread::sleep(
                (waited / 16).clamp(Duration::from_micros(50), Duration::from_millis(10)),
            );
        }
    }
}

extern "C" fn at_exit() {
    if PROCESS.load(SeqCst) != process::id() {
        return;
    }
    let all = ALL.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let all: Vec<_> = all.iter().filter_map(Weak::upgrade).collect();
    // Their limits run at the same time.
    all.iter().for_each(|sends| _ = sends.since.set(Instant::now()));
    for sends in all {
        // A logger may panic here, since this thread's locals are gone.
        while catch_unwind(|| sends.wait()).is_err() {
            sends.warning.call_once_force(|_| {});
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_outlasts_its_warning_and_ends_with_the_last_send() {
        let sends = PendingSends::new(4, None);
        sends.add(3);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| sends.wait());
            while !sends.warning.is_completed() {
                assert!(!waiter.is_finished());
                thread::sleep(Duration::from_millis(10));
            }
            thread::sleep(Duration::from_millis(100));
            assert!(!waiter.is_finished());
            sends.remove(3);
        });
        assert!((WARN_AFTER..DEFAULT_LIMIT).contains(&sends.since.get().unwrap().elapsed()));
    }

    #[test]
    fn the_timeout_bounds_a_wait() {
        let (timeout, start) = (Duration::from_millis(50), Instant::now());
        let sends = PendingSends::new(2, Some(timeout));
        sends.add(1);
        sends.wait();
        assert!((timeout..DEFAULT_LIMIT).contains(&start.elapsed()));
        assert!(sends.warning.is_completed());
    }
}
