//! A kernel does not wait for its sends to complete, so a process that exits does.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{process, thread};

/// Their receives are posted, so only a network or a peer that has failed takes this long.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(1);

static SENDING: AtomicUsize = AtomicUsize::new(0);
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Holds the process's exit back while it exists.
pub(super) struct Sending(());

impl Sending {
    pub fn new() -> Self {
        SENDING.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        SENDING.fetch_sub(1, SeqCst);
    }
}

pub(super) fn install() {
    extern "C" fn wait() {
        let start = Instant::now();
        // A forked child has no proxy.
        while SENDING.load(SeqCst) > 0
            && PROCESS.load(SeqCst) == process::id()
            && start.elapsed() < LONGEST_WAIT
        {
            thread::sleep(Duration::from_micros(50));
        }
    }
    static INSTALLED: Once = Once::new();
    PROCESS.store(process::id(), SeqCst);
    // SAFETY: the function uses only statics, and cannot unwind.
    INSTALLED.call_once(|| _ = unsafe { nix::libc::atexit(wait) });
}
